"""Streams rows from files, folders, Hub ids and datasets, each with its place for error messages."""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from moe_ft.errors import UserError, first_line

Row = tuple[str, Any]  # place, content; None for a blank row
MAX_WHOLE_FILE_BYTES = 1 << 30  # a .json array and a .txt document are read in one piece
MAX_CELL_CHARACTERS = 1 << 26


def read_rows(source: Any) -> Iterator[Row]:
    if isinstance(source, Mapping):
        if "train" not in source:
            raise UserError(f"Pass one split of this data set; it has {', '.join(map(str, source))}.")
        source = source["train"]
    if not isinstance(source, str | Path):
        return _numbered("the data set", source)
    path = Path(source).expanduser()
    if path.is_dir():
        return _read_folder(path)
    if path.exists():
        return _read_file(path)
    if path.suffix.lower() in _READERS or str(source).startswith((".", "/", "~")):
        raise UserError(f"{source} does not exist.")
    return _read_hub(str(source))


def _numbered(name: str, rows: Iterable[Any]) -> Iterator[Row]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _read_hub(source: str) -> Iterator[Row]:
    """`owner/name`, `owner/name:split` or `owner/name:config:split`."""
    import datasets

    name, *rest = source.split(":")
    try:
        dataset = datasets.load_dataset(name, *rest[:-1], split=rest[-1] if rest else "train")
    except (OSError, ValueError) as error:
        raise UserError(f"{source} is neither a file nor a Hub data set that loads: {first_line(error)}") from error
    return _numbered(source, dataset)


def _read_folder(folder: Path) -> Iterator[Row]:
    if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
        import datasets

        yield from _numbered(str(folder), datasets.load_from_disk(folder))
        return
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.suffix.lower() in _READERS
        and file.is_file()
        and file.name.lower() != "readme.md"
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]
    if not files:
        raise UserError(f"{folder} holds no data files ({', '.join(_READERS)}).")
    for file in files:
        yield from _read_file(file)


def _read_file(path: Path) -> Iterator[Row]:
    if path.suffix.lower() not in _READERS:
        raise UserError(f"{path}: unknown file type. moe_ft reads {', '.join(_READERS)}.")
    try:
        yield from _READERS[path.suffix.lower()](path)
    except UnicodeDecodeError as error:
        with path.open("rb") as file:
            line = next(n for n, raw in enumerate(file, 1) if raw.decode(errors="ignore").encode() != raw)
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _whole_text(path: Path) -> str:
    if path.stat().st_size > MAX_WHOLE_FILE_BYTES:
        raise UserError(f"{path} is over the 1 GiB limit for {path.suffix} files. Split it, or use JSON Lines.")
    return path.read_text(encoding="utf-8-sig")


def _read_text(path: Path) -> Iterator[Row]:
    yield str(path), {"text": _whole_text(path).strip("\n")}


def _read_json_lines(path: Path) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                yield f"{path}, line {number}", json.loads(line) if line.strip() else None
            except json.JSONDecodeError as error:
                raise UserError(f"{path}, line {number}: invalid JSON ({error.msg}, column {error.colno}).") from error


def _read_json(path: Path) -> Iterator[Row]:
    try:
        content = json.loads(_whole_text(path))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # JSON Lines under a .json name, as `Dataset.to_json` writes it
            return _read_json_lines(path)
        raise UserError(f"{path}, line {error.lineno}: invalid JSON ({error.msg}).") from error
    if isinstance(content, dict):
        content = next(
            (content[key] for key in ("data", "train", "rows") if isinstance(content.get(key), list)), [content]
        )
    return _numbered(str(path), content if isinstance(content, list) else [content])


def _read_table(path: Path) -> Iterator[Row]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    with path.open(encoding="utf-8-sig") as file:
        first = next((line for line in file if line.strip()), "")
        declared = first.strip().lower().startswith("sep=")  # Excel's way to name the delimiter
        delimiter = max("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", key=first.count)
        file.seek(0)
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)
        header: list[str] = []
        line = 1
        try:
            for cells in reader:
                place, line = f"{path}, line {line}", reader.line_num + 1
                if not any(cell.strip() for cell in cells):
                    yield place, None
                elif declared:
                    declared = False
                elif not header:
                    header = _checked_header(place, cells)
                elif any(cell.strip() for cell in cells[len(header) :]):
                    raise UserError(
                        f"{place}: {len(cells)} cells under a header of {len(header)}. "
                        f"Quote cells that hold {delimiter!r}, and put the header first."
                    )
                elif [cell.strip().lower() for cell in cells] == header:
                    yield place, None  # the header again, from joined files
                else:
                    yield place, dict.fromkeys(header, "") | dict(zip(header, map(str.strip, cells), strict=False))
        except csv.Error as error:
            raise UserError(f"{path}, line {line}: broken quoting ({error}).") from error


def _checked_header(place: str, cells: list[str]) -> list[str]:
    header = [cell.strip().lower() for cell in cells]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{place}: the column {repeated[0]!r} appears twice.")
    return header


def _read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
        yield from _numbered(str(path), (row for batch in batches for row in batch.to_pylist()))
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: not a readable Parquet file ({first_line(error)}).") from error


_READERS = {
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".parquet": _read_parquet,
    ".txt": _read_text,
    ".md": _read_text,
}
