"""Finds a page's tables, by their rules or by their columns."""

from collections.abc import Sequence
from itertools import pairwise, takewhile

from pdfplumber.table import Table

from moe_ft.data.documents.pdf.lines import Line, Span, lines_of, whole

_NAME_CHARACTERS = 80  # of a column or a section; longer cells in a first row are prose
_ROW_GAP, _LINE_GAP = 2.5, 0.6  # the most, times the font's size
_SURE_ROWS = 4
Cell = list[Span]
Row = list[Cell]
Box = tuple[float, float, float, float]  # left, top, right, bottom


def is_within(word: Span, box: Box) -> bool:
    left, top, right, bottom = box
    return left <= (word.left + word.right) / 2 < right and top <= (word.top + word.bottom) / 2 < bottom


def ruled_rows(table: Table, words: Sequence[Span]) -> list[Row]:
    """A merged cell is repeated in each place that it covers. A frame around text gives no rows."""
    texts = {box: [whole(line) for line in lines_of([w for w in words if is_within(w, box)])] for box in table.cells}
    filled = [box for box in table.cells if texts[box]]
    lefts, tops = (sorted({box[side] for box in filled}) for side in (0, 1))

    def cell_at(x: float, y: float) -> Cell:
        return next((texts[box] for box in filled if box[0] <= x < box[2] and box[1] <= y < box[3]), [])

    return [[cell_at(x, y) for x in lefts] for y in tops] if len(lefts) > 1 and len(tops) > 1 else []


def rows_of(lines: Sequence[Line]) -> list[Row]:
    """Text that is stacked closely is one cell, and cells side by side are a row. Prose gives rows of one cell."""
    cells: list[Cell] = []
    for span in (span for line in lines for span in line):
        if cells and _is_wrapped(cells[-1][-1], span):
            cells[-1].append(span)
        else:
            cells.append([span])
    rows: list[Row] = []
    for cell in cells:
        if rows and _is_right_of(rows[-1][-1], cell):
            rows[-1].append(cell)
        else:
            rows.append([cell])
    return rows


def _is_wrapped(above: Span, span: Span) -> bool:
    is_below = above.top < span.top - span.size / 2 and span.top - above.bottom < _LINE_GAP * span.size
    is_alike = above.is_bold == span.is_bold and abs(above.size - span.size) < 1
    return is_below and is_alike and _overlap([above], [span]) > 0 and not above.text.endswith(":")


def _is_right_of(left: Cell, cell: Cell) -> bool:
    is_level = cell[0].top < left[-1].bottom and left[0].top < cell[-1].bottom
    return is_level and cell[0].left > left[0].left and _overlap(left, cell) <= 0


def _overlap(one: Cell, other: Cell) -> float:
    """Across the page. Below 0, it is their distance."""
    left = max(min(span.left for span in cell) for cell in (one, other))
    return min(max(span.right for span in cell) for cell in (one, other)) - left


def aligned_rows(rows: Sequence[Row]) -> list[Row]:
    """The table without rules that the first of the `rows` begins, if any, with empty cells filled in."""
    if len(rows[0]) < 2 or any(len(_text(cell)) > _NAME_CHARACTERS for cell in rows[0]):
        return []
    table = [rows[0], *(row for _, row in takewhile(lambda pair: _follows(*pair, rows[0]), pairwise(rows)))]
    while len(table[-1]) < 2:
        table.pop()
    fullest = max(table, key=len)
    # In narrow justified columns, the words of a few lines may stand far apart.
    may_be_prose = len(table) < _SURE_ROWS and any(cell[0].text[0].islower() for cell in (*table[0], table[-1][0]))
    if may_be_prose and not _is_bold(table[0]):
        return []
    return [_in_columns(row, fullest) for row in table] if len(table) > 1 else []


def _follows(above: Row, row: Row, header: Row) -> bool:
    first, text = row[0][0], _text(row[0])
    gap = min(cell[0].top for cell in row) - max(cell[-1].bottom for cell in above)
    if len(row) > 1:
        is_next_header = _is_bold(row) and _is_bold(header) and len(above) == 1
        return -first.size / 2 < gap < _ROW_GAP * first.size and not is_next_header
    is_a_section = (
        len(text) <= _NAME_CHARACTERS and not text.endswith((".", ":")) and first.size < header[0][0].size + 1
    )
    return 0 < gap < _ROW_GAP * first.size and is_a_section and len(above) > 1


def _in_columns(row: Row, fullest: Row) -> Row:
    if len(row) == len(fullest):
        return row
    placed: Row = [[] for _ in fullest]
    for cell in row:
        # Neighbours with little room between them were taken for one cell.
        is_several = sum(_overlap(cell, column) > 0 for column in fullest) > 1
        for part in [[word] for span in cell for word in span.words or [span]] if is_several else [cell]:
            overlaps = [_overlap(part, column) for column in fullest]
            placed[overlaps.index(max(overlaps))] += part
    return placed


def _is_bold(row: Row) -> bool:
    return all(span.is_bold for cell in row for span in cell)


def table_markdown(rows: list[Row]) -> str:
    """Two columns are labels and values, unless the first row is bold."""
    title = ""
    if len(rows) > 2 and rows[0][0] is rows[0][-1]:
        title, rows = _text(rows[0][0]) + "\n\n", rows[1:]
    width, texts = len(rows[0]), [[_text(cell).replace("|", r"\|") for cell in row] for row in rows]
    if _is_bold(rows[0]):
        texts[0] = [text and f"**{text}**" for text in texts[0]]
    elif width == 2:
        texts.insert(0, ["", ""])
    else:  # the first row may be no header, so a name without values must not be lost
        title += "".join(f"{name}\n\n" for name, *values in zip(*texts, strict=True) if not any(values))
    return title + "\n".join(f"| {' | '.join(row)} |" for row in (texts[0], ["-"] * width, *texts[1:]))


def _text(cell: Cell) -> str:
    return " ".join(span.text for span in cell)
