"""Cuts a document into passages that a model can read at once, and those into statements."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePath

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from moe_ft.data.rows import file_type

PASSAGE_CHARACTERS, _STATEMENT_CHARACTERS = 700, 350
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table").disable(["code", "reference"])
_PARAGRAPHS = MarkdownIt("zero")
_LINK = re.compile(r"!?\[([^\]]*)\]\((?:mailto:)?([^)\s]*)[^)]*\)")
_DECORATION = re.compile(r"(?<![\w*])\*\*(?=\S)|(?<=\S)\*\*(?![\w*])|\\(?=[_*|])")
_FRONT_MATTER = re.compile(r"\A--- *\n((?:[\w-]+:.*\n)(?:.*\n)*?)--- *\n")
_NAMED_TITLE = re.compile(r"""(?m)^title:\s*["']?(.+?)["']?\s*$""")
SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[DMS][rst]\.)(?<!\bMrs\.)(?<!\bNo\.)(?<!\b\w\.\w\.)(?<!^\d\.)(?<!\n\d\.)\s+(?=[^a-z])"
    r"|(?<=[。！？])"
    r"|\n(?=[^\n:]{1,30}: |\s*[-*•] )"  # a line of a fact sheet or of a list
)
_TITLE_CHARACTERS = 60


@dataclass(frozen=True)
class Passage:
    file: str
    title: str  # of the document, and then of the section
    statements: tuple[str, ...]

    @property
    def text(self) -> str:
        return f"{self.title}\n\n{' '.join(self.statements)}"


def passages_of(file: str, text: str, context: str = "") -> list[Passage]:
    """`context` goes before the title, for documents that it would not tell apart."""
    name = PurePath(file).name
    title = re.sub(r"[-_]+", " ", name[: name.lower().rfind(kind)] if (kind := file_type(Path(file))) else name)
    title, text = (unicodedata.normalize("NFC", part) for part in (title, text))  # so that words compare equal
    facts: list[str] = []
    if front_matter := _FRONT_MATTER.match(text):
        named = _NAMED_TITLE.search(front_matter[1])
        title = named[1] if named else title
        text = text[front_matter.end() :]
        facts = [" ".join(line.split()) for line in _NAMED_TITLE.sub("", front_matter[1]).splitlines() if line.strip()]
    lines = text.split("\n")
    blocks = SyntaxTreeNode((_PARAGRAPHS if kind == ".txt" else _MARKDOWN).parse(text)).children
    blocks = [block for block in blocks if any(_statements(block, lines))]
    if len(blocks) > 1 and _is_title(blocks[0], blocks[1:]):
        title, blocks = _plain(blocks[0]).lstrip("# "), blocks[1:]
    passages: list[Passage] = []
    headings: dict[str, str] = {}  # by level
    statements = facts

    def close() -> None:
        if statements:
            parts = context, title, *headings.values()
            passages.append(Passage(file, ": ".join(filter(None, parts)), tuple(statements)))
            statements.clear()

    for block, following in pairwise([*blocks, None]):
        assert block
        if block.type == "heading":
            close()
            headings = {level: name for level, name in headings.items() if level < block.tag}
            headings[block.tag] = _plain(block)
            if following and (following.type != "heading" or following.tag > block.tag):
                continue
        for statement in _statements(block, lines):
            if sum(map(len, statements)) + len(statement) > PASSAGE_CHARACTERS:
                close()
            statements.append(statement)
    close()
    return passages


def _is_title(block: SyntaxTreeNode, rest: list[SyntaxTreeNode]) -> bool:
    """The only heading of its level, or in plain text a short first line that is no sentence."""
    if block.type != "paragraph":
        return block.type == "heading" and not any(other.tag == block.tag for other in rest)
    text = _plain(block)
    return len(text) <= _TITLE_CHARACTERS and not re.search(r"[\n.!?:。！？]", text)


def _plain(block: SyntaxTreeNode) -> str:
    """As it was typed, since a `*` or a `_` may be part of a fact."""
    return _undecorated("".join(child.content for child in block.children if child.type == "inline"))


def _undecorated(text: str) -> str:
    def with_address(link: re.Match[str]) -> str:
        words, address = link.groups()
        return f"{words} ({address})" if re.search("://|@", address) and address not in words else words

    return _DECORATION.sub("", _LINK.sub(with_address, text))


def _statements(block: SyntaxTreeNode, lines: list[str]) -> Iterator[str]:
    if block.type == "table" and block.map:
        yield from _table_rows(lines[slice(*block.map)])
    elif block.type == "fence":
        yield from textwrap.wrap(block.content, PASSAGE_CHARACTERS, replace_whitespace=False, expand_tabs=False)
    elif block.type in ("paragraph", "heading"):
        for sentence in SENTENCE_END.split(_plain(block)):
            for part in textwrap.wrap(" ".join(sentence.split()), _STATEMENT_CHARACTERS, break_on_hyphens=False):
                yield f"{part}." if part[-1].isalnum() and part == sentence.strip() else part
    else:
        inner = [statement for child in block.children for statement in _statements(child, lines)]
        if block.type == "list_item" and block.info:  # its number
            inner[:1] = [" ".join([block.info + block.markup, *inner[:1]])]
        yield from inner


def _table_rows(lines: list[str]) -> Iterator[str]:
    """Each row says its columns' names, so that it stands alone. One of another width cannot be matched to them."""
    cells = [re.split(r"(?<!\\)\|", line.strip().removeprefix("|").removesuffix("|")) for line in lines[:1] + lines[2:]]
    rows = [[_undecorated(cell).strip() for cell in row] for row in cells]
    names, *body = [row for row in rows if any(row)] or [[]]
    for row in body:
        labels = names if len(row) == len(names) else [""] * len(row)
        parts = [f"{name}: {cell}" if name else cell for name, cell in zip(labels, row, strict=True) if cell]
        yield from textwrap.wrap("; ".join(parts) + ".", PASSAGE_CHARACTERS)
    if not any(len(row) == len(names) for row in body):
        yield from textwrap.wrap("; ".join(names), PASSAGE_CHARACTERS)
