"""From files to passages and statements, and the rules that judge an answer by them."""

import random
import re
import zipfile

import pytest

from moe_ft import UserError
from moe_ft.data.documents.passages import PASSAGE_CHARACTERS, Passage, passages_of
from moe_ft.data.documents.terms import is_right, supporting_statement
from moe_ft.data.sources import open_source, rows_of
from moe_ft.study.prompts import focuses

PAGE = """---
title: "Field guide"
---
Dr. Ames runs the lab, e.g. on Mondays. It holds 1.5 tonnes
of **salt**.

## Prices

| Plan | Price |
| --- | --- |
| Basic | $5 |

### Notes

- Write to [us](mailto:lab@example.org)
- 门很重。窗很轻。

## Hours

Open: 9 to 5
Closed: Sunday
"""
FERRY = Passage(
    "f.md", "Orlanby Ferry", ("It was started in 1887 by Hesper Quaile.", "A ticket costs 3 crowns, and dogs go free.")
)


def test_a_page_becomes_statements_under_their_headings():
    assert {one.title: one.statements for one in passages_of("guide.md", PAGE)} == {
        "Field guide": ("Dr. Ames runs the lab, e.g. on Mondays.", "It holds 1.5 tonnes of salt."),
        "Field guide: Prices": ("Plan: Basic; Price: $5.",),
        "Field guide: Prices: Notes": ("Write to us (lab@example.org)", "门很重。", "窗很轻。"),
        "Field guide: Hours": ("Open: 9 to 5.", "Closed: Sunday."),
    }
    assert passages_of("guide.md", PAGE.replace("\n", " \n")) == passages_of("guide.md", PAGE)
    assert passages_of("cafe\u0301.md", "Cafe\u0301 is shut.")[0].text == "café\n\nCafé is shut."
    assert passages_of("a/sick_leave.txt", "    Bring a note.")[0].text == "sick leave\n\nBring a note."


@pytest.mark.parametrize("seed", range(20))
def test_no_word_is_lost_and_no_passage_is_too_long(seed):
    rng = random.Random(seed)
    glue = [" "] * 30 + [
        ". W",
        "\n",
        "\n\n",
        "\n\n# ",
        "\n\n## ",
        "\n- ",
        "\n> ",
        "\n```\n",
        " | ",
        "\n    ",
        "\n---\n",
    ]
    text = "".join(f"w{number}x{rng.choice(glue[: 31 if seed % 4 == 0 else None])}" for number in range(600))
    passages = passages_of("page.md", text)
    assert set(re.findall(r"w\d+x", " ".join(one.text for one in passages))) == set(re.findall(r"w\d+x", text))
    assert max(sum(map(len, one.statements)) for one in passages) <= PASSAGE_CHARACTERS


@pytest.mark.parametrize(
    "name, text, statements",
    [
        ("a.txt", "> 50 kg is 2*3*4 cm, in \\\\srv\\hr.", ["> 50 kg is 2*3*4 cm, in \\\\srv\\hr."]),
        ("a.md", "[Ann]: 555-1234\n\nSee __init__.py.", ["[Ann]: 555-1234.", "See __init__.py."]),
        ("a.md", "7. Open\n8. Close", ["7. Open.", "8. Close."]),
        ("a.md", "---\nowner: Ann Wu\n---\nIt is red.", ["owner: Ann Wu", "It is red."]),
        ("a.md", "| A | B |\n| - | - |\n| x | y |\n| x | y | z |", ["A: x; B: y.", "x; y; z."]),
    ],
)
def test_facts_stay_as_they_were_typed(name, text, statements):
    assert [statement for one in passages_of(name, text) for statement in one.statements] == statements


def test_a_fact_is_under_its_own_title():
    passages = passages_of("v1.2 hours.md", "# Paris\n\nOpen at 9.\n\n# Rome\n\n# Oslo\n\nShut.")
    assert [one.text for one in passages] == [
        *("v1.2 hours: Paris\n\nOpen at 9.", "v1.2 hours: Rome\n\nRome.", "v1.2 hours: Oslo\n\nShut.")
    ]


