"""Reads a sample of another trainer's data set, in the form that the trainer has given it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from typing import TypeGuard, cast

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from moe_ft.data.conversation import Json
from moe_ft.data.encoder import Encoder
from moe_ft.data.examples import Examples, NothingUsable
from moe_ft.data.layouts.fields import Fields, listed
from moe_ft.data.layouts.tokenised import read_tokenised
from moe_ft.errors import UserError
from moe_ft.example import Example

Collator = Callable[..., Mapping[str, Sequence[object]]]  # from rows to a batch of each field
_MOST_ROWS = 2000


def sample_examples(
    dataset: Iterable[object] | Dataset | None, encoder: Encoder, collator: Collator | None
) -> tuple[Examples, bool]:
    """The examples, and whether they have answers to imitate."""
    if isinstance(dataset, Examples):
        return dataset, True
    rows = list(_some_rows(dataset))
    prompts = [row for row in rows if _is_bare_prompt(row)]
    are_prompts = bool(rows) and len(prompts) == len(rows)
    examples = (_prompt(row, encoder) for row in prompts) if are_prompts else _examples(rows, collator)
    try:
        return Examples.store(example for example in examples if example.label_count), not are_prompts
    except NothingUsable:
        raise UserError("Retention found no labelled tokens in the trainer's train_dataset.") from None


def rereadable(stream: IterableDataset) -> IterableDataset:
    """A stream whose first rows are still there after a sample was read from it, even if it runs only once."""
    rows = list(islice(stream, _MOST_ROWS))
    again = list(islice(stream, 1))
    return stream if repr(again) == repr(rows[:1]) else _WithFirstRows([*rows, *again], stream)


class _WithFirstRows(IterableDataset):
    def __init__(self, first: list[object], rest: IterableDataset) -> None:
        self.first, self.rest = first, rest

    def __iter__(self) -> Iterator[object]:
        yield from self.first
        yield from self.rest


def _some_rows(dataset: Iterable[object] | Dataset | None) -> Iterable[object]:
    if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
        return islice(cast(Iterable[object], dataset or ()), _MOST_ROWS)
    chosen = np.random.default_rng(0).choice(len(dataset), min(len(dataset), _MOST_ROWS), replace=False)
    return (dataset[int(place)] for place in np.sort(chosen))


def _is_bare_prompt(row: object) -> TypeGuard[Mapping[str, Json]]:
    return isinstance(row, Mapping) and "prompt" in row and not {"input_ids", "prompt_ids"} & set(row)


def _prompt(row: Mapping[str, Json], encoder: Encoder) -> Example:
    """With its last token standing in for an answer."""
    is_text = isinstance(row["prompt"], str)
    text = row["prompt"] if is_text else encoder.chat.render(row["prompt"], prompt=True)
    ids = [*(encoder.tokens.opening if is_text else ()), *encoder.tokens.encode(text)]
    return Example.of(ids, start=len(ids) - 1)


def _examples(rows: list[object], collator: Collator | None) -> Iterator[Example]:
    for row in rows:
        if isinstance(row, Mapping) and "prompt_ids" in row:  # DPO and KTO
            answer = row["chosen_ids"] if "chosen_ids" in row else row["completion_ids"]
            yield Example.of([*row["prompt_ids"], *answer], start=len(row["prompt_ids"]))
            continue
        if not (isinstance(row, Mapping) and "input_ids" in row):
            batch = collator([row]) if collator else {}
            if "input_ids" not in batch:
                raise UserError(
                    "Retention cannot find `input_ids` in the trainer's rows, or in what its collator gives."
                )
            row = {name: batch[name][0] for name in ("input_ids", "labels", "attention_mask") if name in batch}
        fields = Fields(row)
        lengths = listed(np.asarray(fields.take("seq_lengths") or []).tolist())
        fields.take("position_ids")
        whole = read_tokenised(fields)
        cuts = np.cumsum(lengths[:-1], dtype=int)  # TRL packs several examples into a row
        for ids, labelled in zip(np.split(whole.ids, cuts), np.split(whole.labelled, cuts), strict=True):
            yield Example(ids, labelled & (np.arange(len(ids)) > 0))
