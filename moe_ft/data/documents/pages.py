"""Joins a PDF's pages into running text."""

import re
from collections import Counter
from collections.abc import Sequence

_PAGE_NUMBER = re.compile(r"(?i)(?:page |- ?)?(\d+)(?: ?(?:of|/) ?\d+| ?-)?")
_BROKEN_WORD = re.compile(r"\b([^\W\d_]+)-\n([a-z]+)")


def _margin_key(line: str, page: int) -> str | int:
    """Equal on all pages for a running header, and for page numbers."""
    number = _PAGE_NUMBER.fullmatch(line.strip())
    return int(number[1]) - page if number else line.strip()


def joined_pages(pages: Sequence[str]) -> str:
    """Without page numbers, with a running header or footer once, and with sentences and words whole again."""
    lines = [page.strip().split("\n") for page in pages if page.strip()]
    margins = Counter(key for page, own in enumerate(lines) for key in {_margin_key(own[at], page) for at in (0, -1)})
    running = {key for key, count in margins.items() if count > max(len(lines) / 2, 1)}
    text = ""
    for page, own in enumerate(lines):
        ends = [at for at in {0, len(own) - 1} if _margin_key(own[at], page) in running]
        body = "\n".join(line for at, line in enumerate(own) if at not in ends).strip()
        goes_on = re.match(r"[\w,-]", text[-1:]) and re.match(r"[a-z\d]", body)
        text += ("\n" if goes_on else "\n\n") + body
    text += "".join(f"\n\n{key}" for key in sorted(key for key in running if isinstance(key, str)))
    compounds = set(re.findall(r"\w+-\w+", text))
    return _BROKEN_WORD.sub(lambda parts: ("-" * ("-".join(parts.groups()) in compounds)).join(parts.groups()), text)
