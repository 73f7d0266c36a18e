"""Tokenised examples, kept on disk so that memory does not grow with the data."""

import atexit
import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import overload

import numpy as np

from moe_ft.errors import UserError
from moe_ft.example import Example

_RECORD = np.dtype(
    [
        ("start", np.int64),
        ("length", np.int32),
        ("digest", np.uint64),
        ("opens_row", bool),
        ("source", np.int16),
        ("desirable", bool),
    ]
)


class NothingUsable(UserError):
    pass


class Examples(Sequence[Example]):
    """A memory-mapped list of examples. A labelled token is stored as its id, any other as `~id`.

    A *row* is one example, or the examples of a conversation whose answers each need a context of their own. Rows
    are shuffled, held out and put into batches whole.
    """

    def __init__(self, folder: Path, chosen: np.ndarray | None = None, notes: Mapping[str, int] | None = None) -> None:
        self._folder, self._chosen, self.notes = folder, chosen, dict(notes or {})
        self._tokens = np.memmap(folder / "tokens", np.int32, "r")
        self._records = np.memmap(folder / "records", _RECORD, "r")

    @classmethod
    def store(cls, examples: Iterable[Example]) -> Examples:
        return cls.store_rows([example] for example in examples)

    @classmethod
    def store_rows(cls, rows: Iterable[Iterable[Example]], notes: Mapping[str, int] | None = None) -> Examples:
        folder, start = _new_folder(), 0
        with (folder / "tokens").open("wb") as tokens, (folder / "records").open("wb") as records:
            for row in rows:
                digest, places = hashlib.blake2b(digest_size=8), []
                for example in row:
                    stored = np.where(example.labelled, example.ids, ~example.ids).astype(np.int32).tobytes()
                    digest.update(stored if example.desirable else stored + b"rejected")
                    tokens.write(stored)
                    places.append((start, len(example), example.desirable))
                    start += len(example)
                number = int.from_bytes(digest.digest())
                entries = [(first, length, number, first == places[0][0], 0, good) for first, length, good in places]
                records.write(np.array(entries, _RECORD).tobytes())
        if not start:
            raise NothingUsable
        return cls(folder, notes=notes)

    @classmethod
    def join(cls, parts: Mapping[int, Examples]) -> Examples:
        """One list of several, each marked in `sources` with its key."""
        folder, offset = _new_folder(), 0
        with (folder / "tokens").open("wb") as tokens, (folder / "records").open("wb") as records:
            for source, part in parts.items():
                with (part._folder / "tokens").open("rb") as theirs:
                    shutil.copyfileobj(theirs, tokens)
                entries = np.array(part._records if part._chosen is None else part._records[part._chosen])
                entries["start"] += offset
                entries["source"] = source
                records.write(entries.tobytes())
                offset += len(part._tokens)
        return cls(folder)

    def __reduce__(self) -> tuple[Callable[..., Examples], tuple[object, ...]]:
        return Examples, (self._folder, self._chosen, self.notes)

    def __len__(self) -> int:
        return len(self._records if self._chosen is None else self._chosen)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> Examples: ...
    def __getitem__(self, index: int | slice) -> Example | Examples:
        if isinstance(index, slice):
            return self.select(np.arange(len(self))[index])
        start, length, *_, desirable = self._records[index if self._chosen is None else self._chosen[index]].item()
        stored = np.array(self._tokens[start : start + length], dtype=np.int64)
        return Example(np.where(stored < 0, ~stored, stored), stored >= 0, desirable)

    def _column(self, name: str) -> np.ndarray:
        return self._records[name] if self._chosen is None else self._records[name][self._chosen]

    @property
    def lengths(self) -> np.ndarray:
        return self._column("length")

    @property
    def sources(self) -> np.ndarray:
        return self._column("source")

    @property
    def desirable(self) -> np.ndarray:
        return self._column("desirable")

    def preferred(self) -> Examples:
        """Without the rejected answers."""
        return self if self.desirable.all() else self.select(np.flatnonzero(self.desirable))

    @property
    def row_bounds(self) -> np.ndarray:
        """Row `r` is the examples from `row_bounds[r]` up to `row_bounds[r + 1]`."""
        later = np.flatnonzero(self._column("opens_row")[1:]) + 1
        return np.concatenate([[0], later, [len(self)]]) if len(self) else np.zeros(1, np.int64)

    @property
    def row_count(self) -> int:
        return len(self.row_bounds) - 1

    @property
    def row_lengths(self) -> np.ndarray:
        """Of each row's longest example. The others mostly repeat its start."""
        return np.maximum.reduceat(self.lengths, self.row_bounds[:-1])

    @property
    def _row_digests(self) -> np.ndarray:
        return self._column("digest")[self.row_bounds[:-1]]

    @property
    def distinct_rows(self) -> int:
        return len(np.unique(self._row_digests))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self._column("digest").tobytes()).hexdigest()[:16]

    def select(self, indices: np.ndarray) -> Examples:
        return Examples(self._folder, indices if self._chosen is None else self._chosen[indices], self.notes)

    def select_rows(self, rows: np.ndarray) -> Examples:
        bounds = self.row_bounds
        sizes = np.diff(bounds)[rows]
        place_in_row = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
        return self.select(np.repeat(bounds[rows], sizes) + place_in_row)

    def shuffled(self, seed: int = 0) -> Examples:
        return self.select_rows(np.random.default_rng(seed).permutation(self.row_count))

    def without(self, other: Examples) -> Examples:
        """The rows that `other` does not have too."""
        return self.select_rows(np.flatnonzero(~np.isin(self._row_digests, other._row_digests)))

    def hold_out(self, count: int, seed: int = 0) -> tuple[Examples, Examples]:
        """The rest, and `count` distinct rows. Their duplicates leave the rest too."""
        distinct = np.unique(self._row_digests, return_index=True)[1]
        held = self.select_rows(np.sort(np.random.default_rng(seed).permutation(distinct)[:count]))
        return self.without(held), held

    def hold_out_prompts(self, count: int, seed: int = 0) -> tuple[Examples, Examples]:
        """For rated answers: the rest, and about `count` rows of both kinds, whose prompts the rest does not have."""
        keys = [hashlib.blake2b(e.ids[: e.last_answer.start].tobytes(), digest_size=8).digest() for e in self]
        prompts = np.unique(np.frombuffer(b"".join(keys), np.uint64), return_inverse=True)[1]
        rows = np.random.default_rng(seed).permutation(len(self))
        one_of_each = rows[np.unique(self.desirable[rows], return_index=True)[1]]
        order = list(dict.fromkeys(prompts[np.concatenate([one_of_each, rows])].tolist()))
        enough = int(np.searchsorted(np.bincount(prompts)[order].cumsum(), max(count, 2))) + 1
        is_held = np.isin(prompts, order[: min(enough, len(order) - 1)])
        return self.select(np.flatnonzero(~is_held)), self.select(np.flatnonzero(is_held))


def _new_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="moe_ft-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
