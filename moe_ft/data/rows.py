"""What every reader of a file or a data set gives."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from moe_ft.data.conversation import Json

Row = tuple[str, Json]  # its place, for messages, and its content


def _open_zstandard(path: Path, _mode: str, encoding: str, errors: str) -> TextIO:
    import pyarrow

    return io.TextIOWrapper(pyarrow.input_stream(path, "zstd"), encoding, errors)


DECOMPRESSORS: dict[str, Callable[..., TextIO]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


@dataclass(frozen=True)
class Part:
    """Rows that belong to one split: a file, a sheet, a key of a JSON object, or a split of a data set."""

    name: str
    rows: Callable[[], Iterator[Row]]
    is_document: bool = False
    is_named_split: bool = False  # a split of a data set, which trains only if its name says so


def numbered(name: object, rows: Iterable[Json]) -> Iterator[Row]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def open_text(path: Path, errors: str = "strict") -> TextIO:
    return DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig", errors=errors)


def file_type(path: Path) -> str:
    """The suffix, under that of any compression."""
    return (Path(path.stem) if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()
