"""Decides which replay samples to keep."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy import sparse

from moe_ft.example import Example
from moe_ft.retention.sampling import kind_of

_OVERLAP = 13  # tokens in a row, the usual test for benchmark contamination
_BROAD, _FULL_ANSWER = 0.25, 12
_GROUP, _FEWEST_COMPARED = 64, 8
_MIN_SIMILARITY, _DUPLICATE_SIMILARITY = 0.15, 0.999


def _runs(example: Example) -> Iterator[bytes]:
    tokens = example.ids[example.labelled]
    yield example.ids.tobytes()
    yield from (tokens[start : start + _OVERLAP].tobytes() for start in range(len(tokens) - _OVERLAP + 1))


def without_overlap(replay: Sequence[Example], measured: Iterable[Example]) -> list[Example]:
    """Replay that shares no passage with what forgetting is measured on."""
    owners: dict[bytes, list[int]] = {}
    for place, example in enumerate(replay):
        for run in _runs(example):
            owners.setdefault(run, []).append(place)
    tainted = {place for example in measured for run in _runs(example) for place in owners.get(run, ())}
    return [example for place, example in enumerate(replay) if place not in tainted]


def unlike(replay: Sequence[Example], new: Sequence[Example]) -> list[Example]:
    """Drop samples that are as close to the new data as its own examples are to each other.

    Conversations are compared by their requests, since those decide where a new tone or refusal should apply.
    """
    dropped: set[int] = set()
    for chat in (True, False):
        theirs = [_subject(example) for example in new if example.has_prompt == chat]
        places = [place for place, example in enumerate(replay) if example.has_prompt == chat]
        if len(theirs) < 2 or not places:
            continue
        vectors = _tf_idf([*theirs, *(_subject(replay[place]) for place in places)])
        similarity = (vectors @ vectors[: len(theirs)].T).toarray()
        among_themselves = similarity[: len(theirs)]
        among_themselves[among_themselves > _DUPLICATE_SIMILARITY] = 0  # an example is no neighbour of itself
        nearest = similarity.max(1)
        limit = max(float(np.quantile(nearest[: len(theirs)], 0.1)), _MIN_SIMILARITY)
        dropped.update(place for place, value in zip(places, nearest[len(theirs) :], strict=True) if value >= limit)
    return [example for place, example in enumerate(replay) if place not in dropped]


def _subject(example: Example) -> np.ndarray:
    return example.ids[: example.last_answer.start] if example.has_prompt else example.ids


def breadth(replay: Sequence[Example], new: Sequence[Example]) -> float:
    """The share of new requests whose nearest neighbour is an ordinary request, among equally many of each.

    It is about a half if the two cannot be told apart, and near 0 for a task with its own topic or instruction.
    """
    ordinary = [_subject(example) for example in replay if kind_of(example) in ("request", "whole answer")]
    distinct = {_subject(example).tobytes(): _subject(example) for example in new if example.has_prompt}
    theirs, size = list(distinct.values()), min(len(ordinary), len(distinct), _GROUP)
    if size < _FEWEST_COMPARED:
        return 0.0
    shares = []
    for start in range(0, len(theirs) - size + 1, size):
        vectors = _tf_idf([*theirs[start : start + size], *ordinary[:size]])
        similarity = (vectors[:size] @ vectors.T).toarray()
        np.fill_diagonal(similarity, 0)
        shares.append(np.mean(similarity.argmax(1) >= size))
    return float(np.mean(shares))


def applies_everywhere(replay: Sequence[Example], new: Sequence[Example]) -> bool:
    """Whether the new data answers ordinary requests in full, as a new tone does. Labels are never such answers."""
    lengths = [example.label_count for example in new if example.has_prompt]
    return bool(lengths and np.median(lengths) >= _FULL_ANSWER and breadth(replay, new) >= _BROAD)


def _tf_idf(documents: list[np.ndarray]) -> sparse.csr_array:
    """Unit vectors in which the template's tokens, being everywhere, weigh nothing."""
    tokens = [np.unique(document) for document in documents]
    rows, columns = np.repeat(np.arange(len(tokens)), [len(t) for t in tokens]), np.concatenate(tokens)
    weights = np.log(len(documents) / np.bincount(columns)[columns])
    norms = np.sqrt(np.bincount(rows, weights**2)).clip(min=1e-9)
    return sparse.csr_array((weights / norms[rows], (rows, columns)))
