"""PDF, Word and HTML files as Markdown."""

from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from moe_ft.errors import UserError, first_line

_CONVERTERS = {".pdf": "PdfConverter", ".docx": "DocxConverter", ".html": "HtmlConverter", ".htm": "HtmlConverter"}
CONVERTED_TYPES = tuple(_CONVERTERS)


def converted_text(path: Path) -> str:
    if not find_spec("markitdown"):
        raise UserError(f"Reading {path} needs MarkItDown. Install moe_ft with its `documents` extra.")
    if path.suffix.lower() not in _CONVERTERS:
        raise UserError(f"{path}: unpack this file first.")
    return _convert(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=4096)  # a run reads its data more than once
def _convert(path: Path, _modified: int) -> str:
    from markitdown import StreamInfo, converters

    converter = getattr(converters, _CONVERTERS[path.suffix.lower()])()
    try:
        with path.open("rb") as file:
            result = converter.convert(file, StreamInfo(extension=path.suffix.lower()), sup_symbol="^")
    except Exception as error:  # each of its parsers has exceptions of its own
        raise UserError(f"Cannot read {path}, which may be damaged or encrypted: {first_line(error)}") from error
    text = result.markdown.replace("\f", "\n\n").strip()
    if not text and path.suffix.lower() == ".pdf":
        raise UserError(f"{path} holds no text. If it is a scan, run it through OCR first, or move it away.")
    return f"# {result.title}\n\n{text}" if result.title and text and not text.startswith("# ") else text
