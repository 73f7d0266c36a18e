"""Chooses which replay samples the anchor sees next: more often those that have drifted."""

from collections.abc import Sequence

import numpy as np

from moe_ft.example import Example, shared_length
from moe_ft.retention.sampling import kind_of, places_by_stem

_EVEN_SHARE = 0.5  # of the draws, so that drift is noticed wherever it starts
_MOST_DRIFT = 20.0  # times the mean, so that one sample cannot take every draw
_MEMORY = 0.6  # how much of a kind's drift outlasts a new reading of it
_NOISE = 1e-5  # a smaller KL is rounding, which differs between batches and must not steer the draws
_EXAMPLES_COMPARED = 64


class Schedule:
    """A sample's drift is the mean of its own last KL and its kind's recent KL, since most are seen only once."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.kinds = [kind_of(example) for example in examples]
        chats = [example.ids for example in examples if example.has_prompt][:_EXAMPLES_COMPARED]
        shared = int(np.median([shared_length(ids, chats[0]) for ids in chats])) if len(chats) > 2 else 0
        # Samples with the same stem are drawn together, so that a pass computes it once.
        self.groups = places_by_stem(examples)
        self.group_costs = [_cost([examples[place] for place in group], shared) for group in self.groups]

    def note(self, drift: dict[str, float], readings: dict[int, float]) -> None:
        """`drift` is keyed by kinds and by samples' places."""
        if max(readings.values(), default=0) < _NOISE:  # nothing has moved yet, which says nothing about what will
            return
        readings = {place: max(kl, _NOISE) for place, kl in readings.items()}
        drift.update({str(place): kl for place, kl in readings.items()})
        for kind in {self.kinds[place] for place in readings}:
            kl = float(np.mean([kl for place, kl in readings.items() if self.kinds[place] == kind]))
            drift[kind] = _MEMORY * drift.get(kind, kl) + (1 - _MEMORY) * kl

    def draw(self, drift: dict[str, float], tokens: float, rng: np.random.Generator) -> list[int]:
        """Distinct samples that together cost about `tokens`."""
        unseen = max((drift[kind] for kind in set(self.kinds) if kind in drift), default=1.0)
        of_kinds = np.array([drift.get(kind, unseen) for kind in self.kinds])
        own = np.array([drift.get(str(place), usual) for place, usual in enumerate(of_kinds)])
        expected = np.nan_to_num((own + of_kinds) / 2, posinf=0).clip(min=1e-12)
        expected = expected.clip(max=_MOST_DRIFT * expected.mean())
        of_groups = np.array([expected[group].mean() for group in self.groups])
        chances = _EVEN_SHARE / len(of_groups) + (1 - _EVEN_SHARE) * of_groups / of_groups.sum()
        order = np.argsort(rng.exponential(size=len(chances)) / chances)
        count = np.searchsorted(np.cumsum(np.take(self.group_costs, order)), tokens) + 1
        return [place for number in order[:count] for place in self.groups[number]]


def _cost(group: Sequence[Example], shared: int) -> int:
    """The tokens that a pass computes. Most conversations have a `shared` start, which it computes once."""
    first, *others = group
    own = max(len(first) - shared * first.has_prompt, first.label_count)
    return own + sum(len(other) - shared_length(other.ids, first.ids) for other in others)
