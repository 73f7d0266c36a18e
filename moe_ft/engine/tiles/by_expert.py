"""One tile for each expert that has rows."""

from itertools import pairwise
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from moe_ft.engine import hardware, host_products
from moe_ft.engine.tiles.base import Rows, Stack, Tile, sort_slots
from moe_ft.storage.stacks import StoredStack

_ROW_STEP = 16  # oneDNN's kernels are compiled for each shape, so few shapes are faster
_FEW_ROWS = 192


def _or_zeros(total: Tensor | None, like: Tensor) -> Tensor:
    return like.new_zeros(like.shape) if total is None else total


class ExpertTile(Tile):
    """Rows past the last of `slots` are padding, with zero weight."""

    def __init__(self, expert: int, slots: Tensor, tokens: Tensor, weights: Tensor) -> None:
        self.expert, self.slots, self.tokens, self.weights = expert, slots, tokens, weights

    @classmethod
    def split(cls, index: Tensor, weights: Tensor, count: int) -> list[Self]:
        _, slots, ends = sort_slots(index, weights, count)
        tokens, by_row = slots // index.shape[1], weights.flatten()[slots, None]
        step = _ROW_STEP if weights.dtype == torch.bfloat16 or hardware.has_slow_blas(weights.device) else 1
        tiles = []
        for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
            if start == end:
                continue
            own_tokens, own_weights, padding = tokens[start:end], by_row[start:end], (start - end) % step
            if padding and end - start > step // 2:
                own_tokens, own_weights = F.pad(own_tokens, (0, padding)), F.pad(own_weights, (0, 0, 0, padding))
            tiles.append(cls(expert, slots[start:end], own_tokens, own_weights))
        return tiles

    def product(self, rows: Tensor, stack: Stack, backward: bool = False, add_to: Tensor | None = None) -> Tensor:
        if isinstance(stack, StoredStack):
            matrix = stack.matrices(self.expert, rows.dtype)
        else:
            matrix = stack[self.expert].to(rows.dtype)
        matrix = matrix if backward else matrix.T
        if add_to is not None:
            return add_to.addmm_(rows, matrix)
        if host_products.suits(rows, matrix):
            return host_products.product(rows, matrix.T)
        threads = torch.get_num_threads()
        narrow = matrix.shape[1] % threads or min(matrix.shape) < _FEW_ROWS
        if len(rows) > _FEW_ROWS or narrow or threads == 1 or rows.dtype != torch.float32 or not rows.is_cpu:
            return rows @ matrix
        # With few rows, BLAS shares a product poorly. Here each thread takes its own columns.
        columns = matrix.unflatten(1, (threads, -1)).transpose(0, 1)
        return torch.bmm(rows.expand(threads, -1, -1), columns).transpose(0, 1).flatten(1)

    def of_experts(self, values: Tensor) -> Tensor:
        return values[self.expert]

    def add_outer(self, total: Tensor | None, like: Tensor, outputs: Rows, inputs: Rows) -> Tensor:
        total, left, right = _or_zeros(total, like), outputs.values, inputs.values
        # The thinner operand on the left is several times faster.
        total[self.expert] = left.T @ right if left.shape[1] <= right.shape[1] else (right.T @ left).T
        return total

    def add_rows(self, total: Tensor | None, like: Tensor, rows: Tensor) -> Tensor:
        total = _or_zeros(total, like)
        total[self.expert] = rows.sum(0, dtype=total.dtype)
        return total

    def add_by_token(self, total: Tensor | None, like: Tensor, rows: Tensor) -> Tensor:
        return _or_zeros(total, like).index_add_(0, self.tokens, rows)

    def add_by_slot(self, total: Tensor | None, like: Tensor, values: Tensor) -> Tensor:
        total = _or_zeros(total, like)
        total.view(-1)[self.slots] = values[: len(self.slots)].to(total.dtype)
        return total
