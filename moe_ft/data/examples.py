"""Turns any data source into tokenised examples, kept on disk so that memory does not grow with the data."""

import atexit
import hashlib
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, overload

import numpy as np

from moe_ft.data.chat import ChatFormat, Span
from moe_ft.data.records import Columns, Conversation, recognise
from moe_ft.data.sources import read_rows
from moe_ft.errors import UserError
from moe_ft.example import Example
from moe_ft.progress import say, track

DEFAULT_MAX_LENGTH = 2048
_ROWS_AT_ONCE = 512
_RECORD = np.dtype([("start", np.int64), ("length", np.int32), ("digest", np.uint64)])


class Examples(Sequence[Example]):
    """A memory-mapped list of examples. A labelled token is stored as its id, any other as `~id`."""

    def __init__(self, folder: Path, chosen: np.ndarray | None = None, notes: Mapping[str, int] | None = None) -> None:
        self._folder, self._chosen, self.notes = folder, chosen, dict(notes or {})
        self._tokens = np.memmap(folder / "tokens", np.int32, "r")
        self._records = np.memmap(folder / "records", _RECORD, "r")

    @classmethod
    def store(cls, examples: Iterable[Example], notes: Mapping[str, int] | None = None) -> "Examples":
        folder = Path(tempfile.mkdtemp(prefix="moe_ft-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        start = 0
        with (folder / "tokens").open("wb") as tokens, (folder / "records").open("wb") as records:
            for example in examples:
                stored = np.where(example.labelled, example.ids, ~example.ids).astype(np.int32).tobytes()
                digest = int.from_bytes(hashlib.blake2b(stored, digest_size=8).digest())
                tokens.write(stored)
                records.write(np.array((start, len(example), digest), _RECORD).tobytes())
                start += len(example)
        if not start:
            raise _NothingUsable
        return cls(folder, notes=notes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Examples, (self._folder, self._chosen, self.notes)

    def __len__(self) -> int:
        return len(self._records if self._chosen is None else self._chosen)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "Examples": ...
    def __getitem__(self, index: int | slice) -> "Example | Examples":
        if isinstance(index, slice):
            return self.select(np.arange(len(self))[index])
        start, length, _ = self._records[index if self._chosen is None else self._chosen[index]].item()
        stored = np.array(self._tokens[start : start + length], dtype=np.int64)
        return Example(np.where(stored < 0, ~stored, stored), stored >= 0)

    def _column(self, name: str) -> np.ndarray:
        return self._records[name] if self._chosen is None else self._records[name][self._chosen]

    @property
    def lengths(self) -> np.ndarray:
        return self._column("length")

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self._column("digest").tobytes()).hexdigest()[:16]

    def select(self, indices: np.ndarray) -> "Examples":
        return Examples(self._folder, indices if self._chosen is None else self._chosen[indices], self.notes)

    def shuffled(self, seed: int = 0) -> "Examples":
        return self.select(np.random.default_rng(seed).permutation(len(self)))

    def hold_out(self, count: int, seed: int = 0) -> tuple["Examples", "Examples"]:
        """The rest, and `count` distinct examples. Their duplicates leave the rest too."""
        digests = self._column("digest")
        held = np.sort(np.random.default_rng(seed).permutation(np.unique(digests, return_index=True)[1])[:count])
        return self.select(np.flatnonzero(~np.isin(digests, digests[held]))), self.select(held)


class _NothingUsable(UserError):
    pass


@dataclass
class Encoder:
    """How rows become examples. One encoder serves a whole run, so that every part of it sees the same tokens."""

    tokenizer: Any
    max_length: int = DEFAULT_MAX_LENGTH
    columns: Columns = field(default_factory=Columns)
    date: str | None = None

    def __post_init__(self) -> None:
        if self.max_length < 2:
            raise UserError(f"--max_length must be at least 2, not {self.max_length}.")
        self.tokenizer = getattr(self.tokenizer, "tokenizer", self.tokenizer)
        self.chat = ChatFormat(self.tokenizer, self.date)

    def load(self, source: Any) -> Examples:
        if isinstance(source, Examples):
            return source
        name = str(source) if isinstance(source, str | Path) else "The data set"
        notes: Counter[str] = Counter()
        try:
            examples = Examples.store(self._encode(read_rows(source), notes), notes)
        except _NothingUsable:
            reasons = "".join(f" {count} {what}." for what, count in notes.items())
            raise UserError(f"{name} has no usable rows.{reasons}") from None
        if notes:
            say(f"{name}: {len(examples)} examples; " + "; ".join(f"{count} {what}" for what, count in notes.items()))
        return examples

    def _encode(self, rows: Iterable[tuple[str, Any]], notes: Counter[str]) -> Iterator[Example]:
        rows = iter(track(rows, "Tokenising", "row"))
        while chunk := list(islice(rows, _ROWS_AT_ONCE)):
            prepared = [self._prepare(place, row) for place, row in chunk]
            texts = [item[0] for item in prepared if isinstance(item, tuple)]
            encodings = iter(self.tokenizer(texts, add_special_tokens=False, verbose=False).encodings if texts else ())
            for item in prepared:
                if item is None:
                    notes["rows dropped: blank, or without an answer"] += 1
                else:
                    yield from self._fit(
                        item if isinstance(item, Example) else self._label(next(encodings), *item[1:]), notes
                    )

    def _prepare(self, place: str, row: Any) -> Example | tuple[str, list[Span] | None, bool] | None:
        """An example, or its text, the spans that carry loss, and whether it still needs start and end tokens."""
        if row is None or isinstance(row, Example):
            return row
        if isinstance(row, Mapping) and row.get("input_ids") is not None:
            return Example.from_row(row)
        try:
            record = recognise(row, self.columns)
            if not isinstance(record, Conversation):
                return None if record is None else (record, None, True)
            if self.tokenizer.chat_template:
                return *self.chat.answers(record), False
            if not record.is_pair:
                raise UserError("this is a conversation, but the model has no chat template. Use an instruct model.")
            prompt = "\n".join(message["content"] for message in record.messages[:-1])
            answer = record.messages[-1]["content"]
            text = prompt + ("" if prompt[-1].isspace() or answer[0].isspace() else "\n") + answer
            return text, [(len(text) - len(answer), len(text))], True
        except UserError as error:
            raise UserError(f"{place}: {error}") from error

    def _label(self, encoding: Any, spans: list[Span] | None, bare: bool) -> Example:
        ids = np.array(encoding.ids, dtype=np.int64)
        labelled = np.full(len(ids), spans is None)
        if spans:
            starts, ends = np.array(encoding.offsets).T
            for start, end in spans:
                labelled |= (ends > start) & (starts < end)
        if bare:
            closing = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
            ids = np.concatenate([self.opening, ids, closing]).astype(np.int64)
            labelled = np.concatenate([[False] * len(self.opening), labelled, [True] * len(closing)]).astype(bool)
        labelled[:1] = False
        return Example(ids, labelled)

    @property
    def opening(self) -> list[int]:
        """The tokens that the tokenizer puts before any plain text."""
        if "_opening" not in vars(self):
            full, bare = self.tokenizer("a").input_ids, self.tokenizer("a", add_special_tokens=False).input_ids
            self._opening = full[: full.index(bare[0])]
        return self._opening

    def _fit(self, example: Example, notes: Counter[str]) -> Iterator[Example]:
        limit = self.max_length
        if not example.label_count:
            notes["rows dropped: blank, or without an answer"] += 1
        elif len(example) <= limit:
            yield example
        elif not example.has_prompt:
            notes["long texts split"] += 1
            # Pieces overlap by a token, because the first token of each is not predicted.
            for start in range(0, len(example) - 1, limit - 1):
                yield Example.of(example.ids[start : start + limit])
        elif example.labelled[:limit].any():
            notes[f"rows cut to --max_length {limit}"] += 1
            yield Example(example.ids[:limit], example.labelled[:limit])
        else:
            notes[f"rows dropped: the answer starts beyond --max_length {limit}"] += 1


def load_examples(source: Any, tokenizer: Any, max_length: int = DEFAULT_MAX_LENGTH, **columns: str) -> Examples:
    """Tokenise a file, folder, Hub id, `datasets.Dataset` or list of rows. `columns` are `text`, `prompt`,
    `completion` and `messages`. `Example.to_row` gives the `input_ids` and `labels` that other trainers take."""
    return Encoder(tokenizer, max_length, Columns(**columns)).load(source)
