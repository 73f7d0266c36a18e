"""CSV, TSV and Excel tables, in which every cell is text."""

import csv
import datetime
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TextIO
from zipfile import BadZipFile

from moe_ft.data.rows import Part, Row, open_text
from moe_ft.errors import UserError, first_line

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell

MAX_CELL_CHARACTERS = 1 << 26
_QUOTED_FOR_A_REASON = re.compile(r'"(?=.*[",;].*")(?:[^"]|"")*"')


def read_delimited(path: Path, prefers_tabs: bool) -> Iterator[Row]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    with open_text(path) as file:
        lines = (line for line in file if line.strip())
        first = next(lines, "")
        declared = first.strip().lower().startswith("sep=")  # Excel's way to name the delimiter
        delimiter = max("\t,;|" if prefers_tabs else ",;\t|", key=first.count)
        header = next(lines, "") if declared else first
        quoting = csv.QUOTE_NONE if delimiter == "\t" and _quotes_are_text(header, lines) else csv.QUOTE_MINIMAL
    with open_text(path) as file:
        # Spaces after the delimiter are padding if the header has them too, and otherwise may be indentation.
        dialect = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": f"{delimiter} " in header}
        records = _records(path, file, dialect)
        if declared:
            next(cells for _, cells in records if cells)
        yield from _under_header(records, f"Quote cells that hold {delimiter!r}, and put the header first.")


def _quotes_are_text(header: str, lines: Iterable[str]) -> bool:
    """Some programs quote a TSV's cells and others never do, so that `5"` may be an inch or the end of a cell.

    Quotes are text if every line is a whole row, and one of them stands where no quoting program would put it.
    """
    if header.startswith('"'):
        return False
    stray = False
    for line in lines:
        cells = line.rstrip("\n").split("\t")
        if len(cells) != header.count("\t") + 1:
            return False
        stray = stray or any(cell.startswith('"') and not _QUOTED_FOR_A_REASON.fullmatch(cell) for cell in cells)
    return stray


def _records(path: Path, file: TextIO, dialect: dict) -> Iterator[tuple[str, list[str]]]:
    reader, line = csv.reader(file, strict=True, **dialect), 1
    try:
        for cells in reader:
            yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: broken quoting ({error}).") from error


def _under_header(records: Iterable[tuple[str, list[str]]], advice: str) -> Iterator[Row]:
    header: list[str] = []
    for place, cells in records:
        if not any(cell.strip() for cell in cells):
            continue
        names = [cell.strip() for cell in cells]
        if not header:
            header = _checked_header(place, names)
        elif any(names[len(header) :]):
            raise UserError(f"{place}: {len(cells)} cells under a header of {len(header)}. {advice}")
        elif [name.lower() for name in names] != [name.lower() for name in header]:  # as in joined files
            yield place, dict.fromkeys(header, "") | dict(zip(header, map(_without_padding, cells), strict=False))


def _checked_header(place: str, names: list[str]) -> list[str]:
    lowered = [name.lower() for name in names]
    if repeated := [name for name in lowered if name and lowered.count(name) > 1]:
        raise UserError(f"{place}: the column {repeated[0]!r} appears twice.")
    # A first column without a name is an index. Any other holds something that must not pass unnoticed.
    return [name or (f"column {number}" if number > 1 else "") for number, name in enumerate(names, 1)]


def _without_padding(cell: str) -> str:
    """Indentation stays. Spaces at the end of a lone line, or a single one at its start, are slips."""
    if "\n" in cell:
        return cell
    return cell.rstrip() if cell.startswith(("  ", "\t")) else cell.strip()


def workbook_parts(path: Path) -> list[Part]:
    """One for each visible sheet."""
    import openpyxl

    try:
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (BadZipFile, KeyError, OSError, ValueError) as error:
        raise UserError(f"{path}: not a readable Excel workbook ({first_line(error)}).") from error

    def rows(title: str) -> Iterator[Row]:
        sheet = workbook[title]
        sheet.reset_dimensions()  # some programs record too small a range
        numbered = enumerate(sheet.iter_rows(), 1)
        records = ((f"{path}, sheet {title}, row {n}", list(map(_cell_text, cells))) for n, cells in numbered)
        return _under_header(records, "Put the header first.")

    visible = [sheet.title for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    return [Part(title, partial(rows, title)) for title in visible]


def _cell_text(cell: ReadOnlyCell) -> str:
    """As the sheet shows it, for the formats that change a value's meaning. An error such as #N/A is blank."""
    value, shown_as = cell.value, cell.number_format or ""
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if cell.data_type == "n" and (style := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", shown_as)):
        digits, decimals = len(style[1]), len(style[2] or "")
        number = value * 100 if style[3] else value
        return f"{number:0{digits + decimals + bool(decimals)}.{decimals}f}{style[3]}"
    return str(value)
