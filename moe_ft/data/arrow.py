"""Parquet files and `datasets` objects, with class numbers turned into their names."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, cast

from moe_ft.data.conversation import Json
from moe_ft.data.layouts.fields import Padded
from moe_ft.data.rows import Row, numbered
from moe_ft.errors import UserError, first_line

if TYPE_CHECKING:
    from datasets import Dataset

_ROWS_AT_ONCE = 256


def dataset_rows(name: object, dataset: Iterable[object]) -> Iterator[Row]:
    """The rows of a `datasets` object, a pandas frame, or any other iterable."""
    if hasattr(dataset, "iterrows") and hasattr(dataset, "to_dict"):
        return numbered(name, dataset.to_dict("records"))
    if not hasattr(dataset, "features"):
        return numbered(name, dataset)
    table = cast("Dataset", dataset)
    features = table.features or {}
    for column, kind in features.items():
        if hasattr(kind, "decode"):  # images and audio are never trained on, so they need no decoder
            table = table.cast_column(column, type(kind)(decode=False))
    return _with_class_names(name, table, features)


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        file, features = pyarrow.parquet.ParquetFile(path), {}
        if b"huggingface" in (file.schema_arrow.metadata or {}):
            from datasets import Features

            features = Features.from_arrow_schema(file.schema_arrow)
        rows = (row for batch in file.iter_batches(_ROWS_AT_ONCE) for row in batch.to_pylist())
        yield from _with_class_names(path, rows, features)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: not a readable Parquet file ({first_line(error)}).") from error


def _with_class_names(
    name: object, rows: Iterable[Mapping[str, Json]], features: Mapping[str, object]
) -> Iterator[Row]:
    classes: dict[str, list[str]] = {}
    for column, kind in features.items():
        item_kind = getattr(kind, "feature", kind)  # of a list, its items'
        if hasattr(item_kind, "int2str") and hasattr(item_kind, "names"):
            classes[column] = item_kind.names
    for place, row in numbered(name, rows):
        yield place, Padded(row, **{column: _named(row[column], names) for column, names in classes.items()})


def _named(number: Json, names: list[str]) -> Json:
    """An unlabelled row has the class -1."""
    if isinstance(number, list):
        return [_named(item, names) for item in number]
    return None if number is None or number < 0 else names[number]
