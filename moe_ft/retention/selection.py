"""Decides which replay samples to keep."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy import sparse

from moe_ft.example import Example

_OVERLAP = 13  # tokens in a row, the usual test for benchmark contamination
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

    Conversations are compared by their requests, since those decide where a new tone or refusal should apply. With
    narrow new data, few samples go. With broad new data, most conversations do.
    """
    dropped: set[int] = set()
    for chat in (True, False):
        theirs = [e.ids[: e.last_answer.start] if chat else e.ids for e in new if e.has_prompt == chat]
        places = [place for place, example in enumerate(replay) if example.has_prompt == chat]
        if len(theirs) < 2 or not places:
            continue
        request = int(np.median([len(ids) for ids in theirs])) if chat else None
        vectors = _tf_idf([*theirs, *(replay[place].ids[:request] for place in places)])
        similarity = (vectors @ vectors[: len(theirs)].T).toarray()
        among_themselves = similarity[: len(theirs)]
        among_themselves[among_themselves > _DUPLICATE_SIMILARITY] = 0  # an example is no neighbour of itself
        nearest = similarity.max(1)
        limit = max(float(np.quantile(nearest[: len(theirs)], 0.1)), _MIN_SIMILARITY)
        dropped.update(place for place, value in zip(places, nearest[len(theirs) :], strict=True) if value >= limit)
    return [example for place, example in enumerate(replay) if place not in dropped]


def _tf_idf(documents: list[np.ndarray]) -> sparse.csr_array:
    """Unit vectors in which the template's tokens, being everywhere, weigh nothing."""
    tokens = [np.unique(document) for document in documents]
    rows, columns = np.repeat(np.arange(len(tokens)), [len(t) for t in tokens]), np.concatenate(tokens)
    weights = np.log(len(documents) / np.bincount(columns)[columns])
    norms = np.sqrt(np.bincount(rows, weights**2)).clip(min=1e-9)
    return sparse.csr_array((weights / norms[rows], (rows, columns)))
