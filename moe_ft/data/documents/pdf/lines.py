"""A page's words as lines, each divided at its wide gaps."""

import re
from dataclasses import dataclass, replace

from pdfplumber.page import Page

# Distances are in units of the font's size.
_SPACE, _COLUMN_GAP, _RAISED = 0.12, 1.1, 0.15
_SMALLER = 0.9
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

    def joined(self, other: Span) -> Span:
        """`other` follows on the same line."""
        is_raised = other.size < _SMALLER * self.size and other.bottom < self.bottom - _RAISED * self.size
        touches = other.left - self.right < _SPACE * self.size
        glue = " " if not touches else "^" if is_raised else ""
        main = max(self, other, key=lambda span: span.size)
        is_bold = self.is_bold and other.is_bold
        return replace(main, text=self.text + glue + other.text, left=self.left, right=other.right, is_bold=is_bold)


Line = list[Span]


def whole(line: Line) -> Span:
    first, *others = line
    for span in others:
        first = first.joined(span)
    return first


def words_of(page: Page) -> list[Span]:
    words = page.extract_words(use_text_flow=True, x_tolerance_ratio=_SPACE, extra_attrs=["size", "fontname"])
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


def _is_beside(last: Span, word: Span) -> bool:
    overlap = min(last.bottom, word.bottom) - max(last.top, word.top)
    return overlap > min(last.size, word.size) / 3 and word.left > last.left
