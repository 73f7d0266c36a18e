"""Tells a split from the name of a file, a folder, a sheet or a key."""

import re
from typing import Literal

from moe_ft.data.layouts.fields import canonical

Split = Literal["train", "validation", "test"]
_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation", "holdout", "heldout"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FILLER = {"", "of", "json", "jsonl", "ndjson", "csv", "tsv", "parquet", "xlsx", "txt", "md", "gz", "bz", "xz", "zst"}


def _words(name: str) -> list[str]:
    words = (re.sub("(data)?(set)?$", "", word) for word in re.findall(r"[^\W\d_]+", canonical(name)))
    return [word for word in words if word not in _FILLER]


def split_of(name: str, exact: bool = False) -> Split | None:
    """With `exact`, the name must say nothing else: `test-00001.parquet` is a split, `unit_test_tips.csv` is not.

    In a path, the innermost part that says nothing else decides, or failing that the innermost that names one split.
    """
    parts = [_words(part) for part in reversed(name.split("/"))]
    for words in sorted(parts, key=lambda words: len(words) != 1):
        splits = {_WORDS[word] for word in words if word in _WORDS}
        if len(splits) == 1 and (len(words) == 1 or not exact):
            return splits.pop()
    return None


def without_split(name: str) -> list[str]:
    """Equal for `wiki.train.txt` and `wiki.test.txt`."""
    return [word for word in _words(name) if word not in _WORDS]
