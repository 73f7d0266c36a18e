"""The calls into the libraries of the `documents` extra."""

from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import pypdfium2
from bs4 import BeautifulSoup
from markitdown import DocumentConverterResult, StreamInfo
from markitdown.converters import DocxConverter, HtmlConverter, PdfConverter

from moe_ft.data.documents.merged_cells import unmerge

_NOT_CONTENT = "nav, [role=navigation], [hidden]:not([role=tabpanel]), template, a.headerlink"


class _WebPage(HtmlConverter):
    def convert(self, file_stream: BinaryIO, stream_info: StreamInfo, **options: Any) -> DocumentConverterResult:
        soup = BeautifulSoup(file_stream.read(), "html.parser", from_encoding="utf-8")
        for element in soup.select(_NOT_CONTENT):
            element.extract()
        if soup.body and (main := soup.select("main, [role=main]")):
            soup.body.clear()
            soup.body.extend(part for part in main if not any(parent in main for parent in part.parents))
        for table in reversed(soup.select("table")):  # inner ones first
            unmerge(table)
        return super().convert(BytesIO(soup.encode()), stream_info, **options)


class _Word(DocxConverter):
    def __init__(self) -> None:
        super().__init__()
        self._html_converter = _WebPage()  # a Word file is read by way of HTML


def markdown_of(path: Path) -> DocumentConverterResult:
    kind = path.suffix.lower()
    converter = {".pdf": PdfConverter, ".docx": _Word}.get(kind, _WebPage)()
    with path.open("rb") as file:
        return converter.convert(file, StreamInfo(extension=kind), sup_symbol="^")


def scanned_pages(path: Path) -> list[bool]:
    """For each page of a PDF, whether it has pictures and no text."""
    with pypdfium2.PdfDocument(path) as pdf:
        return [
            not page.get_textpage().count_chars() and any(page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]))
            for page in pdf
        ]
