"""Takes running headers, footers and page numbers out of a document's lines."""

import re
from collections import Counter
from collections.abc import Sequence

from moe_ft.data.documents.pdf.lines import Line, Span

_MARGIN = 0.1  # of the page's height
_PAGE_NUMBER = re.compile(r"(?i)(?:[|·•–-] *)?(?:\bpage )?(?<![\w.,:/-])(\d+)(?: ?(?:of|/) ?\d+)?(?: *[|·•–-])?(?!\S)")
_ADDRESS = re.compile(r"(file|https?)://")  # which a browser prints
Key = tuple[str, int | None]  # a text without its page number, and how far that number is from the page's place


def _keys(span: Span, page: int) -> list[Key]:
    numbers = _PAGE_NUMBER.finditer(span.text)
    numbered = [((span.text[: n.start()] + span.text[n.end() :]).strip(" |·•–-"), int(n[1]) - page) for n in numbers]
    return [*numbered, (span.text, None)]


def running_spans(pages: Sequence[Sequence[Line]], heights: Sequence[float], body_size: int) -> dict[Span, str]:
    """Each with its text apart from the page number, if that is worth saying once."""
    keys = {
        (page, span): _keys(span, page)
        for page, (lines, height) in enumerate(zip(pages, heights, strict=True))
        for line in lines
        for span in line
        if not _MARGIN * height < span.top < span.bottom < (1 - _MARGIN) * height
        and not (len(line) > 1 and span.is_bold)  # the names of a table's columns
    }
    counts = Counter(key for _, key in {(page, key) for (page, _), own in keys.items() for key in own})

    def is_running(key: Key, span: Span) -> bool:
        if key[1] is None:
            return counts[key] > max(len(pages) / 2, 1)
        return counts[key] > 1 and not (span.is_bold and span.size > body_size + 1)  # as `Step 2` is no page number

    running = {span: key[0] for (_, span), own in keys.items() for key in reversed(own) if is_running(key, span)}
    for line in (line for lines in pages for line in lines if any(span in running for span in line)):
        running |= {span: span.text for span in line if span not in running}  # such as a chapter's name
    return {span: "" if _ADDRESS.match(text) else text for span, text in running.items()}
