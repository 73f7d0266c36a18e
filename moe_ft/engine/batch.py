"""Lays examples out for one forward pass: packed into one row with shared prefixes computed once, or padded."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moe_ft.engine.hardware import put_on
from moe_ft.engine.key_values import KeyValues
from moe_ft.engine.varlen_attention import Spans
from moe_ft.example import Example, shared_length

BATCH_KWARG = "moe_ft_batch"
_LENGTH_SPREAD = 0.7  # attention pads examples to the longest of their group, so groups keep similar lengths
_MAX_SHARING = 4  # attention gathers shared keys once for each example, which bounds useful sharing
_LONG_SHARE = 0.75
_SHORT_PREFIX, _FREE_PADDING = 16, 16  # tokens that are cheaper to compute again than to make another group for


class Group(NamedTuple):
    """Examples that attention takes together."""

    nodes: Tensor  # (examples, length), padded with each one's last node
    skipped: int  # leading tokens that earlier examples compute, which are keys here but not queries


@dataclass
class Batch:
    """A "node" is one position of the flattened input."""

    members: list[int]  # which of the given examples these are
    inputs: dict[str, object]  # keyword arguments for the model
    uses: Tensor  # (nodes,) how many examples run through each node; 0 for padding
    positions: Tensor  # (nodes,)
    predictors: Tensor  # (labels,) the node that predicts each labelled token, example by example
    targets: Tensor  # (labels,)
    label_counts: list[int]
    nodes: list[np.ndarray]  # for each example, the node of each of its tokens
    groups: list[Group] = field(default_factory=list)  # packed only
    origins: Tensor | None = None  # packed only: each node's place among the groups' queries; None if already in order
    examples: list[Example] = field(default_factory=list)  # of the members
    share: float = 1.0  # this pass's weight in its optimiser step's mean over tokens; the trainer sets it
    needed: Tensor | None = None  # (nodes, 1) False where the last layer's output is not read
    memory: KeyValues | None = None  # in generation: where attention keeps keys and values
    keeps_stock_attention: bool = False
    rows: list[np.ndarray] = field(default_factory=list)  # the nodes that attend together: `nodes`, with any padding

    @cached_property
    def spans(self) -> Spans:
        return spans_of(self.rows, self.uses.device)

    @property
    def token_count(self) -> int:
        """Tokens of its examples, shared or not; 0 for a filler that only keeps ranks in step."""
        return sum(map(len, self.nodes))

    def part(self, wanted: range) -> tuple[Batch, Tensor]:
        """This batch as if its members were only the `wanted`, counted from their start, and their labels' places."""
        is_wanted = np.array([member in wanted for member in self.members], bool)
        places, device = np.flatnonzero(is_wanted), self.uses.device
        labels = put_on(device, np.flatnonzero(np.repeat(is_wanted, self.label_counts)))
        nodes = [self.nodes[place] for place in places]
        return replace(
            self,
            members=[self.members[place] - wanted.start for place in places],
            uses=put_on(device, np.bincount(np.concatenate([np.zeros(0, int), *nodes]), minlength=len(self.uses))),
            predictors=self.predictors[labels],
            targets=self.targets[labels],
            label_counts=[self.label_counts[place] for place in places],
            nodes=nodes,
            examples=[self.examples[place] for place in places],
        ), labels


def spans_of(rows: Sequence[np.ndarray], device: torch.device) -> Spans:
    """Each row may begin with nodes of the one before it. The rest are its own, and count up through the batch."""
    own_counts = np.diff(np.maximum.accumulate([-1, *(nodes[-1] for nodes in rows)]))
    rows, own_counts = [rows[place] for place in np.flatnonzero(own_counts).tolist()], own_counts[own_counts > 0]
    lengths = np.array([len(nodes) for nodes in rows])
    query_ends, key_ends = (put_on(device, np.cumsum([0, *counts], dtype=np.int32)) for counts in (own_counts, lengths))
    key_nodes = put_on(device, np.concatenate(rows)) if lengths.sum() > own_counts.sum() else None
    return Spans(query_ends, key_ends, int(own_counts.max()), int(lengths.max()), key_nodes)


