"""Joins a PDF's pages into running text."""

import re
from collections import Counter
from collections.abc import Sequence

_PAGE_NUMBER = re.compile(r"(?i)(?:page |- ?)?(\d+)(?: ?(?:of|/) ?\d+| ?-)?")
_NUMBER_BESIDE_WORDS = re.compile(r"(?i)[|·•–-]? *\bpage \d+(?: ?(?:of|/) ?\d+)? *[|·•–-]?|[|·•] *\d+$|^\d+ *[|·•]")
_BROKEN_WORD = re.compile(r"\b([^\W\d_]+)-\n([a-z]+)")


def _margin_key(line: str, page: int) -> str | int:
    """Equal on all pages for a running header, and for page numbers."""
    number = _PAGE_NUMBER.fullmatch(line.strip())
    return int(number[1]) - page if number else _NUMBER_BESIDE_WORDS.sub("", line).strip()


def _continuation(text: str, page: str) -> str:
    """A sentence or a table may go on over the page."""
    table, lines = text.rpartition("\n\n")[2].split("\n"), page.split("\n")
    if lines[1:2] == table[1:2] != [] and table[1].startswith("| - |"):  # as many columns
        is_header = lines[0] == table[0] or not lines[0].strip("| ")
        return "\n" + "\n".join(lines[2:] if is_header else lines[:1] + lines[2:])
    goes_on = re.match(r"[\w,-]", text[-1:]) and re.match(r"[a-z\d]", page)
    return ("\n" if goes_on else "\n\n") + page


def joined_pages(pages: Sequence[str]) -> str:
    """Without page numbers, with a running header or footer once, and with sentences and words whole again."""
    lines = [page.strip().split("\n") for page in pages if page.strip()]
    margins = Counter(key for page, own in enumerate(lines) for key in {_margin_key(own[at], page) for at in (0, -1)})
    running = {key for key, count in margins.items() if count > max(len(lines) / 2, 1) and str(key)[:1] != "|"}
    text = ""
    for page, own in enumerate(lines):
        ends = [at for at in {0, len(own) - 1} if _margin_key(own[at], page) in running]
        body = "\n".join(line for at, line in enumerate(own) if at not in ends).strip()
        text += _continuation(text, body)
    text += "".join(f"\n\n{key.lstrip('# ')}" for key in sorted(key for key in running if isinstance(key, str)))
    compounds = set(re.findall(r"\w+-\w+", text))
    return _BROKEN_WORD.sub(lambda parts: ("-" * ("-".join(parts.groups()) in compounds)).join(parts.groups()), text)
