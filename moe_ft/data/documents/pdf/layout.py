"""Turns a PDF into Markdown: headings, paragraphs, lists and tables."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import pdfplumber
from pdfplumber.page import Page

from moe_ft.data.documents.pdf.lines import LIST_MARK, Line, Span, lines_of, whole, with_drawn_bullets, words_of
from moe_ft.data.documents.pdf.margins import running_spans
from moe_ft.data.documents.pdf.pages import joined_pages
from moe_ft.data.documents.pdf.tables import aligned_rows, is_within, rows_of, ruled_rows, table_markdown

_HEADING_SIZES = 1.75, 1.35, 1.12  # times the body's, for each level
_HEADING_CHARACTERS, _WRAPPED_HEADING_CHARACTERS = 120, 30
_PARAGRAPH_GAP = 0.3  # times the font's size, beyond the usual gap between lines
_SHORT_LINE = 0.6  # times the next one's width
Block = Span | str  # a line of text, or a table


class Pdf(NamedTuple):
    text: str
    is_scan: list[bool]  # for each page, whether it has pictures and no text


def read_pdf(path: Path) -> Pdf:
    pages, heights, is_scan, sizes = list[list[Line | str]](), list[float](), list[bool](), Counter[int]()
    with pdfplumber.open(path) as pdf:
        for page in pdf.pages:
            words = words_of(page)
            sizes.update(round(word.size) for word in words)
            pages.append(list(_lines_and_ruled_tables(page, words)))
            heights.append(page.height)
            is_scan.append(bool(page.images) and not words)
            page.close()
    body_size = max(sizes, key=sizes.__getitem__, default=0)
    running = running_spans([[part for part in page if isinstance(part, list)] for page in pages], heights, body_size)
    texts = [_markdown(list(_blocks(page, running)), body_size) for page in pages]
    return Pdf("\n\n".join(filter(None, [joined_pages(texts), *dict.fromkeys(running.values())])), is_scan)


def _lines_and_ruled_tables(page: Page, words: list[Span]) -> Iterator[Line | str]:
    upright = sum(char["matrix"][0] > abs(char["matrix"][1]) for char in page.chars)
    found = page.find_tables() if 2 * upright > len(page.chars) else []  # turned words no longer match the rules
    tables = {table.bbox: rows for table in found if (rows := ruled_rows(table, words))}
    waiting = dict(tables)
    for box, own in groupby(words, key=lambda word: next((box for box in tables if is_within(word, box)), None)):
        if box is None:
            yield from with_drawn_bullets(lines_of(list(own)), page)
        elif box in waiting:
            yield table_markdown(waiting.pop(box))


def _blocks(page: list[Line | str], running: dict[Span, str]) -> Iterator[Block]:
    lines: list[Line] = []
    for part in page:
        if isinstance(part, str):
            yield from (*_with_aligned_tables(lines), part)
            lines = []
        else:
            lines.append([span for span in part if span not in running])
    yield from _with_aligned_tables(lines)


def _with_aligned_tables(lines: list[Line]) -> Iterator[Block]:
    rows = rows_of(lines)
    while rows:
        table = aligned_rows(rows)
        spans = [span for cell in rows[0] for span in cell]
        yield from [table_markdown(table)] if table else map(whole, lines_of(spans))
        rows = rows[len(table) or 1 :]


def _markdown(blocks: list[Block], body_size: int) -> str:
    pairs = [(a, b) for a, b in pairwise(blocks) if isinstance(a, Span) and isinstance(b, Span)]
    usual_gap = median_low([b.top - a.bottom for a, b in pairs if b.top > a.top] or [0])
    text, items = "", list[Span]()  # the open list item of each level
    for above, block in pairwise([None, *blocks]):
        assert block is not None
        if isinstance(block, str):
            text, items = f"{text}\n\n{block}", []
            continue
        heading = _heading_mark(block, body_size)
        ends_a_list = bool(items) and block.left < items[0].left - block.size and block.text[0].isupper()
        goes_on = not ends_a_list and isinstance(above, Span) and _goes_on(above, block, usual_gap, body_size)
        if not heading and _is_an_item(block, items, goes_on):
            items = [*(item for item in items if item.left < block.left - block.size), block]
            mark, _, rest = block.text.partition(" ")
            text += f"\n\n{'    ' * (len(items) - 1)}{mark if mark[0].isdigit() else '-'} {rest}"
        elif goes_on:
            is_markup = heading or re.match(r"\d+[.)]|[>#]", block.text)  # at the start of a line
            text += (" " if is_markup else "\n") + block.text
        else:
            text, items = text + f"\n\n{heading}{re.sub(r'^(?=[>#])', r'\\', block.text)}", []
    return text.strip()


def _is_an_item(line: Span, open_items: list[Span], goes_on: bool) -> bool:
    """A sentence may wrap before its last number, as in `the maximum is / 10.`"""
    mark, _, rest = line.text.partition(" ")
    if not (rest and LIST_MARK.fullmatch(mark)):
        return False
    if not (goes_on and mark[0].isdigit()):
        return True
    previous = f"{int(mark[:-1]) - 1}{mark[-1]} "
    return mark[:-1] == "1" or any(item.text.startswith(previous) for item in open_items)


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
