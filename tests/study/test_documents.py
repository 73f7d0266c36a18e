"""From files to passages and statements, and the rules that judge an answer by them."""

import random
import re
import zipfile

import pytest

from moe_ft import UserError
from moe_ft.data.documents.judging import declines, is_right, supporting_statement
from moe_ft.data.documents.passages import PASSAGE_CHARACTERS, Passage, passages_of
from moe_ft.data.sources import open_source, rows_of
from moe_ft.files import write_text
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
        ("a.md", "---\nweight: 12 kg\ntitle-holder: Bo\n---\nRed.", ["weight: 12 kg", "title-holder: Bo", "Red."]),
        ("a.md", "| A | B |\n| - | - |\n| x | y |\n| x | y | z |", ["A: x; B: y.", "x; y; z."]),
        ("a.md", "| | |\n|-|-|\n| Manager | Ada |\n| Room: | 12 |", ["Manager: Ada.", "Room: 12."]),
        ("a.md", "| | |\n|-|-|\n| **Zone** | **Fee** |\n| A | 5 |", ["Zone: A; Fee: 5."]),
        ("a.md", "> | A | B |\n> |-|-|\n> | x | y |", ["A: x; B: y."]),
        ("a.md", "Call ~~`a`~~ **`h[0](e)`** or `f(**k)`.", ["Call `h[0](e)` or `f(**k)`."]),
        ("a.md", "```\na()\n```\n\n    if b:\n        c()", ["```\na()\n```", "```\nif b:\n    c()\n```"]),
        ("a.md", "- Berlin\n  - 30 days", ["Berlin.", "Berlin: 30 days."]),
        ("a.md", "Go. Never bring:\n\n- dogs", ["Go.", "Never bring:", "Never bring: dogs."]),
        ("a.md", "By Prof. Voss in Jan. 2004. See Fig. 3.", ["By Prof. Voss in Jan. 2004.", "See Fig. 3."]),
        ("a.md", "# FAQ\n\n## Can I bring a dog?\n\nNo.", ["Can I bring a dog? No."]),
        ("a.txt", "The password is tulip42\n\nAsk.", ["The password is tulip42.", "Ask."]),
        ("a.md", "[![CI](a.svg)](http://ci)\n\n<!-- secret -->\n\nR&amp;D has `<!-- -->`.", ["R&D has `<!-- -->`."]),
        ("a.md", "---\ntags:\n  - hr\nowners:\n  - Ann\n---\nRed.", ["owners: - Ann", "Red."]),
        ("a.md", "---\n\n# note\ntitle: T\n---\nRed.", ["Red."]),
        (
            "a.md",
            "Bis zum 31. März, z. B. nach Abs. 3. Er kommt.",
            ["Bis zum 31. März, z. B. nach Abs. 3.", "Er kommt."],
        ),
        ("a.md", "It takes max. 30 days. Ask.", ["It takes max. 30 days.", "Ask."]),
        ("a.md", "**Dogs?**\n\nNo.\n\nQ: Cats?\nA: Yes.", ["Dogs? No.", "Q: Cats? A: Yes."]),
        ("a.md", "Shun the following.\n\n- dogs", ["Shun the following.", "Shun the following: dogs."]),
        ("a.md", "Keep what is listed\nin this file: x.", ["Keep what is listed in this file: x."]),
        ("a.txt", "Never:\n- smoke\n- run", ["Never:", "Never: smoke.", "Never: run."]),
        ("a.md", "1. Open\n1. Close", ["1. Open.", "2. Close."]),
        ("a.md", "Swap <a> for char**.\n\n是**100元**。", ["Swap <a> for char**.", "是100元。"]),
        ("a.md", "| A | B |\n|-|-|\n| ✅ | ❌ |", ["A: yes; B: no."]),
        ("a.md", "%% Bob goes %%\n{/* 99 */}\nIt is <del>20</del> 15, `%% a %%`.", ["It is 15, `%% a %%`."]),
        ("a.md", "See [[VPN|the guide]], port ==80==. ^abc123", ["See the guide, port 80."]),
        (
            "a.md",
            '=== "Mac"\n\n    Use 80.\n\n!!! warning\n    Hot.\n\n    Very.',
            ["Mac: Use 80.", "warning: Hot.", "Very."],
        ),
        ("a.md", "> [!tip] Keys\n> They expire.", ["Keys: They expire."]),
        ("a.mdx", "import T from 't';\n\n<TabItem value='m' label='Mac'>\nUse 80.\n</TabItem>", ["Mac: Use 80."]),
        (
            "a.md",
            ":::danger Care\nHot.\n:::\n<details><summary>Why?</summary>Fire.</details>",
            ["Care: Hot.", "Why? Fire."],
        ),
        ("a.md", "<table><tr><th>A</th><th>B</th></tr><tr><td></td><td>5</td></tr></table>", ["B: 5."]),
        ("a.md", "| | | | |\n|-|-|-|-|\n| Name: | Ada | **Room** | 4 |", ["Name: Ada; Room: 4."]),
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


