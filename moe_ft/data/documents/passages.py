"""Cuts a document into passages that a model can read at once."""

import re
import unicodedata
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePath

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from moe_ft.data.documents.dialects import plain_markdown
from moe_ft.data.documents.statements import PASSAGE_CHARACTERS, is_code, plain_text, statements_of
from moe_ft.data.documents.terms import terms
from moe_ft.data.rows import file_type

_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table").disable("reference")
_WITHOUT_INDENTED_CODE = MarkdownIt("commonmark", {"html": False}).enable("table").disable(["code", "reference"])
_PARSERS = {
    ".md": _MARKDOWN,
    ".markdown": _MARKDOWN,
    ".mdx": _WITHOUT_INDENTED_CODE,
    ".txt": MarkdownIt("zero").enable("list"),
}
_MARKDOWN_TYPES = ".md", ".markdown", ".mdx"
_FRONT_MATTER = re.compile(r"\A(?:---|\+\+\+) *\n(?:(?:#.*| *)\n)*([\w-]+(?::| =).*\n(?:.*\n)*?)(?:---|\+\+\+) *\n")
_NAMED_TITLE = re.compile(r"""(?m)^title(?::| =)\s*["']?(.+?)["']?\s*$""")
_FIELD = re.compile(r"(?m)^[^\s#-].*(?:\n[\s-].*)*")  # with the lines that continue it
_FOR_THE_SITE = re.compile(r"(title|tags|categories|keywords|draft|layout|slug|permalink|cssclass\w*|sidebar\w*) ?[:=]")
_MARK_OF_A_COPY = re.compile(r"(?: - Copy| copy(?: \d)?| \(\d\))+$")
_TITLE_CHARACTERS = 60
_SIGN_OF_A_SENTENCE = re.compile(r"[\n.!?:。！？]|\b(is|are|was|were|has|have)\b")


@dataclass(frozen=True)
class Passage:
    file: str
    title: str  # of the document, and then of the section
    statements: tuple[str, ...]

    @property
    def text(self) -> str:
        body = "".join(self.statements[:1])
        for before, statement in pairwise(self.statements):
            body += ("\n" if is_code(before) or is_code(statement) else " ") + statement
        return f"{self.title}\n\n{body}"


def passages_of(file: str, text: str, context: str = "") -> list[Passage]:
    """`context` goes before the title, for documents that it would not tell apart."""
    name = PurePath(file).name
    stem = name[: name.lower().rfind(kind)] if (kind := file_type(Path(file))) else name
    title = re.sub(r"[-_]+", " ", _MARK_OF_A_COPY.sub("", stem))
    title, text = (unicodedata.normalize("NFC", part) for part in (title, text))  # so that words compare equal
    facts: list[str] = []
    if front_matter := _FRONT_MATTER.match(text):
        named = _NAMED_TITLE.search(front_matter[1])
        title = named[1] if named else title
        text = text[front_matter.end() :]
        facts = [" ".join(field.split()) for field in _FIELD.findall(front_matter[1]) if not _FOR_THE_SITE.match(field)]
    parser = _PARSERS.get(kind, _WITHOUT_INDENTED_CODE)
    text = plain_markdown(text) if kind in _MARKDOWN_TYPES else text
    lines = text.split("\n")
    blocks = SyntaxTreeNode(parser.parse(text)).children
    blocks = [block for block in blocks if any(statements_of(block, lines))]
    if len(blocks) > 1 and _is_title(blocks[0], blocks[1:]):
        title, blocks = plain_text(blocks[0]).lstrip("# "), blocks[1:]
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
            headings[block.tag] = plain_text(block)
            if following and (following.type != "heading" or following.tag > block.tag):
                continue
        for statement in statements_of(block, lines):
            heading = next(reversed(headings.values()), "")
            if heading.endswith("?") and not statements and not terms(statement) - terms("yes"):
                statement = f"{heading} {statement}"  # a bare yes or no
            elif statements and _belongs_to(statements[-1], statement):
                statement = f"{statements.pop()} {statement}"
            if sum(map(len, statements)) + len(statement) > PASSAGE_CHARACTERS:
                close()
            statements.append(statement)
    close()
    return passages


def _belongs_to(lead: str, statement: str) -> bool:
    """An answer says nothing without its question, and a tab's text is only true under its label."""
    is_open = lead.endswith(("?", "？", ":", "：")) and not statement.startswith(lead) and not is_code(statement)
    return is_open and not statement.endswith(("?", "？", ":", "：")) and len(lead + statement) < PASSAGE_CHARACTERS


def _is_title(block: SyntaxTreeNode, rest: list[SyntaxTreeNode]) -> bool:
    """The only heading of its level, or in plain text a short first line that is no sentence."""
    if block.type != "paragraph":
        return block.type == "heading" and not any(other.tag == block.tag for other in rest)
    text = plain_text(block)
    return len(text) <= _TITLE_CHARACTERS and not _SIGN_OF_A_SENTENCE.search(text)
