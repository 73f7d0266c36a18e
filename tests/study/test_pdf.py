"""A PDF has only words at places. Its columns, tables and headings must come out as a reader sees them."""

import matplotlib
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from moe_ft.data.documents.convert import converted_text
from moe_ft.data.documents.passages import passages_of

SIDE, ROW, COLUMN = 600, 16, 120  # in points


def at(x, y, text, **style):
    return lambda figure: figure.text(x / SIDE, 1 - y / SIDE, text, **{"size": 10} | style)


def table(y, rows, is_ruled, bold_rows=0):
    def draw(figure):
        for number, row in enumerate(rows):
            for column, text in enumerate(row):
                left, bottom = 50 + column * COLUMN, y + number * ROW
                at(left + 3, bottom - 4, text, weight="bold" if number < bold_rows else "normal")(figure)
                if is_ruled:
                    corner = left / SIDE, 1 - bottom / SIDE
                    figure.add_artist(Rectangle(corner, COLUMN / SIDE, ROW / SIDE, fill=False))

    return draw


@pytest.fixture
def read(tmp_path):
    def passages(*pages):
        with matplotlib.rc_context({"pdf.use14corefonts": True}), PdfPages(tmp_path / "a.pdf") as pdf:
            for page in pages:
                figure = Figure(figsize=(SIDE / 72, SIDE / 72))
                for draw in page:
                    draw(figure)
                pdf.savefig(figure)
        return [one.text for one in passages_of("a.pdf", converted_text(tmp_path / "a.pdf"))]

    return passages


def test_columns_stay_apart_under_their_headings(read):
    def column(x, name, price):
        return at(x, 100, name, size=14), at(x, 120, f"It costs {price} euros for"), at(x, 132, "each seat.")

    assert read([*column(50, "Basic", 10), *column(320, "Pro", 40)]) == [
        *("a: Basic\n\nIt costs 10 euros for each seat.", "a: Pro\n\nIt costs 40 euros for each seat.")
    ]


@pytest.mark.parametrize("is_ruled", [False, True])
@pytest.mark.parametrize(
    "rows, bold_rows, said",
    [
        ([["City", "Fee"], ["Paris", "58"], ["Rome", "40"]], 1, "City: Paris; Fee: 58. City: Rome; Fee: 40."),
        ([["Owner", "Ada"], ["Room", "12"]], 0, "Owner: Ada. Room: 12."),
        ([["City", "Fee", "Days"], ["Paris", "", "3"], ["", "9", "4"]], 0, "City: Paris; Days: 3. Fee: 9; Days: 4."),
    ],
)
def test_a_value_stays_in_its_row_and_column(rows, bold_rows, said, is_ruled, read):
    page = at(50, 80, "See these."), table(120, rows, is_ruled, bold_rows), at(50, 190, "Ask.")
    assert read(page) == [f"a\n\nSee these. {said} Ask."]


def test_a_table_goes_on_over_the_page_and_its_footer_is_said_once(read):
    def page(number, rows):
        return at(50, 580, f"Acme | Page {number}"), table(120, rows, is_ruled=True)

    first, second = [["A", "B", "C"], ["1", "2", "3"]], [["4", "5", "6"], ["7", "8", "9"]]
    assert read(page(1, first), page(2, second)) == ["a\n\nA: 1; B: 2; C: 3. A: 4; B: 5; C: 6. A: 7; B: 8; C: 9. Acme."]


def test_a_power_is_no_further_digit(read):
    assert read([at(50, 100, "It is 10"), at(80.6, 96, "3", size=7), at(88, 100, "m.")]) == ["a\n\nIt is 10^3 m."]