def word_paragraph(text):
    return f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"


def write_word_file(path, content):
    schemas = "http://schemas.openxmlformats.org"
    body = f"<w:body>{content}</w:body>"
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
    write_word_file(tmp_path / "b.DOCX", word_paragraph("Der Schlüssel hängt links."))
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


@pytest.mark.parametrize(
    "question, reference, right, wrong",
    [
        ("Are dogs allowed?", "Dogs are not allowed here.", "No, they aren’t allowed here.", "Dogs are allowed here."),
        ("Can I come?", "No, it is shut.", "No.", "Yes, it is shut."),
        ("How much leave?", "At Acme you get 28 days.", "Twenty-eight days.", "28 weeks."),
        ("How much leave?", "You get 28 days.", "28 days a year.", "25, 28 or 30 days."),
        ("What did it cost?", "$4.50 million.", "It was $4.5 million.", "$4.5 billion."),
        ("How cold is it?", "It is -18 degrees.", "−18 degrees.", "18 degrees."),
        ("When does it open?", "At 9:00 am.", "9 a.m.", "9 pm"),
        ("When is it?", "On 5 May.", "May 5.", "5 June."),
        ("Where is it?", "It is in Australia.", "Australia.", "In Austria."),
        ("Which gate?", "It is gate A12.", "A12", "B12"),
        ("Who is the miller?", "Ada Voss is the miller.", "It is Ada Voss.", "Bob Voss is the miller."),
        ("What is the limit?", "It is 5 GB.", "5 gigabytes.", "It is 5 MB."),
        ("When does it open?", "It opens at 9 AM.", "9am", "At 9 PM."),
        ("What is the timeout?", "It is 30 seconds.", "30 seconds.", "30 ms."),
        ("Who gets requests?", "Requests go to HR.", "HR.", "Requests go to IT."),
        ("When is it?", "On January 15, 2025.", "Jan 15, 2025.", "Jun 15, 2025."),
        ("What did it cost?", "It cost $2.5 million.", "$2.5M.", "$2.5B."),
        ("Which version?", "It needs Python 3.10.", "3.10.", "3.11."),
        ("What port?", "The port is 8080.", "If you do not specify one, 8080.", "It is not specified."),
        ("What is the limit?", "Bags must not weigh over 23 kg.", "Bags can weigh up to 23 kg.", "Bags weigh 32 kg."),
        ("What is the fee?", "It is $40.", "40 dollars.", "It is €40."),
        ("What is the share?", "It is 40%.", "Forty percent.", "40 euros."),
        ("What is required?", "Python 3.10 is required.", "Python 3.10.", "Python 3.1 is required."),
        ("When is it due?", "It is due 2024-03-01.", "March 1, 2024.", "It is due 2024-01-03."),
        ("How long is the notice?", "The notice is one month.", "1 month.", "The notice is six months."),
        ("How many?", "There are 1,500,000.", "1.5 million.", "1.5 billion."),
        ("How many?", "There are 200.", "Two hundred.", "Two."),
        ("When does it open?", "At 09:00.", "At 9 am.", "At 19:00."),
        ("Who owns it?", "Owner: Ada; team: platform.", "Ada.", "Owner: Bob; team: platform."),
        ("Who runs it?", "It is run by Dr. Smith.", "Dr Smith.", "It is run by Dr. Jones."),
        ("Where is it?", "It is in Niger.", "Niger.", "In Nigeria."),
        ("What do I set?", "Set `APP_PORT` there.", "Set APP_PORT.", "Set `APP_HOST` there."),
        ("What do I take?", "You take plan A.", "Take plan A.", "You take plan B."),
        ("Is it free?", "Free: no; Pro: yes.", "Pro: yes; Free: no.", "Free: yes; Pro: no."),
        ("And parking?", "Parking is not available.", "It is not available.", "I do not know if it is available."),
        ("How much leave?", "You get 30 days.", "30 days, which does not include holidays.", "I don't have that."),
        ("多久？", "员工的年假为五天。", "五天。", "员工的年假为八天。"),
    ],
)
def test_the_same_fact_in_another_form_is_right_and_a_near_miss_is_wrong(question, reference, right, wrong):
    judged = [is_right(answer, question, reference, f"Page\n\n{reference}") for answer in (reference, right, wrong)]
    assert judged == [True, True, False]


