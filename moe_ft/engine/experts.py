"""The experts function: one forward and one backward pass, written over tiles, for every method and family."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from moe_ft import compat
from moe_ft.anatomy.layers import ExpertsModule, ModelLike, expert_tensors, find_layers
from moe_ft.engine.tiles import Stack, Tile, make_tiles
from moe_ft.ranks import rank

Activation = Callable[[Tensor], Tensor]


class _Gradients(NamedTuple):
    """Of a projection's tensors; None for those that do not train."""

    matrix: Tensor | None
    bias: Tensor | None
    a: Tensor | None
    b: Tensor | None


class Projection(NamedTuple):
    """`x @ (matrix + b @ a).T + bias` for each expert."""

    matrix: Stack  # (experts, outputs, inputs)
    bias: Tensor | None = None  # (experts, outputs)
    a: Tensor | None = None  # (experts, rank, inputs)
    b: Tensor | None = None  # (experts, outputs, rank), already scaled

    def forward(self, tile: Tile, rows: Tensor) -> Tensor:
        """Without the bias, which the two projections weight differently."""
        result = tile.product(rows, self.matrix)
        if self.a is not None and self.b is not None:
            tile.product(tile.product(rows, self.a), self.b, add_to=result)
        return result

    def code_gradient(self, tile: Tile, grad: Tensor) -> Tensor | None:
        """Of the low-rank code `x @ a.T`, if there is one."""
        return None if self.b is None else tile.product(grad, self.b, backward=True)

    def input_gradient(self, tile: Tile, grad: Tensor, grad_code: Tensor | None) -> Tensor:
        grad_input = tile.product(grad, self.matrix, backward=True)
        if self.a is not None and grad_code is not None:
            tile.product(grad_code, self.a, backward=True, add_to=grad_input)
        return grad_input

    def accumulate(self, totals: _Gradients, tile: Tile, rows: Tensor, grad: Tensor, grad_code: Tensor | None) -> None:
        if totals.matrix is not None:
            tile.add_outer(totals.matrix, grad, rows)
        if totals.a is not None and grad_code is not None:
            tile.add_outer(totals.a, grad_code, rows)
        if totals.b is not None and self.a is not None:
            tile.add_outer(totals.b, grad, tile.product(rows, self.a))


class _Plan(NamedTuple):
    """What the experts function needs besides tensors."""

    tiles: list[Tile]
    activation: Activation
    will_train: bool


def _activate(activation: Activation, pre: Tensor, weight: Tensor) -> Tensor:
    return activation(pre) * weight


def _activate_backward(activation: Activation, pre: Tensor, weight: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    """Recompute the weighted activation, and give the gradients of `pre` and `weight`."""
    if torch.compiler.is_compiling():
        inner, pull_back = torch.func.vjp(activation, pre)[:2]
        (grad_pre,) = pull_back(grad * weight)
    else:  # the same, without the half millisecond that vjp takes to set itself up
        with torch.enable_grad():
            pre = pre.detach().requires_grad_()
            inner = activation(pre)
        (grad_pre,) = torch.autograd.grad(inner, pre, grad * weight)
    return inner * weight, grad_pre, (grad * inner).sum(-1, dtype=torch.float32)


def _slot_weights(weights: Tensor, dtype: torch.dtype) -> Tensor:
    return F.pad(weights.flatten().to(dtype), (0, 1))[:, None]


def _without_autocast(like: Tensor) -> AbstractContextManager[object]:
    kind = like.device.type
    return torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else nullcontext()


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weights: Tensor, plan: _Plan, *tensors: Any) -> Tensor:
        tiles, activation, will_train = plan
        up, down = Projection(*tensors[:4]), Projection(*tensors[4:])
        slot_weights = _slot_weights(weights, hidden.dtype)
        output = torch.zeros_like(hidden)
        pre_activations = []
        for tile in tiles:
            weight = slot_weights[tile.slots]
            pre = up.forward(tile, hidden.index_select(0, tile.tokens))
            if up.bias is not None:
                pre += tile.bias(up.bias, pre.dtype)
            rows = down.forward(tile, tile.fuse(_activate)(activation, pre, weight))
            if down.bias is not None:
                rows += weight * tile.bias(down.bias, rows.dtype)
            tile.combine(output, rows)
            if will_train:
                pre_activations.append(pre)
        ctx.save_for_backward(hidden, weights, *pre_activations)
        ctx.tiles, ctx.activation, ctx.up, ctx.down = tiles, activation, up, down
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weights, *pre_activations = ctx.saved_tensors
        up: Projection = ctx.up
        down: Projection = ctx.down
        wants_hidden, wants_weights, _, *wanted = ctx.needs_input_grad
        # Zeros, not None, for experts without tokens: every rank must bring a gradient to the all-reduce.
        totals = [
            torch.zeros_like(tensor) if is_wanted and isinstance(tensor, Tensor) else None
            for tensor, is_wanted in zip((*up, *down), wanted, strict=True)
        ]
        up_totals, down_totals = _Gradients(*totals[:4]), _Gradients(*totals[4:])
        slot_weights = _slot_weights(weights, hidden.dtype)
        grad_hidden = torch.zeros_like(hidden) if wants_hidden else None
        grad_weights = torch.zeros(len(slot_weights), device=hidden.device)
        grad_output = grad_output.contiguous()
        with _without_autocast(hidden):
            for tile, pre in zip(ctx.tiles, pre_activations, strict=True):
                weight, grad = slot_weights[tile.slots], grad_output.index_select(0, tile.tokens)
                grad_code = down.code_gradient(tile, grad)
                grad_inner = down.input_gradient(tile, grad, grad_code)
                inner, grad_pre, grad_weight = tile.fuse(_activate_backward)(ctx.activation, pre, weight, grad_inner)
                down.accumulate(down_totals, tile, inner, grad, grad_code)
                if down.bias is not None:
                    grad_weight += (grad * tile.bias(down.bias, grad.dtype)).sum(-1)
                if down_totals.bias is not None:
                    tile.add_rows(down_totals.bias, grad * weight)
                if up_totals.bias is not None:
                    tile.add_rows(up_totals.bias, grad_pre)
                grad_weights[tile.slots] = grad_weight
                grad_code = up.code_gradient(tile, grad_pre)
                if any(wanted):
                    up.accumulate(up_totals, tile, hidden.index_select(0, tile.tokens), grad_pre, grad_code)
                if grad_hidden is not None:
                    tile.combine(grad_hidden, up.input_gradient(tile, grad_pre, grad_code))
        return (
            grad_hidden,
            grad_weights[:-1].view_as(weights).to(weights.dtype) if wants_weights else None,
            None,
            *totals,
        )