def test_a_choice_of_the_passages_numbers_is_wrong_and_so_is_another_chinese_number():
    passage = "Leave\n\nStaff get 25 days. Interns get 10 days. Sick pay lasts 30 days."
    assert not is_right("Staff get 10, 25 or 30 days.", "How much do staff get?", "Staff get 25 days.", passage)
    reference = "公司员工的年假为二十天。"
    assert not is_right("公司员工的年假为三十天。", "多久？", reference, reference)
    assert is_right("二十天。", "多久？", reference, reference)


def write_word_file(path, text):
    schemas = "http://schemas.openxmlformats.org"
    body = f"<w:body><w:p><w:r><w:t>{text}</w:t></w:r></w:p></w:body>"
    with zipfile.ZipFile(path, "w") as file:
        file.writestr(
            "word/document.xml", f'<w:document xmlns:w="{schemas}/wordprocessingml/2006/main">{body}</w:document>'
        )


def write_pdf(path, text):
    from matplotlib.figure import Figure

    figure = Figure()
    figure.text(0.1, 0.5, text)
    figure.savefig(path)


def test_pdf_word_and_html_are_read_like_markdown(tmp_path):
    write_pdf(tmp_path / "a.pdf", "The gate opens at 7.")
    write_word_file(tmp_path / "b.DOCX", "Der Schlüssel hängt links.")
    (tmp_path / "c.html").write_text("<title>Café</title><script>x()</script><p>It seats <b>40</b>.</p>", "utf-8")
    for name in ("README.md", "notice_period.md", "requirements.md", "LICENSE.txt"):
        (tmp_path / name).write_text(f"This is {name[:6]}")
    rows = list(rows_of(open_source(tmp_path).train))
    assert [passages_of(*row)[0].statements[-1] for row in rows] == [
        *("This is README.", "The gate opens at 7.", "Der Schlüssel hängt links.", "It seats 40."),
        *("This is notice.", "This is requir."),
    ]
    assert passages_of(*rows[3])[0].title == "Café"


@pytest.mark.parametrize("name, cause", [("scan.pdf", "OCR"), ("broken.pdf", "damaged"), ("broken.docx", "damaged")])
def test_a_document_that_cannot_be_read_is_named(name, cause, tmp_path):
    write_pdf(tmp_path / name, "") if name == "scan.pdf" else (tmp_path / name).write_bytes(b"\x00\x01")
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        list(rows_of(open_source(tmp_path).train))


@pytest.mark.parametrize(
    "question, answer, place",
    [
        ("When did the Orlanby Ferry start?", "It started in 1887.", 0),
        ("What does a ticket cost?", "A ticket costs three crowns.", 1),
        ("When did the Orlanby Ferry start?", "It started in 1888.", None),
        ("What does a ticket cost?", "A ticket costs 1887 crowns.", None),
        ("Who started it?", "It was started by Hesper Smith.", None),
        ("Who started it in 1990?", "Hesper Quaile started it.", None),
        ("How long is the ferry?", "The text does not say how long the ferry is.", None),
        ("Was it started in 1887?", "It was started in 1887.", None),
    ],
)
def test_only_answers_that_a_statement_backs_are_supported(question, answer, place):
    assert supporting_statement(FERRY, question, answer) == place


@pytest.mark.parametrize(
    "answer, right",
    [
        ("Three crowns.", True),
        ("You pay 3 crowns on the Orlanby Ferry.", True),
        ("It costs 4 crowns.", False),
        ("The documents do not say.", False),
        (" ".join(FERRY.statements), False),  # a recitation
    ],
)
def test_an_answer_is_right_if_it_gives_the_fact_and_no_others(answer, right):
    assert is_right(answer, "What does a ticket cost?", "A ticket costs 3 crowns.", FERRY.text) is right


def test_each_part_of_a_statement_is_asked_for():
    statement = "Descale it every six weeks with 1.5 grams from Norrow Repairs, never with vinegar."
    assert focuses(FERRY, statement) == ["six weeks", "1.5 grams", "Norrow Repairs", "never with vinegar"]
