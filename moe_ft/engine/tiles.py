"""The primitive under the experts function: products of sorted token rows with their experts' matrices.

A tile is a run of sorted slots (one slot is one token's pick of one expert). On the CPU each expert is a tile, so
that its rows stay in cache from gather to combine. On CUDA one tile holds every expert and never waits for the host.
"""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from moe_ft.storage.stacks import StoredStack

Stack = Tensor | StoredStack  # (experts, outputs, inputs)
_BF16_ROW_STEP = 16  # the CPU's bf16 kernels are compiled for each shape, so few shapes are faster
_FEW_ROWS = 192
Function = TypeVar("Function", bound=Callable[..., object])
compiled = cache(lambda function: torch.compile(function, dynamic=True))


class ExpertTile:
    """The rows of one expert."""

    def __init__(self, expert: int, slots: Tensor, tokens: Tensor) -> None:
        self.expert, self.slots, self.tokens = expert, slots, tokens

    def fuse(self, function: Function) -> Function:
        return function

    def product(self, rows: Tensor, stack: Stack, backward: bool = False, add_to: Tensor | None = None) -> Tensor:
        """`rows @ matrix.T`, or `rows @ matrix` going backward."""
        if isinstance(stack, StoredStack):
            matrix = stack.matrices(self.expert, rows.dtype)
        else:
            matrix = stack[self.expert].to(rows.dtype)
        matrix = matrix if backward else matrix.T
        if add_to is not None:
            return add_to.addmm_(rows, matrix)
        threads = torch.get_num_threads()
        narrow = matrix.shape[1] % threads or min(matrix.shape) < _FEW_ROWS
        if len(rows) > _FEW_ROWS or narrow or threads == 1 or rows.dtype != torch.float32 or not rows.is_cpu:
            return rows @ matrix
        # With few rows, BLAS shares a product poorly. Here each thread takes its own columns.
        columns = matrix.unflatten(1, (threads, -1)).transpose(0, 1)
        return torch.bmm(rows.expand(threads, -1, -1), columns).transpose(0, 1).flatten(1)

    def add_outer(self, total: Tensor, outputs: Tensor, inputs: Tensor) -> None:
        """Add the gradient of a matrix that mapped `inputs` to rows whose gradient is `outputs`."""
        # The thinner operand on the left is several times faster.
        total[self.expert] = outputs.T @ inputs if outputs.shape[1] <= inputs.shape[1] else (inputs.T @ outputs).T

    def bias(self, biases: Tensor, dtype: torch.dtype) -> Tensor:
        return biases[self.expert].to(dtype)

    def add_rows(self, total: Tensor, rows: Tensor) -> None:
        total[self.expert] = rows.sum(0, dtype=total.dtype)

    def combine(self, total: Tensor, rows: Tensor) -> None:
        total.index_add_(0, self.tokens, rows)


class GroupedTile:
    """The rows of all experts. Skipped slots come last, and products leave their rows undefined."""

    def __init__(self, experts: Tensor, slots: Tensor, ends: Tensor, shape: torch.Size) -> None:
        count, (tokens, top_k) = len(ends), shape
        # A token picks an expert once, which bounds the rows without asking the device.
        rows = tokens * min(top_k, count)
        self.ends, self.experts = ends, experts[:rows].clamp(max=count - 1)
        self.live = experts[:rows] < count
        self.tokens = slots[:rows] // top_k
        self.slots = torch.where(self.live, slots[:rows], tokens * top_k)
        self.row_of_slot = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=slots.device))
        self.row_of_slot = self.row_of_slot.view(shape)

    def fuse(self, function: Function) -> Function:
        return cast(Function, compiled(function)) if fuses(self.slots.device) else function

    def product(self, rows: Tensor, stack: Stack, backward: bool = False, add_to: Tensor | None = None) -> Tensor:
        matrices = stack.matrices(slice(None), rows.dtype) if isinstance(stack, StoredStack) else stack.to(rows.dtype)
        result = F.grouped_mm(rows, matrices if backward else matrices.mT, offs=self.ends)
        return result if add_to is None else add_to.add_(result)

    def add_outer(self, total: Tensor, outputs: Tensor, inputs: Tensor) -> None:
        used = torch.diff(self.ends, prepend=self.ends.new_zeros(1)) > 0
        total += torch.where(used[:, None, None], F.grouped_mm(outputs.T, inputs, offs=self.ends), 0)

    def bias(self, biases: Tensor, dtype: torch.dtype) -> Tensor:
        return biases.to(dtype)[self.experts]

    def add_rows(self, total: Tensor, rows: Tensor) -> None:
        total.index_add_(0, self.experts, torch.where(self.live[:, None], rows, 0).to(total.dtype))

    def combine(self, total: Tensor, rows: Tensor) -> None:
        total += self.fuse(_sum_by_token)(rows, self.row_of_slot, self.ends[-1])


Tile = ExpertTile | GroupedTile


def _sum_by_token(rows: Tensor, row_of_slot: Tensor, live_rows: Tensor) -> Tensor:
    picked = rows[row_of_slot.clamp(max=len(rows) - 1)]
    return torch.where((row_of_slot < live_rows)[..., None], picked, 0).sum(1)


def uses_grouped_product(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def fuses(device: torch.device) -> bool:
    return device.type == "cuda"


def make_tiles(index: Tensor, weights: Tensor, count: int, dtype: torch.dtype, aligned: bool) -> list[Tile]:
    """Sort the slots by expert, once. A slot with zero weight, or an expert id of `count`, is skipped.

    Padding rows point to the slot after the last, which callers give zero weight.
    """
    experts, slots = torch.where(weights == 0, count, index).flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(count, device=index.device), right=True, out_int32=True)
    if aligned and uses_grouped_product(index.device):
        return [GroupedTile(experts, slots, ends, index.shape)]
    tokens = slots // index.shape[1]
    step = _BF16_ROW_STEP if dtype == torch.bfloat16 else 1
    tiles: list[Tile] = []
    bounds = [0, *ends.tolist()]
    for expert, (start, end) in enumerate(pairwise(bounds)):
        rows = end - start
        if not rows:
            continue
        own_slots, own_tokens = slots[start:end], tokens[start:end]
        padding = -rows % step
        if padding and rows > step // 2:
            own_slots = F.pad(own_slots, (0, padding), value=index.numel())
            own_tokens = F.pad(own_tokens, (0, padding))
        tiles.append(ExpertTile(expert, own_slots, own_tokens))
    return tiles
