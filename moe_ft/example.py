"""The unit that data, training and evaluation pass around."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

IGNORE = -100


@dataclass(frozen=True, eq=False)
class Example:
    """Token ids, and for each whether the model is asked to predict it. The first token never is."""

    ids: np.ndarray
    labelled: np.ndarray
    desirable: bool = True  # False for a rejected answer, which preference tuning makes less likely

    @classmethod
    def of(cls, ids: Iterable[int], start: int = 1) -> Example:
        """Label every token from `start` on."""
        array = np.fromiter(ids, dtype=np.int64)
        return cls(array, np.arange(len(array)) >= max(start, 1))

    @classmethod
    def from_row(cls, row: Mapping[str, Sequence[int]]) -> Example:
        ids = np.asarray(row["input_ids"], dtype=np.int64)
        labelled = np.asarray(row.get("labels", ids)) != IGNORE
        labelled[:1] = False
        return cls(ids, labelled)

    def to_row(self) -> dict[str, list[int]]:
        return {"input_ids": self.ids.tolist(), "labels": np.where(self.labelled, self.ids, IGNORE).tolist()}

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def label_count(self) -> int:
        return int(self.labelled.sum())

    def opening(self, labels: int) -> Example:
        """Up to and including the first `labels` labelled tokens."""
        return self.cut(int(np.flatnonzero(self.labelled)[:labels][-1]) + 1)

    def cut(self, length: int) -> Example:
        return Example(self.ids[:length], self.labelled[:length], self.desirable)

    @property
    def has_prompt(self) -> bool:
        return self.label_count < len(self) - 1

    @property
    def answer_offsets(self) -> np.ndarray:
        """For each labelled token, how far it is into its unbroken run of them."""
        places = np.flatnonzero(self.labelled)
        return places - np.maximum.accumulate(np.where(self.labelled[places - 1], 0, places))

    @property
    def last_answer(self) -> slice:
        """The last unbroken run of labelled tokens."""
        end = int(np.flatnonzero(self.labelled)[-1]) + 1
        return slice(int(np.flatnonzero(~self.labelled[:end])[-1]) + 1, end)


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def take_tokens(examples: Iterable[Example], tokens: int, labelled_only: bool = False) -> list[Example]:
    """The first examples that together reach `tokens`. A prefix shared with the example before is free."""
    taken: list[Example] = []
    for example in examples:
        if tokens <= 0:
            break
        free = shared_length(example.ids, taken[-1].ids) if taken else 0
        tokens -= example.label_count if labelled_only else max(len(example) - free, 1)
        taken.append(example)
    return taken


def places_by_turns(groups: Iterable[Hashable]) -> list[int]:
    """Given each item's group: the place of every group's first item, then of every second one, and so on."""
    seen, turns = Counter[Hashable](), []
    for group in groups:
        turns.append(seen[group])
        seen[group] += 1
    return sorted(range(len(turns)), key=turns.__getitem__)


def repeats_itself(tokens: list[int]) -> bool:
    """Caught in a loop: under half of its runs of three tokens are distinct."""
    triples = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return len(set(triples)) < 0.5 * len(triples)
