"""Parquet files and `datasets` objects, with class numbers turned into their names."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from moe_ft.data.conversation import Json
from moe_ft.data.layouts.fields import Padded
from moe_ft.data.rows import Row, numbered
from moe_ft.errors import UserError, first_line

_ROWS_AT_ONCE = 256


def dataset_rows(name: object, dataset: Json) -> Iterator[Row]:
    """The rows of a `datasets` object, a pandas frame, or any other iterable."""
    if hasattr(dataset, "iterrows"):
        return numbered(name, dataset.to_dict("records"))
    if not hasattr(dataset, "features"):
        return numbered(name, dataset)
    features = dataset.features or {}
    for column, kind in features.items():
        if hasattr(kind, "decode"):  # images and audio are never trained on, so they need no decoder
            dataset = dataset.cast_column(column, type(kind)(decode=False))
    return _with_class_names(name, dataset, features)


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


def _with_class_names(name: object, rows: Iterable[Json], features: Mapping[str, Json]) -> Iterator[Row]:
    kinds: dict[str, Json] = {
        column: getattr(kind, "feature", kind) for column, kind in features.items()
    }  # of a list, its items'
    classes = {column: kind.names for column, kind in kinds.items() if hasattr(kind, "int2str")}
    for place, row in numbered(name, rows):
        yield place, Padded(row, **{column: _named(row[column], names) for column, names in classes.items()})


def _named(number: Json, names: list[str]) -> Json:
    """An unlabelled row has the class -1."""
    if isinstance(number, list):
        return [_named(item, names) for item in number]
    return None if number is None or number < 0 else names[number]
