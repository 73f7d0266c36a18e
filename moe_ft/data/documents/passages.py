"""Cuts a document into passages that a model can read at once, and those into statements."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePath

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

PASSAGE_CHARACTERS, _STATEMENT_CHARACTERS = 700, 350
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table").disable("code")  # plain text is often indented
_FRONT_MATTER = re.compile(r"\A--- *\n((?:[\w-]+:.*\n)(?:.*\n)*?)--- *\n")
_NAMED_TITLE = re.compile(r"""(?m)^title:\s*["']?(.+?)["']?\s*$""")
_SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[DMS][rst]\.)(?<!\bMrs\.)(?<!\bNo\.)(?<!\b\w\.\w\.)\s+(?=[^a-z])"
    r"|(?<=[。！？])"
    r"|\n(?=[^\n:]{1,30}: )"  # a line of a fact sheet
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


def passages_of(file: str, text: str) -> list[Passage]:
    title = re.sub(r"[-_]+", " ", PurePath(file).name.partition(".")[0])
    title, text = (unicodedata.normalize("NFC", part) for part in (title, text))  # so that words compare equal
    if front_matter := _FRONT_MATTER.match(text):
        named = _NAMED_TITLE.search(front_matter[1])
        title, text = named[1] if named else title, text[front_matter.end() :]
    blocks = SyntaxTreeNode(_MARKDOWN.parse(text)).children
    if len(blocks) > 1 and _is_title(blocks[0]):
        title, blocks = _plain(blocks[0]), blocks[1:]
    passages: list[Passage] = []
    headings: dict[str, str] = {}  # by level
    statements: list[str] = []

    def close() -> None:
        if statements:
            passages.append(Passage(file, ": ".join([title, *headings.values()]), tuple(statements)))
            statements.clear()

    for block, following in pairwise([*blocks, None]):
        assert block
        heads_something = following and (following.type != "heading" or following.tag > block.tag)
        if block.type == "heading" and heads_something:
            close()
            headings = {level: name for level, name in headings.items() if level < block.tag}
            headings[block.tag] = _plain(block)
            continue
        for statement in _statements(block):
            if sum(map(len, statements)) + len(statement) > PASSAGE_CHARACTERS:
                close()
            statements.append(statement)
    close()
    return passages


def _is_title(block: SyntaxTreeNode) -> bool:
    """A first heading, or in plain text a short first line that is no sentence."""
    if block.type != "paragraph":
        return block.type == "heading"
    text = _plain(block)
    return len(text) <= _TITLE_CHARACTERS and not re.search(r"[\n.!?:。！？]", text)


def _plain(node: SyntaxTreeNode) -> str:
    if node.type in ("softbreak", "hardbreak"):
        return "\n"
    text = "".join(map(_plain, node.children)) if node.children else node.content
    address = str(node.attrs.get("href", "")).removeprefix("mailto:")
    return f"{text} ({address})" if re.search("://|@", address) and address not in text else text


def _statements(block: SyntaxTreeNode) -> Iterator[str]:
    if block.type == "table":
        yield from _table_rows(block)
    elif block.type == "fence":
        yield from textwrap.wrap(block.content, PASSAGE_CHARACTERS, replace_whitespace=False, expand_tabs=False)
    elif block.type in ("paragraph", "heading"):
        for sentence in _SENTENCE_END.split(_plain(block)):
            for part in textwrap.wrap(" ".join(sentence.split()), _STATEMENT_CHARACTERS, break_on_hyphens=False):
                yield f"{part}." if part[-1].isalnum() and part == sentence.strip() else part
    else:
        for child in block.children:
            yield from _statements(child)


def _table_rows(table: SyntaxTreeNode) -> Iterator[str]:
    """Each row says its columns' names, so that it stands alone."""
    rows = [[_plain(cell) for cell in row.children] for part in table.children for row in part.children]
    names, *body = [row for row in rows if any(row)] or [[]]
    for row in body or [names]:
        cells = [f"{name}: {cell}" if name and body else cell for name, cell in zip(names, row, strict=True) if cell]
        yield from textwrap.wrap("; ".join(cells) + ".", PASSAGE_CHARACTERS)
