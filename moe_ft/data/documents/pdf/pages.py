"""Joins a PDF's pages into running text."""

import re
from collections.abc import Sequence

_BROKEN_WORD = re.compile(r"\b([^\W\d_]+)-\n([a-z]+)")


def joined_pages(pages: Sequence[str]) -> str:
    text = ""
    for page in filter(None, pages):
        text += _continuation(text, page)
    return _with_whole_words(text).strip()


def _continuation(text: str, page: str) -> str:
    """A sentence or a table may go on over the page."""
    table, lines = text.rpartition("\n\n")[2].split("\n"), page.split("\n")
    if lines[1:2] == table[1:2] != [] and table[1].startswith("| - |"):  # as many columns
        if lines[0] == table[0] or not lines[0].strip("| "):
            return "\n" + "\n".join(lines[2:])
        if "**" not in lines[0]:  # so it is no header
            return "\n" + "\n".join([lines[0], *lines[2:]])
    goes_on = re.match(r"[\w,-]", text[-1:]) and re.match(r"[a-z\d]", page)
    return ("\n" if goes_on else "\n\n") + page


def _with_whole_words(text: str) -> str:
    """A hyphen at a line's end stays, as in `re-sign`, unless the document shows that it breaks words."""
    words = set(re.findall(r"\w+(?:-\w+)*", text.lower()))
    breaks_words = any("".join(halves).lower() in words for halves in _BROKEN_WORD.findall(text))

    def mended(broken: re.Match[str]) -> str:
        compound = "-".join(broken.groups())
        return "".join(broken.groups()) if breaks_words and compound.lower() not in words else compound

    return _BROKEN_WORD.sub(mended, text)
