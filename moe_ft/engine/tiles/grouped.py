"""One tile for all experts, whose sizes the host never needs to know."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from moe_ft.engine.tiles import operators
from moe_ft.engine.tiles.base import Projection, Rows, Stack, Tile, sort_slots
from moe_ft.engine.trials import fused
from moe_ft.storage.stacks import QuantizedStack, StoredStack

GROUPED_STEP = 8  # torch's grouped product needs rows of whole 16-byte words


def _by_slot(rows: Tensor, row_of_slot: Tensor, ends: Tensor) -> Tensor:
    """(tokens, picks, ...), with zeros for skipped slots."""
    picked = rows[row_of_slot.clamp(max=len(rows) - 1)]
    return torch.where((row_of_slot < ends[-1])[..., None], picked, 0)


def _by_token(rows: Tensor, row_of_slot: Tensor, ends: Tensor) -> Tensor:
    return _by_slot(rows, row_of_slot, ends).sum(1)


def _whole(stack: Stack, dtype: torch.dtype) -> Tensor:
    return stack.matrices(slice(None), dtype) if isinstance(stack, StoredStack) else stack.to(dtype)


class GroupedTile(Tile):
    """Skipped slots come last, and products leave their rows undefined."""

    def __init__(self, index: Tensor, weights: Tensor, count: int) -> None:
        experts, slots, self.ends = sort_slots(index, weights, count)
        tokens, top_k = index.shape
        rows = tokens * min(top_k, count)  # a token picks an expert once, which bounds this without asking the device
        self.experts, self.tokens = experts[:rows], slots[:rows] // top_k
        self.weights = weights.flatten()[slots[:rows], None]
        places = torch.arange(len(slots), device=slots.device)
        self.row_of_slot = torch.empty_like(slots).scatter_(0, slots, places).view(tokens, top_k)

    @classmethod
    def split(cls, index: Tensor, weights: Tensor, count: int) -> list[Self]:
        return [cls(index, weights, count)]

    def fuse[Function: Callable[..., object]](self, function: Function) -> Function:
        return fused(function, self.weights)

    def product(self, rows: Tensor, stack: Stack, backward: bool = False, add_to: Tensor | None = None) -> Tensor:
        matrices = _whole(stack, rows.dtype)
        result = F.grouped_mm(rows, matrices if backward else matrices.mT, offs=self.ends)
        return result if add_to is None else add_to.add_(result)

    def of_experts(self, values: Tensor) -> Tensor:
        return values[self.experts.clamp(max=len(values) - 1)]

    def add_outer(self, total: Tensor | None, like: Tensor, outputs: Rows, inputs: Rows) -> Tensor:
        is_used = torch.diff(self.ends, prepend=self.ends.new_zeros(1)) > 0
        products = F.grouped_mm(outputs.values.T, inputs.values, offs=self.ends)
        return torch.where(is_used[:, None, None], products, 0).to(like.dtype)

    def add_rows(self, total: Tensor | None, like: Tensor, rows: Tensor) -> Tensor:
        with_skipped = like.new_zeros(len(like) + 1, like.shape[1])
        return with_skipped.index_add_(0, self.experts, rows.to(like.dtype))[:-1]

    def add_by_token(self, total: Tensor | None, like: Tensor, rows: Tensor) -> Tensor:
        return self.fuse(_by_token)(rows, self.row_of_slot, self.ends)

    def add_by_slot(self, total: Tensor | None, like: Tensor, values: Tensor) -> Tensor:
        return self.fuse(_by_slot)(values[:, None], self.row_of_slot, self.ends)[..., 0]


class KernelTile(GroupedTile):
    """Each projection and each gradient is one kernel. Neither gathered rows nor expanded matrices are ever stored."""

    def gather(self, states: Tensor) -> Rows:
        return Rows(states, self.tokens)

    def project(self, rows: Rows, projection: Projection, backward: bool = False) -> tuple[Tensor, Tensor | None]:
        stack, bias, a, b, scale = projection
        if isinstance(stack, QuantizedStack) and stack.coding:
            matrices, scales = stack.coded_matrices()
            table, layout = stack.table, [*stack.coding.block, stack.coding.high_half_first]
        else:
            matrices = stack if isinstance(stack, Tensor) else _whole(stack, rows.values.dtype)
            scales, table, layout = None, None, [1, 1, False]
        first, second = a, b
        if backward and a is not None and b is not None:
            first, second = b.mT, a.mT
        bias = None if backward else bias
        result, code = operators.product(
            *rows, self.ends, matrices, scales, table, list(map(int, layout)), backward, first, second, scale, bias
        )
        return result, None if a is None else code

    def add_outer(self, total: Tensor | None, like: Tensor, outputs: Rows, inputs: Rows) -> Tensor:
        return operators.outer(*outputs, *inputs, self.ends).to(like.dtype)
