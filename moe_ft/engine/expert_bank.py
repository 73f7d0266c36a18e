"""A bank of experts: one forward and one backward pass, written over tiles of any kind."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from moe_ft.engine.hardware import without_autocast
from moe_ft.engine.tiles import GroupedTile, Projection, Stack, Tile
from moe_ft.engine.tiles.base import Rows
from moe_ft.engine.tiles.grouped import GROUPED_STEP
from moe_ft.storage.stacks import QuantizedStack

Activation = Callable[[Tensor], Tensor]
_PARTS = 4  # of a projection that can train: its matrix, its bias, A and B


@dataclass(frozen=True)
class Bank:
    up: Projection
    down: Projection
    activation: Activation

    @property
    def count(self) -> int:
        return self.up.matrix.shape[0]

    @property
    def factors(self) -> list[Tensor]:
        return [factor for factor in (self.up.a, self.up.b, self.down.a, self.down.b) if factor is not None]

    @property
    def description(self) -> tuple[object, ...]:
        """What decides which kernels are built for it."""
        matrix = self.up.matrix
        form = (matrix.dtype, matrix.stride(2)) if isinstance(matrix, Tensor) else getattr(matrix, "coding", None)
        ranks = tuple(factor.shape[1:] for factor in self.factors)
        activation = type(getattr(self.activation, "__self__", self.activation))  # a module, or a method of one
        return activation, matrix.shape[1:], form, ranks, self.up.bias is None

    def suits(self, kind: type[Tile]) -> bool:
        sizes = (*self.up.matrix.shape[1:], *self.down.matrix.shape[1:])
        return kind is not GroupedTile or all(size % GROUPED_STEP == 0 for size in sizes)

    def first(self, count: int, factors: Sequence[Tensor]) -> Self:
        """Its first experts, frozen, with these low-rank factors."""

        def cut(projection: Projection, a: Tensor | None = None, b: Tensor | None = None) -> Projection:
            bias = None if projection.bias is None else projection.bias[:count].detach()
            return Projection(_first_matrices(projection.matrix, count), bias, a, b, projection.scale)

        return replace(self, up=cut(self.up, *factors[:2]), down=cut(self.down, *factors[2:]))

    def run(self, kind: type[Tile], hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        up, down, weights = self.up, self.down._replace(bias=None), weights.to(hidden.dtype)
        if kind is GroupedTile:
            up, down = _with_aligned_rank(up), _with_aligned_rank(down)
        tiles = kind.split(index, weights.detach(), self.count)
        plan = _Plan(tiles, self.activation, up.scale, torch.is_grad_enabled())
        with without_autocast(hidden):
            output = _Experts.apply(hidden, weights, plan, *up[:_PARTS], *down[:_PARTS])
            if self.down.bias is None:
                return output
            # The last column takes the slots that are skipped by their id.
            by_expert = weights.new_zeros(len(weights), self.count + 1).scatter_add(1, index, weights * (weights != 0))
            return torch.addmm(output, by_expert[:, :-1], self.down.bias.to(output.dtype))


def _first_matrices(stack: Stack, count: int) -> Stack:
    if isinstance(stack, Tensor):
        return stack[:count].detach()
    return stack.first(count) if isinstance(stack, QuantizedStack) else stack.matrices(slice(count), torch.bfloat16)


def _with_aligned_rank(projection: Projection) -> Projection:
    a, b = projection.a, projection.b
    if a is None or b is None or not (padding := -a.shape[1] % GROUPED_STEP):
        return projection
    return projection._replace(a=F.pad(a, (0, 0, 0, padding)), b=F.pad(b, (0, padding)))


class _Plan(NamedTuple):
    """What the passes need besides tensors."""

    tiles: Sequence[Tile]
    activation: Activation
    scale: float
    will_train: bool


def _activate(activation: Activation, pre: Tensor, weight: Tensor) -> Tensor:
    return activation(pre) * weight


def _activate_backward(tile: Tile, activation: Activation, pre: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    """Recompute the weighted activation, and give the gradients of `pre` and of the tile's weights.

    By plain autograd, since `torch.func` refuses to run under a trial's or a checkpoint's hooks on saved tensors.
    """
    with torch.enable_grad():
        leaves = pre.detach().requires_grad_(), tile.weights.detach().requires_grad_()
        inner = tile.fuse(_activate)(activation, *leaves)
    grad_pre, grad_weights = torch.autograd.grad(inner, leaves, grad)
    return inner.detach(), grad_pre, grad_weights[:, 0]


class _Gradients:
    """Of one projection's tensors, summed over tiles."""

    def __init__(self, projection: Projection, wanted: Sequence[bool]) -> None:
        self.likes: dict[str, Tensor] = {
            name: getattr(projection, name) for name, wants in zip(Projection._fields, wanted, strict=False) if wants
        }
        self.totals: dict[str, Tensor] = {}

    def add(self, tile: Tile, inputs: Rows, code: Tensor, grad: Rows, grad_code: Tensor | None) -> None:
        outer_products = {"matrix": (grad, inputs), "b": (grad, Rows(code))}
        if grad_code is not None:
            outer_products["a"] = Rows(grad_code), inputs
        for name, like in self.likes.items():
            if name == "bias":
                self.totals[name] = tile.add_rows(self.totals.get(name), like, grad.values)
            else:
                self.totals[name] = tile.add_outer(self.totals.get(name), like, *outer_products[name])

    def result(self) -> list[Tensor | None]:
        """Zeros, not None, where no token came: every rank must bring a gradient to the all-reduce."""
        totals = self.totals or {name: torch.zeros_like(like) for name, like in self.likes.items()}
        return [totals.get(name) for name in Projection._fields[:_PARTS]]


