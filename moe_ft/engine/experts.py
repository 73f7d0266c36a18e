"""The experts function: transformers calls it for every method and family, and it picks the kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from moe_ft import compat
from moe_ft.anatomy.layers import ExpertsModule, ModelLike, expert_tensors, find_layers
from moe_ft.engine import hardware, trials
from moe_ft.engine.expert_bank import Bank
from moe_ft.engine.tiles import ExpertTile, GroupedTile, KernelTile, Projection, Stack, Tile
from moe_ft.ranks import rank

_FAST_TILES: dict[str, type[Tile]] = {"the Triton experts": KernelTile, "torch's grouped product": GroupedTile}
_TRIAL_EXPERTS = 4
_TRIAL_TOKENS = (5, 150)  # as few as in decoding, and enough for several blocks


class LowRank(NamedTuple):
    factors: tuple[Tensor, ...]  # A and B of the up projection, then of the down projection if it has any
    scale: float = 1.0


def _outputs_first(stack: Stack, module: ExpertsModule) -> Stack:
    """A StoredStack already gives its matrices that way round."""
    return stack.mT if module.is_transposed and isinstance(stack, Tensor) else stack


def tile_kind(bank: Bank, hidden: Tensor) -> type[Tile]:
    """The fastest that gives the plain path's results for such experts on this device."""
    if not hardware.has_fast_kernels(hidden.device):
        return ExpertTile
    case = hidden.device, hidden.dtype, bank.description
    for name, kind in _FAST_TILES.items():
        fast, plain = (partial(_trial, bank, tried) for tried in (kind, ExpertTile))
        if bank.suits(kind) and trials.is_trusted(name, case, fast, plain, partial(_trial_inputs, bank, hidden)):
            return kind
    return ExpertTile


def _trial_inputs(bank: Bank, hidden: Tensor) -> list[Tensor]:
    tokens, factors = max(_TRIAL_TOKENS), bank.factors
    states = trials.random_tensors(hidden, (tokens, hidden.shape[1]), (tokens, 2))
    shapes = [factor[:_TRIAL_EXPERTS].shape for factor in factors]
    return states + [0.05 * factor for factor in trials.random_tensors(factors[0], *shapes)] if factors else states


def _trial(bank: Bank, kind: type[Tile], hidden: Tensor, weights: Tensor, *factors: Tensor) -> list[Tensor]:
    """The bank's first experts, with uneven loads and skipped slots."""
    few = bank.first(_TRIAL_EXPERTS, factors)
    tokens = torch.arange(len(hidden), device=hidden.device)
    index = torch.stack([torch.zeros_like(tokens), 1 + tokens % few.count], 1)
    return [few.run(kind, hidden[:count], index[:count], weights[:count]) for count in _TRIAL_TOKENS]


def run_experts(
    module: ExpertsModule,
    tensors: Sequence[Stack],
    hidden: Tensor,
    index: Tensor,
    weights: Tensor,
    low_rank: LowRank | None = None,
    members: Sequence[int] | Tensor = (),
) -> Tensor:
    """The weighted sum of a bank of experts over tokens `hidden`; slots with zero weight cost nothing.

    `tensors` follow `expert_tensors(module)`, in the family's own orientation. `members` are the router's columns for
    the bank's experts.
    """
    up, down = (_outputs_first(stack, module) for stack in tensors[:2])
    up_bias, down_bias = cast(Sequence[Tensor], tensors[2:]) or (None, None)
    factors, scale = low_rank or LowRank(())
    up_a, up_b = factors[:2] or (None, None)
    down_a, down_b = factors[2:] or (None, None)
    bank = Bank(
        Projection(up, up_bias, up_a, up_b, scale),
        Projection(down, down_bias, down_a, down_b, scale),
        compat.expert_activation(module),
    )
    apply = partial(bank.run, tile_kind(bank, hidden))
    scales_inputs = getattr(module, "scales_inputs", False)
    if not (module.has_post_expert_norm or scales_inputs):
        return apply(hidden, index, weights)
    # The weight does not simply multiply an expert's output, so each slot is run as a token of its own.
    ids, is_used = index.flatten().clamp(0, bank.count - 1), (weights != 0).view(-1, 1).to(hidden.dtype)
    rows = hidden.repeat_interleave(index.shape[1], 0)
    if scales_inputs:
        return apply(rows * weights.reshape(-1, 1), ids[:, None], is_used).view(*index.shape, -1).sum(1)
    rows = apply(rows, ids[:, None], is_used)
    columns = members if isinstance(members, Tensor) else hardware.constant(ids.device, tuple(members))
    rows = compat.post_expert_norm(module)(rows, columns[ids])
    return (rows.view(*index.shape, -1) * weights[..., None]).sum(1).to(hidden.dtype)


class Adaptation(NamedTuple):
    """What an overlay adds to the base's experts."""

    low_rank: LowRank | None = None
    columns: Tensor | None = None


_adaptation: ContextVar[Adaptation | None] = ContextVar("adaptation", default=None)
_expert_counts = WeakKeyDictionary[nn.Module, int]()  # while it runs, a sharded module shows only this rank's


@contextmanager
def adapted(adaptation: Adaptation) -> Iterator[None]:
    """For a call of an experts module. transformers' dispatch lies in between, and passes no arguments on."""
    token = _adaptation.set(adaptation)
    try:
        yield
    finally:
        _adaptation.reset(token)


def _base_experts(module: ExpertsModule, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    tensors = [getattr(module, name) for name in expert_tensors(module)]
    low_rank, columns = _adaptation.get() or Adaptation()
    local = tensors[0].shape[0]
    count = _expert_counts.get(module, local)
    # Under expert parallelism this rank holds a run of the experts, and `index` counts from its start.
    first = rank() % (count // local) * local
    if low_rank and local < count:
        low_rank = low_rank._replace(factors=tuple(factor[first : first + local] for factor in low_rank.factors))
    members = range(first, first + local) if columns is None else columns[first : first + local]
    return run_experts(module, tensors, hidden, index, weights, low_rank, members)


compat.ALL_EXPERTS_FUNCTIONS.register(compat.OWN_EXPERTS, _base_experts)


def use_fast_experts(model: ModelLike) -> None:
    for layer in find_layers(model):
        compat.set_experts_implementation(layer.experts.config, compat.OWN_EXPERTS)
        _expert_counts[layer.experts] = layer.num_experts
