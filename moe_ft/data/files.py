"""Reads one data file, by its suffix."""

import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from moe_ft.data.arrow import read_parquet
from moe_ft.data.conversation import Json, Notes
from moe_ft.data.documents.convert import CONVERTED_TYPES, converted_text, pages_without_text
from moe_ft.data.layouts import is_meaningful
from moe_ft.data.layouts.fields import canonical, is_metadata
from moe_ft.data.layouts.turns import are_turns
from moe_ft.data.rows import Part, Row, file_type, numbered, open_text
from moe_ft.data.splits import split_of
from moe_ft.data.tables import read_delimited, workbook_parts
from moe_ft.errors import UserError

MAX_WHOLE_FILE_BYTES = 1 << 30  # a .json array and a .txt document are read in one piece
DOCUMENT_TYPES = (".txt", ".md", ".markdown", ".mdx", *CONVERTED_TYPES)
_ROW_LISTS = ("data", "rows", "examples", "instances", "records")


def file_parts(path: Path, notes: Notes) -> list[Part]:
    kind = file_type(path)
    if kind not in FILE_TYPES:
        raise UserError(f"{path}: unknown file type. moe_ft reads {', '.join(FILE_TYPES)}, also compressed.")
    if kind == ".xlsx":
        return workbook_parts(path)
    if kind == ".json":
        with _readable(path):
            return _json_parts(path, notes)
    if kind == ".pdf" and (scanned := pages_without_text(path)):
        notes[f"pages of {path.name} that hold only pictures, and teach nothing until they are through OCR"] += scanned
    return [Part("", partial(_checked, path, _STREAMED[kind]), is_document=kind in DOCUMENT_TYPES)]


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        with open_text(path, errors="replace") as file:
            line = next(number for number, text in enumerate(file, 1) if "\N{REPLACEMENT CHARACTER}" in text)
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _checked(path: Path, read: Callable[[Path], Iterator[Row]]) -> Iterator[Row]:
    with _readable(path):
        yield from read(path)


def _whole_text(path: Path) -> str:
    if path.stat().st_size <= MAX_WHOLE_FILE_BYTES:
        with open_text(path) as file:
            text = file.read(MAX_WHOLE_FILE_BYTES) if path.suffix != file_type(path) else file.read()
            if not file.read(1):
                return text
    raise UserError(f"{path} is over the 1 GiB limit for {file_type(path)} files. Split it, or use JSON Lines.")


def _read_text(path: Path) -> Iterator[Row]:
    yield str(path), converted_text(path) if file_type(path) in CONVERTED_TYPES else _whole_text(path).strip("\n")


def _read_json_lines(path: Path) -> Iterator[Row]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield f"{path}, line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise UserError(f"{path}, line {number}: invalid JSON ({error.msg}, column {error.colno}).") from error


def _json_parts(path: Path, notes: Notes) -> list[Part]:
    try:
        content = json.loads(_whole_text(path))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # JSON Lines under a .json name, as `Dataset.to_json` writes it
            return [Part("", partial(_checked, path, _read_json_lines))]
        raise UserError(f"{path}, line {error.lineno}: invalid JSON ({error.msg}).") from error
    if not isinstance(content, dict):
        return [Part("", partial(numbered, path, content if isinstance(content, list) else [content]))]
    lists = [key for key, value in content.items() if isinstance(value, list)]
    splits = [key for key in lists if split_of(key, exact=True)]
    holders = splits or [key for key in lists if key in _ROW_LISTS and "columns" not in lists][:1]
    if not holders:
        return [Part("", partial(numbered, path, _frame_rows(path, content) or [content]))]
    for key in content.keys() - {*holders, "schema"}:  # pandas' `table` layout has a schema
        if is_meaningful(canonical(key)):
            raise UserError(
                f"{path}: the answers may depend on `{key}`, which lies outside the rows. Put it in each row."
            )
        if not is_metadata(key):
            notes[f"files with the key `{key[:40]}`, which is not used"] += 1
    return [Part(key if splits else "", partial(numbered, f"{path}, `{key}`", content[key])) for key in holders]


def _frame_rows(path: Path, content: dict[str, Json]) -> list[Json] | None:
    """The rows of a table in one of pandas' layouts, or None if this object is itself a row."""
    values = list(content.values())
    by_columns = all(isinstance(value, list) and not are_turns(value) for value in values)
    is_tokenised_row = by_columns and not any(isinstance(item, list) for item in content.get("input_ids", [[]]))
    if not values or is_tokenised_row or not (by_columns or all(isinstance(value, dict) for value in values)):
        return None
    import pandas

    try:
        if {"columns", "data"} <= set(content):
            frame = pandas.DataFrame(content["data"], columns=content["columns"], dtype=object)
        else:
            by_index = not by_columns and all(key.isdecimal() for key in content)
            frame = pandas.DataFrame.from_dict(content, "index" if by_index else "columns", dtype=object)
    except ValueError as error:
        raise UserError(f"{path}: its columns do not make a table ({error}).") from error
    return frame.to_dict("records")


_STREAMED: dict[str, Callable[[Path], Iterator[Row]]] = {
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".csv": partial(read_delimited, prefers_tabs=False),
    ".tsv": partial(read_delimited, prefers_tabs=True),
    ".parquet": read_parquet,
    **dict.fromkeys(DOCUMENT_TYPES, _read_text),
}
FILE_TYPES = (".json", ".xlsx", *_STREAMED)