def _outputs_first(stack: Stack, module: ExpertsModule) -> Stack:
    """A StoredStack already gives its matrices that way round."""
    return stack.mT if module.is_transposed and isinstance(stack, Tensor) else stack


def run_experts(
    module: ExpertsModule,
    tensors: Sequence[Stack],
    hidden: Tensor,
    index: Tensor,
    weights: Tensor,
    low_rank: Sequence[Tensor] | None = None,
    members: Sequence[int] | Tensor = (),
) -> Tensor:
    """The weighted sum of a bank of experts over tokens `hidden`; slots with zero weight cost nothing.

    `tensors` follow `expert_tensors(module)`, in the family's own orientation. `low_rank` is A and B of the up
    projection, then of the down projection. `members` are the router's columns for the bank's experts.
    """
    up, down = (_outputs_first(stack, module) for stack in tensors[:2])
    up_bias, down_bias = tensors[2:] or (None, None)
    up_a, up_b, down_a, down_b = low_rank or (None, None, None, None)
    count = up.shape[0]
    aligned = all(size % 8 == 0 for size in (*up.shape[1:], *down.shape[1:]))  # the grouped product's 16-byte rule
    activation = compat.expert_activation(module)

    def apply(hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        plan = _Plan(make_tiles(index, weights, count, hidden.dtype, aligned), activation, torch.is_grad_enabled())
        with _without_autocast(hidden):
            return _Experts.apply(hidden, weights, plan, up, up_bias, up_a, up_b, down, down_bias, down_a, down_b)

    scales_inputs = getattr(module, "scales_inputs", False)
    if not (module.has_post_expert_norm or scales_inputs):
        return apply(hidden, index, weights)
    # The weight does not simply multiply an expert's output, so each slot is run as a token of its own.
    ids, is_used = index.flatten().clamp(0, count - 1), (weights != 0).view(-1, 1).to(hidden.dtype)
    rows = hidden.repeat_interleave(index.shape[1], 0)
    if scales_inputs:
        return apply(rows * weights.reshape(-1, 1), ids[:, None], is_used).view(*index.shape, -1).sum(1)
    rows = apply(rows, ids[:, None], is_used)
    rows = compat.post_expert_norm(module)(rows, torch.as_tensor(members, device=ids.device)[ids])
    return (rows.view(*index.shape, -1) * weights[..., None]).sum(1).to(hidden.dtype)


class Adaptation(NamedTuple):
    """What an overlay adds to the base's experts."""

    low_rank: tuple[Tensor, ...] | None = None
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
        low_rank = tuple(factor[first : first + local] for factor in low_rank)
    members = range(first, first + local) if columns is None else columns[first : first + local]
    return run_experts(module, tensors, hidden, index, weights, low_rank, members)


compat.ALL_EXPERTS_FUNCTIONS.register(compat.OWN_EXPERTS, _base_experts)


def use_fast_experts(model: ModelLike) -> None:
    for layer in find_layers(model):
        compat.set_experts_implementation(layer.experts.config, compat.OWN_EXPERTS)
        _expert_counts[layer.experts] = layer.num_experts
