"""Tells a split from the name of a file, a folder, a sheet or a key."""

import re
from typing import Literal

Split = Literal["train", "validation", "test"]
_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FILLER = {"of", "data", "set", "json", "jsonl", "ndjson", "csv", "tsv", "parquet", "xlsx", "txt", "gz", "bz", "xz"}


def split_of(name: str, exact: bool = False) -> Split | None:
    """With `exact`, the name must say nothing else: `test-00001.parquet` is a split, `unit_test_tips.csv` is not.

    In a path, the outermost part that names a split decides.
    """
    for part in name.lower().split("/"):
        words = [word for word in re.findall(r"[^\W\d_]+", part) if word not in _FILLER]
        splits = {_WORDS[word] for word in words if word in _WORDS}
        if len(splits) == 1 and (len(words) == 1 or not exact):
            return splits.pop()
        if "train" in splits and not exact:
            return "train"
    return None
