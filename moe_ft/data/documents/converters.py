"""Word files and web pages as Markdown, without what a reader would not see."""

import re
import zipfile
from collections import Counter
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from bs4 import BeautifulSoup, Tag
from markitdown import DocumentConverterResult, StreamInfo
from markitdown.converter_utils.docx.pre_process import pre_process_docx
from markitdown.converters import DocxConverter, HtmlConverter

from moe_ft.data.documents.merged_cells import unmerge

_NOT_CONTENT = "nav, [role=navigation], template, a.headerlink"
_HIDING_STYLE = re.compile(r"(?i)display\s*:\s*none|visibility\s*:\s*hidden")
_OPENED_BY_A_CLICK = "[role=tabpanel], [aria-expanded] + *, :has(> [aria-expanded]) + *"  # tabs and accordions
_CODE = "pre", "code", "kbd", "samp"
# A Word list that a note interrupts becomes two in HTML. Each item carries its place there between these marks.
_PLACE_MARK = "\ufdd0"
_WORD_TEXT = "word/document.xml"


def _is_hidden(element: Tag) -> bool:
    hides = element.has_attr("hidden") or _HIDING_STYLE.search(str(element.get("style", "")))
    is_whole_page = element.name in ("html", "body", "main")  # until a script shows it
    return bool(hides) and not is_whole_page and not element.css.match(_OPENED_BY_A_CLICK)


def _escape_markdown(soup: BeautifulSoup) -> None:
    """A bar in a cell, or a paragraph that begins with `>` or `#`, would be read as markup."""
    for text in soup.find_all(string=re.compile(r"\||^\s*[>#]")):
        if not text.find_parent(_CODE):
            escaped = text.replace("|", r"\|") if text.find_parent(("td", "th")) else text
            starts_a_paragraph = text.parent and text.parent.name == "p" and not text.previous_sibling
            text.replace_with(re.sub(r"^\s*(?=[>#])", r"\\", escaped) if starts_a_paragraph else type(text)(escaped))


class _WebPage(HtmlConverter):
    def convert(self, file_stream: BinaryIO, stream_info: StreamInfo, **options: Any) -> DocumentConverterResult:
        soup = BeautifulSoup(file_stream.read(), "html.parser", from_encoding="utf-8")
        _resume_numbering(soup)
        for element in [*soup.select(_NOT_CONTENT), *soup.find_all(_is_hidden)]:
            element.clear() if element.name in ("td", "th") else element.extract()  # a cell holds its column's place
        if soup.body and (main := soup.select("main, [role=main]")):
            soup.body.clear()
            soup.body.extend(part for part in main if not any(parent in main for parent in part.parents))
        for table in reversed(soup.select("table")):  # inner ones first
            for part in table.select(":scope > caption, :scope > colgroup"):  # which would pass for its first row
                part.name = "p"
                table.insert_before(part)
            unmerge(table)
        _escape_markdown(soup)
        return super().convert(BytesIO(soup.encode()), stream_info, **options)


class _Word(DocxConverter):
    def __init__(self) -> None:
        super().__init__()
        self._html_converter = _WebPage()  # a Word file is read by way of HTML

    def convert(self, file_stream: BinaryIO, stream_info: StreamInfo, **options: Any) -> DocumentConverterResult:
        checked, visible = pre_process_docx(file_stream), BytesIO()  # which refuses a file that unpacks too large
        with zipfile.ZipFile(checked) as given, zipfile.ZipFile(visible, "w") as copy:
            for name in given.namelist():
                copy.writestr(name, _as_shown(given.read(name)) if name == _WORD_TEXT else given.read(name))
        return super().convert(visible, stream_info, **options)


def _as_shown(xml: bytes) -> bytes:
    soup = BeautifulSoup(xml, "xml")
    for mark in soup.find_all("vanish"):
        run = mark.parent and mark.parent.parent
        if run and run.name == "r" and mark.get("w:val") not in ("0", "false", "off"):
            run.extract()
    counts = Counter[str]()
    for numbering in soup.find_all("numPr"):
        paragraph, level, name = numbering.find_parent("p"), numbering.find("ilvl"), numbering.find("numId")
        if paragraph and name and (not level or level.get("w:val") == "0") and (text := paragraph.find("t")):
            counts[str(name.get("w:val"))] += 1
            text.string = f"{_PLACE_MARK}{counts[str(name.get('w:val'))]}{_PLACE_MARK}{text.get_text()}"
    return soup.encode()


def _resume_numbering(soup: BeautifulSoup) -> None:
    for text in soup.find_all(string=re.compile(_PLACE_MARK)):
        item, own_list = text.find_parent("li"), text.find_parent(("ol", "ul"))
        if item and own_list and not item.find_previous_sibling("li"):
            own_list["start"] = text.split(_PLACE_MARK)[1]
        text.replace_with(re.sub(rf"{_PLACE_MARK}\d+{_PLACE_MARK}", "", text))


def markdown_of(path: Path) -> DocumentConverterResult:
    kind = path.suffix.lower()
    with path.open("rb") as file:
        return (_Word if kind == ".docx" else _WebPage)().convert(file, StreamInfo(extension=kind), sup_symbol="^")
