"""A PDF has only words at places. Its columns, tables and headings must come out as a reader sees them."""

import itertools
import random
import re

import matplotlib
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Rectangle

from moe_ft.data.documents.convert import converted_text
from moe_ft.data.documents.passages import passages_of
from moe_ft.data.documents.pdf.pages import joined_pages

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
        ([["", "Free", "Pro"], ["Seats", "1", "5"]], 1, "Seats; Free: 1; Pro: 5."),
        ([["Item", "Sum"], ["Income", ""], ["Fees", "5"]], 1, "Item: Income. Item: Fees; Sum: 5."),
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


def test_a_sentence_goes_on_past_the_margins(read):
    def page(number, text):
        return at(50, 20, "Acme"), at(50, 300, text), at(50, 580, "file:///a.html"), at(500, 580, f"{number}/2")

    assert read(page(1, "The limit is"), page(2, "180 euros.")) == ["a\n\nThe limit is 180 euros. Acme."]
    assert read([at(50, 20, "It is"), at(50, 580, "40")], [at(50, 20, "Or"), at(50, 580, "70")])[0].count("0") == 2


def test_a_new_table_on_the_next_page_has_its_own_header(read):
    pages = [[table(120, [names, ["1", "2"]], True, bold_rows=1)] for names in (["A", "B"], ["C", "D"])]
    assert read(*pages) == ["a\n\nA: 1; B: 2. C: 1; D: 2."]


def test_a_wrapped_name_is_one_column(read):
    names = [at(x, y, text, weight="bold") for x, y, text in ((53, 92, "City"), (173, 92, "Fee"), (173, 104, "2024"))]
    assert read([*names, table(128, [["Rome", "40"]], is_ruled=False)]) == ["a\n\nCity: Rome; Fee 2024: 40."]


def test_drawn_dots_make_a_list_and_a_wrapped_number_does_not(read):
    def item(x, y, text):
        dot = Circle(((x - 8) / SIDE, 1 - (y - 3) / SIDE), 1.5 / SIDE)
        return lambda figure: figure.add_artist(dot), at(x, y, text)

    page = at(50, 100, "Leave:"), *item(70, 112, "Berlin"), *item(90, 124, "the most that is given is")
    assert read([*page, at(90, 136, "30. Ask."), *item(70, 148, "Rome")]) == [
        "a\n\nLeave: Leave: Berlin. Leave: Berlin: the most that is given is 30. Ask. Leave: Rome."
    ]


@pytest.mark.parametrize("rotation, said", [(90, "It seats 40. Ask."), (270, "It seats 40. Ask."), (45, "Ask.")])
def test_sideways_text_is_read_and_a_watermark_is_not(rotation, said, read):
    assert read([at(300, 300, "It seats 40.", rotation=rotation), at(50, 500, "Ask.")]) == [f"a\n\n{said}"]


@pytest.mark.parametrize(
    "text, joined",
    [
        ("Please re-\nsign it.", "Please re-sign it."),
        ("A pay-\nment is reim-\nbursed as payment.", "A payment is reimbursed as payment."),
        ("A pay-\nment, payment, well-known, well-\nknown.", "A payment, payment, well-known, well-known."),
    ],
)
def test_a_hyphen_goes_only_where_the_document_breaks_words(text, joined):
    assert joined_pages([text]) == joined


@pytest.mark.parametrize("seed", range(10))
def test_no_word_is_lost_wherever_it_stands(seed, read):
    rng, words = random.Random(seed), (f"{'wW'[number % 2]}{number}x" for number in itertools.count())
    pages, written = [[], []], set()
    for page, y, x in itertools.product(pages, range(20, 590, 14), range(50, 500, COLUMN)):
        if rng.random() < 0.2 + seed / 15:
            written.add(word := next(words))
            text = rng.choice(["", "", "", "- ", "1. ", "# ", "| "]) + word + rng.choice(["", "", ".", ":"])
            page.append(at(x + rng.choice([0, 0, 30]), y, text, size=rng.choice([10, 10, 10, 14])))
    assert set(re.findall(r"[wW]\d+x", " ".join(read(*pages)))) == written
