"""A page's words as lines, each divided at its wide gaps."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from pdfplumber.page import Page
from pdfplumber.utils import extract_words

# Distances are in units of the font's size.
_SPACE, _COLUMN_GAP, _RAISED = 0.12, 1.1, 0.15
_SMALLER, _DOT_SIZE, _DOT_DISTANCE = 0.9, 0.5, 2.0
_SLANT = 0.2  # beyond it, text is a watermark
_BOLD_FONT = re.compile(r"(?i)bold|black|CMBX")
_UNKNOWN_GLYPH, _UNNAMED_BULLET = re.compile(r"\(cid:\d+\)"), "(cid:127)"
LIST_MARK = re.compile(r"[-*•◦▪●–\uf0b7\uf0a7]|\d{1,2}[.)]")  # Word's bullets are private characters


@dataclass(frozen=True)
class Span:
    text: str
    left: float
    right: float
    top: float
    bottom: float
    size: float
    is_bold: bool
    words: tuple[Span, ...] = field(default=(), compare=False)  # that were joined to make it

    def joined(self, other: Span) -> Span:
        """`other` follows on the same line."""
        is_raised = other.size < _SMALLER * self.size and other.bottom < self.bottom - _RAISED * self.size
        touches = other.left - self.right < _SPACE * self.size
        glue = " " if not touches else "^" if is_raised else ""
        main = max(self, other, key=lambda span: span.size)
        is_bold = self.is_bold and other.is_bold
        text, words = self.text + glue + other.text, (*(self.words or [self]), *(other.words or [other]))
        return replace(main, text=text, left=self.left, right=other.right, is_bold=is_bold, words=words)


Line = list[Span]


def whole(line: Line) -> Span:
    first, *others = line
    for span in others:
        first = first.joined(span)
    return first


def _upright(char: dict[str, Any], page: Page) -> dict[str, Any] | None:
    """As a reader who turns the page would see it."""
    across, up = char["matrix"][:2]
    if min(abs(across), abs(up)) > _SLANT * max(abs(across), abs(up)):
        return None
    if across >= abs(up):
        return char
    xs, ys = (char["x0"], char["x1"]), (char["top"], char["bottom"])
    flipped_xs, flipped_ys = (page.width - xs[1], page.width - xs[0]), (page.height - ys[1], page.height - ys[0])
    along, down = (flipped_xs, flipped_ys) if -across > abs(up) else (flipped_ys, xs) if up > 0 else (ys, flipped_xs)
    turned = dict(zip(("x0", "x1", "top", "bottom"), (*along, *down), strict=True))
    return char | turned | {"doctop": down[0], "size": round(down[1] - down[0], 2), "upright": True}


def words_of(page: Page) -> list[Span]:
    chars = [upright for char in page.chars if (upright := _upright(char, page))]
    words = extract_words(chars, use_text_flow=True, x_tolerance_ratio=_SPACE, extra_attrs=["size", "fontname"])
    return [
        Span(text, w["x0"], w["x1"], w["top"], w["bottom"], w["size"], bool(_BOLD_FONT.search(w["fontname"])))
        for w in words
        if (text := _UNKNOWN_GLYPH.sub("\ufffd", w["text"].replace(_UNNAMED_BULLET, "•"))).strip("\ufffd")
    ]


def lines_of(words: list[Span]) -> list[Line]:
    lines: list[Line] = []
    for word in words:
        last = lines[-1][-1] if lines else None
        if last is None or not _is_beside(last, word):
            lines.append([word])
        elif word.left - last.right < _COLUMN_GAP * last.size or LIST_MARK.fullmatch(whole(lines[-1]).text):
            lines[-1][-1] = last.joined(word)
        else:
            lines[-1].append(word)
    return lines


def with_drawn_bullets(lines: list[Line], page: Page) -> list[Line]:
    """Browsers draw a list's dots as shapes."""
    dots = [
        shape
        for shape in (*page.curves, *page.rects)
        if 0 < shape["width"] < 1.5 * shape["height"] < 3 * shape["width"]
    ]

    def has_a_dot(span: Span) -> bool:
        return any(
            dot["width"] < _DOT_SIZE * span.size
            and span.top < dot["top"] < dot["bottom"] < span.bottom
            and 0 < span.left - dot["x1"] < _DOT_DISTANCE * span.size
            for dot in dots
        )

    return [[replace(first, text=f"• {first.text}") if has_a_dot(first) else first, *rest] for first, *rest in lines]


def _is_beside(last: Span, word: Span) -> bool:
    overlap = min(last.bottom, word.bottom) - max(last.top, word.top)
    return overlap > min(last.size, word.size) / 3 and word.left > last.left
