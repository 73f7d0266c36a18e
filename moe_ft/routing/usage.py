"""Which experts a model picks on some data."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moe_ft import ranks
from moe_ft.anatomy.layers import MoELayer, find_layers
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.example import Example

DEAD_BELOW = 0.01
PROFILE_TOKENS = 8192


class Routed(NamedTuple):
    """What went into one layer's experts. A slot with zero weight was not used."""

    hidden: Tensor
    picks: Tensor
    weights: Tensor


@contextmanager
def watch_routing(layers: Sequence[MoELayer], keep_inputs: bool = False) -> Iterator[dict[int, Routed]]:
    """Yield a dictionary that holds each layer's routing in the latest forward pass."""
    latest: dict[int, Routed] = {}

    def record(index: int, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        hidden, picks, weights = args
        latest[index] = Routed(hidden if keep_inputs else hidden.new_empty(0), picks, weights)

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.experts.register_forward_pre_hook(partial(record, layer.index)))
        yield latest


def per_expert(picks: Tensor, values: Tensor, width: int) -> Tensor:
    """Sum a value of each slot by expert. Unlike `bincount`, this does not wait for the device."""
    return torch.zeros(width, device=picks.device).index_add_(0, picks.flatten(), values.flatten().float())


def count_picks(picks: Tensor, weights: Tensor, uses: Tensor, width: int) -> Tensor:
    return per_expert(picks, (weights != 0) * uses[:, None], width)


@dataclass
class Usage:
    """Totals over real tokens, each (layers, experts)."""

    picks: Tensor
    gate_weight: Tensor

    def by(self, score: str) -> Tensor:
        if score not in ("picks", "gate"):
            raise UserError(f"Experts are scored by picks or gate, not by {score}.")
        return self.picks if score == "picks" else self.gate_weight


def measure_usage(runner: Runner, examples: Sequence[Example], title: str = "Profiling experts") -> Usage:
    layers = find_layers(runner.model)
    totals = torch.zeros(2, len(layers), layers[0].width, device=runner.device)
    with watch_routing(layers) as latest:
        for batch, _, _ in runner.sweep(examples, title):
            for place, layer in enumerate(layers):
                _, picks, weights = latest[layer.index]
                totals[0, place] += count_picks(picks, weights, batch.uses, layer.width)
                totals[1, place] += per_expert(picks, weights * batch.uses[:, None], layer.width)
    return Usage(*ranks.summed(totals).cpu())


def shares(counts: Tensor) -> Tensor:
    return counts / counts.sum(-1, keepdim=True).clamp(min=1e-9)


def entropy(counts: Tensor) -> Tensor:
    """In nats, over the last axis."""
    return torch.special.entr(shares(counts)).sum(-1)


def imbalance(counts: Tensor) -> Tensor:
    """The busiest expert's load over the mean load: 1 is even."""
    return shares(counts).amax(-1) * counts.shape[-1]


def idle(counts: Tensor, below: float = DEAD_BELOW) -> Tensor:
    """Experts with less than `below` of an even share of the picks."""
    return shares(counts) * counts.shape[-1] < below


def co_activation(picks: Tensor, weights: Tensor, width: int) -> Tensor:
    """(experts, experts): how many tokens picked both. The diagonal counts single picks."""
    chosen = torch.zeros(len(picks), width, device=picks.device).scatter_add_(1, picks, (weights != 0).float())
    return chosen.T @ chosen
