"""Turns a block of Markdown into statements, each of which says something true without the others."""

import html
import re
import textwrap
from collections.abc import Iterator

from markdown_it.tree import SyntaxTreeNode

PASSAGE_CHARACTERS, _STATEMENT_CHARACTERS, _LEAD_CHARACTERS = 700, 350, 120
_FENCE = "```"
_CODE_SPAN = re.compile(r"(`+[^`]+`+)")
_BADGE = re.compile(r"\[!\[[^\]]*\]\([^)]*\)\]\([^)]*\)")
_LINK = re.compile(r"(!?)\[([^\]]*)\]\((?:mailto:)?((?:[^()\s]|\([^()\s]*\))*)[^)]*\)")
_DECORATION = re.compile(r"(?<![\w*])\*\*(?=\S)|(?<=\S)\*\*(?![\w*])|\\(?=[_*|])|~~[^~\n]+~~ ?")  # struck text is void
_LAYOUT_TAG = re.compile(
    r"(?i)</?(a|b|br|div|em|i|img|p|span|strong|table|tbody|td|th|thead|tr|u)(\s+\w+=[^<>]*)?\s*/?>"
)
_ENTITY = re.compile(r"&#?\w+;")
_SHORT_FORMS = "Dr Mr Mrs Ms St Prof No Fig approx ca vs Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec"
SENTENCE_END = re.compile(
    "".join(rf"(?<!\b{word}\.)" for word in _SHORT_FORMS.split())
    + r"(?<=[.!?])(?<!\b[A-ZА-Я]\.)(?<!\b\w\.\w\.)(?<!^\d\.)(?<!\n\d\.)\s+(?=[^a-z])"
    r"|(?<=[。！？।])(?![”」])|(?<=[。！？][”」])"
    r"|\n(?=[^\n:]{1,30}: |\s*[-*•] )"  # a line of a fact sheet or of a list
)


def is_code(statement: str) -> bool:
    return statement.startswith(f"{_FENCE}\n")


def plain_text(block: SyntaxTreeNode) -> str:
    """As it was typed, since a `*` or a `_` may be part of a fact."""
    return _undecorated("".join(child.content for child in block.children if child.type == "inline"))


def _undecorated(text: str) -> str:
    def with_address(link: re.Match[str]) -> str:
        is_image, words, address = link.groups()
        is_worth_telling = not is_image and re.search("://|@", address) and address not in words
        return f"{words} ({address})" if is_worth_telling else words

    def cleaned(prose: str) -> str:
        prose = _LINK.sub(with_address, _BADGE.sub("", _LAYOUT_TAG.sub(" ", prose)))
        return _ENTITY.sub(lambda entity: html.unescape(entity[0]), _DECORATION.sub("", prose))

    # Code is set aside under a number, so that a link or bold text can still enclose it.
    text = text.replace("\0", "")
    spans = _CODE_SPAN.findall(text)
    prose = cleaned(_CODE_SPAN.sub(lambda span: f"\0{spans.index(span[0])}\0", text))
    return re.sub(r"\0(\d+)\0", lambda number: spans[int(number[1])], prose)


def statements_of(block: SyntaxTreeNode, lines: list[str], lead: str = "") -> Iterator[str]:
    """`lines` are the document's. `lead` is what introduces a list, which each of its items repeats."""
    if block.type == "table" and block.map:
        yield from _table_rows(lines[slice(*block.map)])
    elif block.type in ("fence", "code_block"):
        yield from _code(block.content)
    elif block.type in ("paragraph", "heading"):
        for sentence in SENTENCE_END.split(plain_text(block)):
            for part in textwrap.wrap(" ".join(sentence.split()), _STATEMENT_CHARACTERS, break_on_hyphens=False):
                yield f"{part}." if part[-1].isalnum() and part == sentence.strip() else part
    elif block.type == "list_item":
        yield from _list_item(block, lines, lead)
    else:
        lead = lead or _introduction(block)
        for child in block.children:
            yield from statements_of(child, lines, lead if child.type == "list_item" else "")


def _introduction(block: SyntaxTreeNode) -> str:
    before = block.previous_sibling
    last = SENTENCE_END.split(plain_text(before))[-1] if before and before.type == "paragraph" else ""
    return " ".join(last.split()) if last.endswith((":", "：")) and len(last) <= _LEAD_CHARACTERS else ""


def _list_item(item: SyntaxTreeNode, lines: list[str], lead: str) -> list[str]:
    """`Berlin`, with `30 days` nested in it, also gives `Berlin: 30 days.`"""
    statements: list[str] = []
    inner_lead = ""
    for child in item.children:
        own = list(statements_of(child, lines, inner_lead))
        if own and not statements and child.type == "paragraph":
            own[0] = " ".join(filter(None, [lead, item.info and item.info + item.markup, own[0]]))
            inner_lead = own[0].rstrip(".:：") + ":" if len(own[0]) <= _LEAD_CHARACTERS else ""
        statements += own
    return statements


def _code(text: str) -> Iterator[str]:
    room, piece = PASSAGE_CHARACTERS - 2 * len(f"{_FENCE}\n"), ""
    for line in re.findall(rf"(?s)[^\n]{{0,{room - 1}}}\n|.{{1,{room - 1}}}(?:\s|\Z)|.{{1,{room}}}", text):
        if len(piece) + len(line) > room:
            yield f"{_FENCE}\n{piece.strip('\n')}\n{_FENCE}"
            piece = ""
        piece += line
    if piece.strip():
        yield f"{_FENCE}\n{piece.strip('\n')}\n{_FENCE}"


def _table_rows(lines: list[str]) -> Iterator[str]:
    """Each row says its columns' names, so that it stands alone. One of another width cannot be matched to them."""
    inner = [line.lstrip("> \t").rstrip().removeprefix("|").removesuffix("|") for line in lines[:1] + lines[2:]]
    cells = [re.split(r"(?<!\\)\|", line) for line in inner]
    rows = [[" ".join(_undecorated(cell).split()) for cell in row] for row in cells]
    if not any(rows[0]) and len(rows[0]) == 2 and not _is_bold(cells[1:2]):
        # Without a header, as Word and HTML give them, two columns may be labels and values.
        for label, *values in filter(any, rows):
            yield from textwrap.wrap(f"{label.rstrip(':')}: {'; '.join(values)}".strip(": ") + ".", PASSAGE_CHARACTERS)
        return
    names, *body = [row for row in rows if any(row)] or [[]]
    for row in body:
        labels = names if len(row) == len(names) else [""] * len(row)
        parts = [f"{name}: {cell}" if name else cell for name, cell in zip(labels, row, strict=True) if cell]
        yield from textwrap.wrap("; ".join(parts) + ".", PASSAGE_CHARACTERS)
    if not any(len(row) == len(names) for row in body):
        yield from textwrap.wrap("; ".join(names), PASSAGE_CHARACTERS)


def _is_bold(rows: list[list[str]]) -> bool:
    return all(cell.strip().startswith("**") for row in rows for cell in row)
