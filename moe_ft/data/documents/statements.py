"""Turns a block of Markdown into statements, each of which says something true without the others."""

import html
import re
import textwrap
from collections.abc import Iterator
from itertools import zip_longest

from markdown_it.tree import SyntaxTreeNode

from moe_ft.data.documents.sentences import sentences

PASSAGE_CHARACTERS, _STATEMENT_CHARACTERS, _LEAD_CHARACTERS = 700, 350, 250
_FENCE = "```"
_CODE_SPAN = re.compile(r"(`+[^`]+`+)")
_BADGE = re.compile(r"\[!\[[^\]]*\]\([^)]*\)\]\([^)]*\)")
_LINK = re.compile(r"(!?)\[([^\]]*)\]\((?:mailto:)?((?:[^()\s]|\([^()\s]*\))*)[^)]*\)")
_BOLD = re.compile(r"(?s)(?<![A-Za-z\d*\\])\*\*(?=[^\s*])(.+?)(?<=\S)\*\*(?![A-Za-z\d*])")
_DECORATION = re.compile(r"\\(?=[_*|])|(?m:^)\\(?=[>#])|~~[^~\n]+~~ ?")  # struck text is void
_LAYOUT_TAG = re.compile(r"(?i)<(/?)(a|b|br|div|em|i|img|kbd|p|span|strong|u)(\s+\w+=[^<>]*)?\s*/?>")
_TICKS = dict.fromkeys("✅✓✔☑", "yes") | dict.fromkeys("❌✗✘✖", "no")
_ENTITY = re.compile(r"&#?\w+;")
_POINTS_AHEAD = re.compile(r"(?i)[:：]$|\b(following|as follows|folgende\w*)\b|\bbelow\.$")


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

    def without_tag(tag: re.Match[str]) -> str:
        is_closing, name, attributes = tag.groups()
        is_markup = is_closing or attributes or name in ("br", "div", "p") or f"</{name}>" in text
        return " " if is_markup else tag[0]  # or else a placeholder, as in `Replace <a> with <b>`

    def cleaned(prose: str) -> str:
        prose = _LINK.sub(with_address, _BADGE.sub("", _LAYOUT_TAG.sub(without_tag, _BOLD.sub(r"\1", prose))))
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
        for sentence in sentences(plain_text(block)):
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
    last = sentences(plain_text(before))[-1] if before and before.type == "paragraph" else ""
    is_introduction = _POINTS_AHEAD.search(last) and len(last) <= _LEAD_CHARACTERS
    return re.sub(r"\.$", ":", " ".join(last.split())) if is_introduction else ""


def _list_item(item: SyntaxTreeNode, lines: list[str], lead: str) -> list[str]:
    """`Berlin`, with `30 days` nested in it, also gives `Berlin: 30 days.`"""
    statements: list[str] = []
    inner_lead = ""
    for child in item.children:
        own = list(statements_of(child, lines, inner_lead))
        if own and not statements and child.type == "paragraph":
            own[0] = " ".join(filter(None, [lead, _number_of(item), own[0]]))
            inner_lead = own[0].rstrip(".:：") + ":" if len(own[0]) <= _LEAD_CHARACTERS else ""
        statements += own
    return statements


def _number_of(item: SyntaxTreeNode) -> str:
    """Items that are all typed as `1.` count up."""
    items = item.siblings
    counts_up = item.info and len(items) > 1 and items[0].info == items[1].info
    return item.info and f"{int(items[0].info) + items.index(item) if counts_up else item.info}{item.markup}"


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
    texts = [[" ".join(_undecorated(cell).split()) for cell in row] for row in cells]
    rows = [[_TICKS.get(text.rstrip("\ufe0f"), text) for text in row] for row in texts]
    if not any(rows[0]) and _holds_labels_and_values(cells[1:]):
        for row in filter(any, rows):
            parts = [
                f"{label.rstrip(':')}: {value}".strip(": ")
                for label, value in zip_longest(row[::2], row[1::2], fillvalue="")
            ]
            yield from textwrap.wrap("; ".join(filter(None, parts)) + ".", PASSAGE_CHARACTERS)
        return
    names, *body = [row for row in rows if any(row)] or [[]]
    for row in body:
        labels = names if len(row) == len(names) else [""] * len(row)
        parts = [f"{name}: {cell}" if name else cell for name, cell in zip(labels, row, strict=True) if cell]
        yield from textwrap.wrap("; ".join(parts) + ".", PASSAGE_CHARACTERS)
    if not any(len(row) == len(names) for row in body):
        yield from textwrap.wrap("; ".join(names), PASSAGE_CHARACTERS)


def _holds_labels_and_values(rows: list[list[str]]) -> bool:
    """Of a table without a header, as Word and HTML give them. A form has several pairs in a row."""
    if not rows or _are_labels(rows[0]):
        return False
    return len(rows[0]) == 2 or (len(rows[0]) % 2 == 0 and all(_are_labels(row[::2]) for row in rows))


def _are_labels(cells: list[str]) -> bool:
    return all(cell.strip().startswith("**") or cell.strip().endswith(":") for cell in cells)