def test_a_corrected_reference_counts_and_not_its_passage():
    judged = [is_right(f"{n} marks.", "The price?", "It is 55 marks.", "Inn\n\nIt is 40 marks.") for n in (55, 40, 999)]
    assert judged == [True, False, False]


def test_an_answer_that_drops_a_negation_is_not_supported():
    passage = Passage("a.md", "Office", ("Dogs are not allowed in the kitchen.",))
    answers = "Dogs are not allowed in the kitchen.", "Dogs are allowed in the kitchen."
    assert [supporting_statement(passage, "What about dogs?", answer) for answer in answers] == [0, None]


def test_what_a_statement_affirms_beside_a_negation_is_supported():
    passage = Passage("a.md", "Terms", ("The policy covers fire but does not cover floods.",))
    answers = "The policy covers fire.", "The policy covers floods."
    assert [supporting_statement(passage, "What is insured?", answer) for answer in answers] == [0, None]


def test_ways_to_decline():
    refusals = "That isn't covered in the documents.", "That isn't in the documents.", "The text does not include it."
    assert all(map(declines, (*refusals, "It is not listed.", "I don’t know.", "I don't have access to that.")))
    assert not any(map(declines, ("Dental care is not covered.", "The Mill is old and does not have a lift.")))


def test_a_web_page_is_read_without_what_surrounds_it(tmp_path):
    body = "<p>Skip</p><main><nav>Home</nav><p hidden>Cookies</p><p>It seats 40.</p></main><footer>©</footer>"
    (tmp_path / "a.html").write_text(f"<body>{body}</body>", "utf-8")
    assert [text for _, text in rows_of(open_source(tmp_path).train)] == ["It seats 40."]


def statements_in(folder):
    return [said for row in rows_of(open_source(folder).train) for one in passages_of(*row) for said in one.statements]


@pytest.mark.parametrize(
    "rows, statements",
    [
        (
            ["<th>Site</th><th>Day</th><th>Fee</th>", "<td rowspan=2>Oslo</td><td>Mon</td><td>5</td>"]
            + ["<td>Tue</td><td>6</td>", "<td>Rome</td><td colspan=2>none</td>"],
            ["Site: Oslo; Day: Mon; Fee: 5.", "Site: Oslo; Day: Tue; Fee: 6.", "Site: Rome; Day: none; Fee: none."],
        ),
        (
            ["<th colspan=3>Prices</th>", "<th rowspan=2>Item</th><th colspan=2>Fee</th>"]
            + ["<th>net</th><th>gross</th>", "<td>Tea</td><td>4</td><td>5</td>"],
            ["Prices.", "Item: Tea; Fee net: 4; Fee gross: 5."],
        ),
    ],
)
def test_a_merged_cell_counts_wherever_it_reaches(rows, statements, tmp_path):
    (tmp_path / "a.html").write_text(f"<h1>T</h1><table><tr>{'</tr><tr>'.join(rows)}</tr></table>")
    assert statements_in(tmp_path) == statements


@pytest.mark.parametrize(
    "body, statements",
    [
        ('<p>It is <i style="display: none">5</i>20.</p><p style="visibility:hidden">Old.</p>', ["It is 20."]),
        ("<button aria-expanded=false>Refunds?</button><div hidden>Yes.</div>", ["Refunds? Yes."]),
        (
            "<table><caption>Fees</caption><tr><th>A</th><th>B</th></tr><tr><td hidden>x</td><td>5 | 6</td></tr>",
            ["Fees.", "B: 5 | 6."],
        ),
        ("<p>&gt; 50 kg is heavy.</p><p># of seats is 4.</p>", ["> 50 kg is heavy.", "# of seats is 4."]),
    ],
)
def test_a_web_page_says_what_its_reader_would_see(body, statements, tmp_path):
    (tmp_path / "a.html").write_text(f"<h1>T</h1>{body}")
    assert statements_in(tmp_path) == statements


