"""Rewrites an HTML table without merged cells, which Markdown lacks. Left alone, they move values to other columns."""

from copy import copy

from bs4 import Tag

_MOST_COLUMNS = 1000  # HTML's own limit on a span


def unmerge(table: Tag) -> None:
    """A merged cell is repeated in each place that it covers, and a header of two rows becomes one."""
    rows = [row for row in table.select("tr") if row.find_parent("table") is table]
    grid = _grid(rows)
    if all(len(cells) == len(_cells(row)) for row, cells in zip(rows, grid, strict=True)):
        return
    if len(grid) > 1 and _is_one_cell(grid[0]):  # a title across the table
        table.insert_before(Tag(name="p"), grid[0][0].get_text(" ", strip=True))
        rows[0].extract()
        rows, grid = rows[1:], grid[1:]
    contents = [[copy(cell) for cell in (cells[:1] if _is_one_cell(cells) else cells)] for cells in grid]
    if len(grid) > 2 and _is_subdivided(grid[0], grid[1]):
        for name, above, below in zip(contents[0], grid[0], grid[1], strict=True):
            name.string = " ".join(dict.fromkeys(cell.get_text(" ", strip=True) for cell in (above, below)))
        rows.pop(1).extract()
        del contents[1]
    for row, cells in zip(rows, contents, strict=True):
        row.clear()
        for cell in cells:
            cell.attrs = {}
            row.append(cell)


def _cells(row: Tag) -> list[Tag]:
    return row.select(":scope > td, :scope > th")


def _span(cell: Tag, name: str) -> int:
    value = str(cell.get(name, "")).strip()
    return min(max(int(value), 1), _MOST_COLUMNS) if value.isdecimal() else 1


def _grid(rows: list[Tag]) -> list[list[Tag]]:
    """For each row, the cell that covers each column."""
    covered: list[dict[int, Tag]] = [{} for _ in rows]
    for number, row in enumerate(rows):
        column = 0
        for cell in _cells(row):
            while column in covered[number]:
                column += 1
            for below in covered[number : number + _span(cell, "rowspan")]:
                below.update(dict.fromkeys(range(column, column + _span(cell, "colspan")), cell))
    return [[cells.get(column, Tag(name="td")) for column in range(max(cells, default=-1) + 1)] for cells in covered]


def _is_one_cell(cells: list[Tag]) -> bool:
    return len(cells) > 1 and cells[0] is cells[-1]


def _is_subdivided(header: list[Tag], below: list[Tag]) -> bool:
    """As `Price` is by `Net` and `Gross`, while the other names reach down into that row."""
    if len(header) != len(below) or len(set(map(id, header))) == len(header):
        return False
    reaches_down = any(above is cell for above, cell in zip(header, below, strict=True))
    return reaches_down or all(cell.name == "th" for cell in below)
