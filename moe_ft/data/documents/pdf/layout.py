"""Turns each page into Markdown: headings, paragraphs, lists and tables."""

import re
from collections import Counter
from itertools import groupby, pairwise
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import pdfplumber
from pdfplumber.page import Page

from moe_ft.data.documents.pdf.lines import LIST_MARK, Line, Span, lines_of, whole, words_of
from moe_ft.data.documents.pdf.tables import aligned_rows, is_within, ruled_rows, table_markdown

_HEADING_SIZES = 1.75, 1.35, 1.12  # times the body's, for each level
_HEADING_CHARACTERS, _WRAPPED_HEADING_CHARACTERS = 120, 30
_PARAGRAPH_GAP = 0.3  # times the font's size, beyond the usual gap between lines
_SHORT_LINE = 0.6  # times its neighbours' width
_MARGIN = 0.1  # of the page's height
Block = Span | str  # a line of text, or a table


class PdfPage(NamedTuple):
    text: str
    is_scan: bool  # it has pictures and no text


def read_pages(path: Path) -> list[PdfPage]:
    pages, has_pictures, sizes = list[list[Block]](), list[bool](), Counter[int]()
    with pdfplumber.open(path) as pdf:
        for page in pdf.pages:
            words = words_of(page)
            sizes.update(round(word.size) for word in words)
            pages.append(_with_margins_at_the_ends(_blocks_of(page, words), page.height))
            has_pictures.append(bool(page.images))
            page.close()
    body_size = max(sizes, key=sizes.__getitem__, default=0)
    return [
        PdfPage(_markdown(blocks, body_size), has_picture and not blocks)
        for blocks, has_picture in zip(pages, has_pictures, strict=True)
    ]


def _blocks_of(page: Page, words: list[Span]) -> list[Block]:
    ruled = {table.bbox: rows for table in page.find_tables() if (rows := ruled_rows(table, words))}
    blocks: list[Block] = []
    for box, own in groupby(words, key=lambda word: next((box for box in ruled if is_within(word, box)), None)):
        if box is None:
            blocks += _with_aligned_tables(lines_of(list(own)))
        elif (table := table_markdown(ruled[box])) not in blocks:
            blocks.append(table)
    return blocks


def _with_aligned_tables(lines: list[Line]) -> list[Block]:
    blocks: list[Block] = []
    while lines:
        rows, taken = aligned_rows(lines)
        blocks.append(table_markdown(rows) if rows else whole(lines[0]))
        lines = lines[taken or 1 :]
    return blocks


def _with_margins_at_the_ends(blocks: list[Block], height: float) -> list[Block]:
    """A header or a footer may have been written at any time."""
    lines = [block for block in blocks if isinstance(block, Span)]

    def place(block: Block) -> int:
        if isinstance(block, str) or sum(abs(line.top - block.top) < 2 * block.size for line in lines) > 1:
            return 0
        return (block.top > (1 - _MARGIN) * height) - (block.bottom < _MARGIN * height)

    return sorted(blocks, key=place)


def _markdown(blocks: list[Block], body_size: int) -> str:
    pairs = [(a, b) for a, b in pairwise(blocks) if isinstance(a, Span) and isinstance(b, Span)]
    usual_gap = median_low([b.top - a.bottom for a, b in pairs if b.top > a.top] or [0])
    text = ""
    for above, block in pairwise([None, *blocks]):
        if isinstance(block, Span) and isinstance(above, Span) and _goes_on(above, block, usual_gap, body_size):
            text += (" " if _heading_mark(above, body_size) else "\n") + _line_text(block)
        elif isinstance(block, Span):
            text += f"\n\n{_heading_mark(block, body_size)}{_line_text(block)}"
        else:
            text += f"\n\n{block}"
    return text.strip()


def _goes_on(above: Span, line: Span, usual_gap: float, body_size: int) -> bool:
    is_whole_heading = _heading_mark(above, body_size) and len(above.text) < _WRAPPED_HEADING_CHARACTERS
    if abs(above.size - line.size) > 1 or is_whole_heading:
        return False
    if line.text[0].islower():
        return True
    is_near = line.top - above.bottom < min(usual_gap + _PARAGRAPH_GAP * line.size, 1.5 * line.size)
    is_short = above.right - above.left < _SHORT_LINE * (line.right - line.left)
    return is_near and not is_short and above.is_bold == line.is_bold


def _heading_mark(line: Span, body_size: int) -> str:
    level = next((level for level, ratio in enumerate(_HEADING_SIZES, 1) if line.size > ratio * body_size), 0)
    is_heading = level and len(line.text) <= _HEADING_CHARACTERS and not line.text.endswith(".")
    return "#" * level + " " if is_heading else ""


def _line_text(line: Span) -> str:
    mark, _, rest = line.text.partition(" ")
    if rest and LIST_MARK.fullmatch(mark) and not mark[0].isdigit():
        return f"- {rest}"
    return re.sub(r"^(?=[>#])", r"\\", line.text)