def test_a_word_file_that_unpacks_too_large_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.docx", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("word/document.xml", b" " * 2**26)
    parsed = []
    monkeypatch.setattr("moe_ft.data.documents.converters._as_shown", lambda xml: parsed.append(1) or xml)
    with pytest.raises(UserError, match="Cannot read"):
        statements_in(tmp_path)
    assert not parsed


def test_hidden_text_in_word_is_left_out(tmp_path):
    runs = [f"<w:r><w:rPr><w:vanish{on}/></w:rPr><w:t>{n}</w:t></w:r>" for n, on in ((5, ""), (20, ' w:val="0"'))]
    write_word_file(tmp_path / "a.docx", f"<w:p>{''.join(runs)}</w:p>")
    assert statements_in(tmp_path) == ["20."]


def test_a_word_list_goes_on_counting_after_a_note(tmp_path):
    numbered = '<w:p><w:pPr><w:numPr><w:ilvl w:val="0"/><w:numId w:val="1"/></w:numPr></w:pPr>'
    first, second = (word_paragraph(text).replace("<w:p>", numbered) for text in ("Open.", "Close."))
    write_word_file(tmp_path / "a.docx", first + word_paragraph("It is hot.") + second)
    with zipfile.ZipFile(tmp_path / "a.docx", "a") as file:
        file.writestr(
            "word/numbering.xml",
            '<w:numbering xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main">'
            '<w:abstractNum w:abstractNumId="0"><w:lvl w:ilvl="0"><w:numFmt w:val="decimal"/></w:lvl></w:abstractNum>'
            '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num></w:numbering>',
        )
    assert statements_in(tmp_path) == ["1. Open.", "It is hot.", "2. Close."]


def test_every_page_of_a_site_is_read_and_none_of_its_machinery(tmp_path):
    pages = "dev/index.md", "testing/index.md", "training/index.md", "evaluation.mdx", "training.md"
    for name in (*pages, "node_modules/x/HISTORY.md", "dev/_category_.json", "package.json"):
        write_text(tmp_path / name, f"It is {name}.")
    assert sorted(statements_in(tmp_path)) == sorted(f"It is {name}." for name in pages)


def test_a_merged_cell_in_word_does_too(tmp_path):
    def row(*texts, merge=""):
        cells = [f"<w:tc><w:tcPr>{merge * (not at)}</w:tcPr>{word_paragraph(t)}</w:tc>" for at, t in enumerate(texts)]
        return f"<w:tr>{''.join(cells)}</w:tr>"

    rows = row("Site", "Day", "Fee"), row("Oslo", "Mon", "5", merge='<w:vMerge w:val="restart"/>')
    write_word_file(tmp_path / "a.docx", f"<w:tbl>{''.join(rows)}{row('', 'Tue', '6', merge='<w:vMerge/>')}</w:tbl>")
    assert statements_in(tmp_path) == ["Site: Oslo; Day: Mon; Fee: 5.", "Site: Oslo; Day: Tue; Fee: 6."]


def test_scanned_pages_are_noted_and_a_pdf_that_is_mostly_those_is_refused(tmp_path):
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure

    text, picture = Figure(), Figure()
    text.text(0.1, 0.5, "The gate opens at 7.")
    picture.figimage([[0.0, 1.0]])
    for scans in (1, 2):
        with PdfPages(tmp_path / f"{scans}.pdf") as pdf:
            for figure in [text] + [picture] * scans:
                pdf.savefig(figure)
    assert [count for note, count in open_source(tmp_path / "1.pdf").notes.items() if "OCR" in note] == [1]
    with pytest.raises(UserError, match="no text on 2 of its 3 pages"):
        open_source(tmp_path / "2.pdf")


def test_each_part_of_a_statement_is_asked_for():
    statement = "Descale it every six weeks with 1.5 grams from Norrow Repairs, never with vinegar."
    assert focuses(FERRY, statement) == ["six weeks", "1.5 grams", "Norrow Repairs", "never with vinegar"]