class _Experts(torch.autograd.Function):
    """It keeps each row's pre-activation and low-rank codes for the backward pass, and nothing else."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weights: Tensor, plan: _Plan, *parts: Any) -> Tensor:
        up, down = _projections(parts, plan.scale)
        output, kept = None, list[Tensor | None]()
        for tile in plan.tiles:
            pre, up_code = tile.project(tile.gather(hidden), up)
            rows, down_code = tile.project(Rows(tile.fuse(_activate)(plan.activation, pre, tile.weights)), down)
            output = tile.add_by_token(output, hidden, rows)
            if plan.will_train:
                kept += [pre, up_code, down_code]
        # As saved tensors, a sharded layer's gathered experts are let go under activation checkpointing.
        ctx.save_for_backward(hidden, weights, *(part if isinstance(part, Tensor) else None for part in parts), *kept)
        ctx.plan, ctx.stored = plan, [None if isinstance(part, Tensor) else part for part in parts]
        return torch.zeros_like(hidden) if output is None else output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        plan, (hidden, weights, *saved) = ctx.plan, ctx.saved_tensors
        parts = [tensor if stack is None else stack for stack, tensor in zip(ctx.stored, saved, strict=False)]
        (up, down), kept = _projections(parts, plan.scale), saved[len(parts) :]
        wants_hidden, wants_weights, _, *wanted = ctx.needs_input_grad
        up_gradients, down_gradients = _Gradients(up, wanted[:_PARTS]), _Gradients(down, wanted[_PARTS:])
        grad_hidden = grad_weights = None
        if not plan.tiles:
            grad_hidden, grad_weights = torch.zeros_like(hidden), torch.zeros_like(weights)
        grad_output = grad_output.contiguous()
        with without_autocast(hidden):
            for tile, pre, up_code, down_code in zip(plan.tiles, kept[::3], kept[1::3], kept[2::3], strict=True):
                grad = tile.gather(grad_output)
                grad_inner, grad_code = tile.project(grad, down, backward=True)
                inner, grad_pre, grad_weight = _activate_backward(tile, plan.activation, pre, grad_inner)
                down_gradients.add(tile, Rows(inner), down_code, grad, grad_code)
                del grad, grad_inner, inner  # which would otherwise add to the pass's peak
                if wants_weights:
                    grad_weights = tile.add_by_slot(grad_weights, weights, grad_weight)
                grad_code = None
                if wants_hidden or up.a is not None:
                    grad_rows, grad_code = tile.project(Rows(grad_pre), up, backward=True)
                    grad_hidden = tile.add_by_token(grad_hidden, hidden, grad_rows)
                if up_gradients.likes:
                    up_gradients.add(tile, tile.gather(hidden), up_code, Rows(grad_pre), grad_code)
        return grad_hidden, grad_weights, None, *up_gradients.result(), *down_gradients.result()


def _projections(parts: Sequence[Any], scale: float) -> list[Projection]:
    return [Projection(*own)._replace(scale=scale) for own in (parts[:_PARTS], parts[_PARTS:])]
