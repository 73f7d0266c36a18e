"""Lays examples out for one forward pass: packed into one row with shared prefixes computed once, or padded."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from moe_ft.engine.key_values import KeyValues
from moe_ft.example import Example, shared_length

BATCH_KWARG = "moe_ft_batch"
_LENGTH_SPREAD = 0.7  # attention pads examples to the longest of their group, so groups keep similar lengths
_MAX_SHARING = 4  # attention sees shared tokens once for each example, which bounds useful sharing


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
    groups: list[Tensor] = field(default_factory=list)  # packed only: nodes of similar examples, (examples, length)
    origins: Tensor | None = None  # packed only: each node's place in the flattened groups; None if already in order
    examples: list[Example] = field(default_factory=list)  # of the members
    share: float = 1.0  # this pass's weight in its optimiser step's mean over tokens; the trainer sets it
    needed: Tensor | None = None  # (nodes, 1) False where the last layer's output is not read
    memory: KeyValues | None = None  # in generation: where attention keeps keys and values

    @property
    def token_count(self) -> int:
        """Tokens of its examples, shared or not; 0 for a filler that only keeps ranks in step."""
        return sum(map(len, self.nodes))


def split_by_budget(
    examples: Sequence[Example], budget: int, packed: bool, share_prefixes: bool, max_examples: int | None = None
) -> list[list[int]]:
    """Group examples so that each pass computes at most `budget` tokens, or one example."""
    if packed:
        order = sorted(range(len(examples)), key=lambda i: examples[i].ids.astype(">u4").tobytes())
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

    def put(array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)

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
    )
    if not packed:
        batch.inputs |= {"input_ids": put(ids).view(-1, longest), "attention_mask": batch.uses.view(-1, longest)}
        return batch
    groups = _attention_groups(nodes)
    flat = np.concatenate([group.ravel() for group in groups])
    batch.groups = [put(group) for group in groups]
    if not np.array_equal(flat, np.arange(total)):
        batch.origins = put(np.unique(flat, return_index=True)[1])
    batch.inputs |= _packed_inputs(put(ids), batch.positions)
    return batch


def one_token_each(tokens: list[int], positions: Tensor) -> Batch:
    """A step of generation, packed."""
    ids, nodes = torch.tensor(tokens, device=positions.device), torch.arange(len(tokens), device=positions.device)
    return Batch(
        members=list(range(len(tokens))),
        inputs={"use_cache": False} | _packed_inputs(ids, positions),
        uses=torch.ones_like(ids),
        positions=positions,
        predictors=nodes,
        targets=ids[:0],
        label_counts=[0] * len(tokens),
        nodes=list(np.arange(len(tokens))[:, None]),
        groups=[nodes[:, None]],
    )


def _packed_inputs(ids: Tensor, positions: Tensor) -> dict[str, object]:
    # transformers passes a four-dimensional mask through untouched, so this one stops it building its own.
    placeholder = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=ids.device)
    return {"input_ids": ids[None], "position_ids": positions[None], "attention_mask": placeholder}


def _attention_groups(nodes: list[np.ndarray]) -> list[np.ndarray]:
    groups: list[list[np.ndarray]] = []
    for own in sorted(nodes, key=len, reverse=True):
        if not groups or len(own) < _LENGTH_SPREAD * len(groups[-1][0]):
            groups.append([])
        groups[-1].append(own)
    return [np.stack([np.pad(own, (0, len(group[0]) - len(own)), "edge") for own in group]) for group in groups]
