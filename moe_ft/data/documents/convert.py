"""PDF, Word and HTML files as Markdown."""

from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from moe_ft.errors import UserError, first_line

CONVERTED_TYPES = ".pdf", ".docx", ".html", ".htm"


def converted_text(path: Path) -> str:
    return _converted(path).text


def pages_without_text(path: Path) -> int:
    """Of a PDF: those that hold only pictures."""
    return _converted(path).scanned_pages


class _Converted(NamedTuple):
    text: str
    scanned_pages: int


def _converted(path: Path) -> _Converted:
    if not find_spec("markitdown"):
        raise UserError(f"Reading {path} needs MarkItDown. Install moe_ft with its `documents` extra.")
    if path.suffix.lower() not in CONVERTED_TYPES:
        raise UserError(f"{path}: unpack this file first.")
    return _convert(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=4096)  # a run reads its data more than once
def _convert(path: Path, _modified: int) -> _Converted:
    try:
        return _convert_pdf(path) if path.suffix.lower() == ".pdf" else _convert_markup(path)
    except UserError:
        raise
    except Exception as error:  # each parser has exceptions of its own
        raise UserError(f"Cannot read {path}, which may be damaged or encrypted: {first_line(error)}") from error


def _convert_pdf(path: Path) -> _Converted:
    from moe_ft.data.documents.pdf.layout import read_pdf

    text, is_scan = read_pdf(path)
    scans = sum(is_scan)
    if not text or scans > len(is_scan) / 2:
        extent = f" on {scans} of its {len(is_scan)} pages" if text else ""
        raise UserError(f"{path} holds no text{extent}. If it is a scan, run it through OCR first, or move it away.")
    return _Converted(text, scans)


def _convert_markup(path: Path) -> _Converted:
    from moe_ft.data.documents.converters import markdown_of

    result = markdown_of(path)
    text = result.markdown.strip()
    has_no_title = result.title and text and not text.startswith("# ")
    return _Converted(f"# {result.title}\n\n{text}" if has_no_title else text, 0)