def split_by_budget(
    examples: Sequence[Example], budget: int, packed: bool, share_prefixes: bool, max_examples: int | None = None
) -> list[list[int]]:
    """Group examples so that each pass computes at most `budget` tokens, or one example."""
    if packed:
        # Examples that begin alike come together. Those that nearly fill a pass come last, so as not to part the rest.
        keys = [(len(example) > _LONG_SHARE * budget, example.ids.astype(">u4").tobytes()) for example in examples]
        order = sorted(range(len(examples)), key=keys.__getitem__)
    else:
        order = sorted(range(len(examples)), key=lambda i: -len(examples[i]))
    groups: list[list[int]] = []
    used = seen = 0
    for index in order:
        cost = length = len(examples[index])
        if groups and not packed:
            cost = len(examples[groups[-1][0]])
        elif groups and share_prefixes:
            cost -= shared_length(examples[index].ids, examples[groups[-1][-1]].ids)
        over_budget = used + cost > budget or seen + length > _MAX_SHARING * budget
        if not groups or over_budget or len(groups[-1]) == max_examples:
            groups.append([])
            used, seen, cost = 0, 0, length
        groups[-1].append(index)
        used, seen = used + cost, seen + length
    return groups


def make_batch(
    examples: Sequence[Example], members: list[int], device: torch.device, packed: bool, share_prefixes: bool
) -> Batch:
    chosen = [examples[index] for index in members]
    longest = max(map(len, chosen))
    nodes: list[np.ndarray] = []
    total = 0
    for place, example in enumerate(chosen):
        shared = shared_length(example.ids, chosen[place - 1].ids) if packed and share_prefixes and place else 0
        own = np.arange(total, total + len(example) - shared)
        nodes.append(np.concatenate([nodes[-1][:shared], own]) if shared else own)
        total += len(own) if packed else longest
    every = np.concatenate(nodes)
    ids, positions = np.zeros(total, np.int64), np.zeros(total, np.int64)
    ids[every] = np.concatenate([example.ids for example in chosen])
    positions[every] = np.concatenate([np.arange(len(example)) for example in chosen])
    predictors = np.concatenate([own[:-1][e.labelled[1:]] for own, e in zip(nodes, chosen, strict=True)])

    put = partial(put_on, device)
    batch = Batch(
        members=members,
        inputs={"use_cache": False},
        uses=put(np.bincount(every, minlength=total)),
        positions=put(positions),
        predictors=put(predictors),
        targets=put(np.concatenate([example.ids[example.labelled] for example in chosen])),
        label_counts=[example.label_count for example in chosen],
        nodes=nodes,
        examples=chosen,
        rows=nodes if packed else list(np.arange(total).reshape(-1, longest)),
    )
    if not packed:
        batch.inputs |= {"input_ids": put(ids).view(-1, longest), "attention_mask": batch.uses.view(-1, longest)}
        return batch
    groups = _attention_groups(nodes)
    queries = np.concatenate([own[:, skipped:].ravel() for own, skipped in groups])
    batch.groups = [Group(put(own), skipped) for own, skipped in groups]
    if len(every) > total or not np.array_equal(queries, np.arange(total)):
        batch.origins = put(np.unique(queries, return_index=True)[1])
    batch.inputs |= _packed_inputs(put(ids), batch.positions)
    return batch


def one_token_each(ids: Tensor, memory: KeyValues) -> Batch:
    """A step of generation, packed."""
    positions, nodes = memory.positions, torch.arange(len(ids), device=ids.device)
    return Batch(
        members=list(range(len(ids))),
        inputs={"use_cache": False} | _packed_inputs(ids, positions),
        uses=torch.ones_like(ids),
        positions=positions,
        predictors=nodes,
        targets=ids[:0],
        label_counts=[0] * len(ids),
        nodes=list(np.arange(len(ids))[:, None]),
        groups=[Group(nodes[:, None], 0)],
        memory=memory,
    )


def _packed_inputs(ids: Tensor, positions: Tensor) -> dict[str, object]:
    # transformers passes a four-dimensional mask through untouched, so this one stops it building its own.
    placeholder = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=ids.device)
    return {"input_ids": ids[None], "position_ids": positions[None], "attention_mask": placeholder}


def _attention_groups(nodes: list[np.ndarray]) -> list[tuple[np.ndarray, int]]:
    """The fields of each Group. Its examples are about equally long, and share about equally many tokens."""
    by_sharing: dict[int, list[tuple[np.ndarray, int]]] = {}
    for place, own in enumerate(nodes):
        shared = shared_length(own, nodes[place - 1]) if place else 0
        if shared < len(own):  # otherwise it has no token of its own
            by_sharing.setdefault((shared // _SHORT_PREFIX).bit_length(), []).append((own, shared))
    groups = []
    for members in by_sharing.values():
        skipped = min(shared for _, shared in members)
        left = sorted((own for own, _ in members), key=len, reverse=True)
        while left:
            longest = len(left[0])
            most_padding = max((1 - _LENGTH_SPREAD) * (longest - skipped), _FREE_PADDING)
            count = sum(longest - len(own) <= most_padding for own in left)
            groups.append((np.stack([np.pad(own, (0, longest - len(own)), "edge") for own in left[:count]]), skipped))
            left = left[count:]
    return groups
