"""Finds a page's tables, by their rules or by their columns."""

from collections.abc import Sequence

from pdfplumber.table import Table

from moe_ft.data.documents.pdf.lines import Line, Span, lines_of, whole

_NAME_CHARACTERS = 40  # of a column; longer cells in a first row are prose
_ROW_GAP, _LINE_GAP = 2.5, 0.6  # the most, times the font's size
Cell = list[Span]
Box = tuple[float, float, float, float]  # left, top, right, bottom


def is_within(word: Span, box: Box) -> bool:
    left, top, right, bottom = box
    return left <= (word.left + word.right) / 2 < right and top <= (word.top + word.bottom) / 2 < bottom


def ruled_rows(table: Table, words: Sequence[Span]) -> list[list[Cell]]:
    """A merged cell is repeated in each place that it covers. A frame around text gives no rows."""
    texts = {box: [whole(line) for line in lines_of([w for w in words if is_within(w, box)])] for box in table.cells}
    filled = [box for box in table.cells if texts[box]]
    lefts, tops = (sorted({box[side] for box in filled}) for side in (0, 1))

    def cell_at(x: float, y: float) -> Cell:
        return next((texts[box] for box in filled if box[0] <= x < box[2] and box[1] <= y < box[3]), [])

    return [[cell_at(x, y) for x in lefts] for y in tops] if len(lefts) > 1 and len(tops) > 1 else []


def aligned_rows(lines: Sequence[Line]) -> tuple[list[list[Cell]], int]:
    """The rows of a table without rules that begins at the first line, and the number of lines that it takes."""
    names = lines[0]
    if len(names) < 2 or any(len(name.text) > _NAME_CHARACTERS for name in names):
        return [], 0
    rows, taken, last_column = [[[name] for name in names]], 1, len(names)
    complete = 1, 1  # the rows and lines up to the last row with several cells
    for line in lines[1:]:
        columns = [_column_of(span, names) for span in line]
        lowest = max(span.bottom for cell in rows[-1] for span in cell)
        gap = (_ROW_GAP if _is_a_row(rows[-1]) else _LINE_GAP) * line[0].size
        if None in columns or line[0].top - lowest > gap or line[0].bottom < names[0].top:
            break
        for span, column in zip(line, columns, strict=True):
            assert column is not None
            if column < last_column or (span is line[0] and len(line) > 1 and _is_a_row(rows[-1])):
                rows.append([[] for _ in names])
            rows[-1][last_column := column].append(span)
        taken += 1
        if _is_a_row(rows[-1]):
            complete = len(rows), taken
    return (rows[: complete[0]], complete[1]) if complete[0] > 1 else ([], 0)


def _is_a_row(cells: list[Cell]) -> bool:
    return sum(map(bool, cells)) > 1


def _column_of(span: Span, names: Line) -> int | None:
    """None for text that runs across columns."""
    overlaps = [min(span.right, name.right) - max(span.left, name.left) for name in names]
    return None if sum(overlap > 0 for overlap in overlaps) > 1 else overlaps.index(max(overlaps))


def table_markdown(rows: list[list[Cell]]) -> str:
    """Two columns are labels and values, unless the first row is bold."""
    title = ""
    if len(rows) > 2 and rows[0][0] is rows[0][-1]:
        title, rows = _text(rows[0][0]) + "\n\n", rows[1:]
    width = len(rows[0])
    has_header = width > 2 or all(span.is_bold for cell in rows[0] for span in cell)
    texts = [[""] * width] * (not has_header) + [[_text(cell).replace("|", r"\|") for cell in row] for row in rows]
    return title + "\n".join(f"| {' | '.join(row)} |" for row in (texts[0], ["-"] * width, *texts[1:]))


def _text(cell: Cell) -> str:
    return " ".join(span.text for span in cell)
