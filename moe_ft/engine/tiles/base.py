"""What every kind of tile does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from moe_ft.storage.stacks import StoredStack

Stack = Tensor | StoredStack  # (experts, outputs, inputs)


class Projection(NamedTuple):
    """`x @ (matrix + scale * b @ a).T + bias` for each expert."""

    matrix: Stack
    bias: Tensor | None = None  # (experts, outputs)
    a: Tensor | None = None  # (experts, rank, inputs)
    b: Tensor | None = None  # (experts, outputs, rank)
    scale: float = 1.0


class Rows(NamedTuple):
    """A tile's rows: `values` as they are, or their rows at `places`, which a kernel gathers as it reads."""

    values: Tensor
    places: Tensor | None = None


def sort_slots(index: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's expert and slot, and where each expert's rows end. Skipped slots come last, as expert `count`."""
    experts, slots = index.masked_fill(weights == 0, count).flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(count, device=index.device), right=True, out_int32=True)
    return experts, slots, ends


class Tile(ABC):
    """Methods that take a `total` return it with this tile's part, and make it if it is None."""

    tokens: Tensor  # (rows,)
    weights: Tensor  # (rows, 1)

    @classmethod
    @abstractmethod
    def split(cls, index: Tensor, weights: Tensor, count: int) -> Sequence[Self]:
        """The tiles of a pass. A slot with zero weight, or an expert id of `count`, is skipped."""

    def fuse[Function: Callable[..., object]](self, function: Function) -> Function:
        return function

    def gather(self, states: Tensor) -> Rows:
        return Rows(states.index_select(0, self.tokens))

    def project(self, rows: Rows, projection: Projection, backward: bool = False) -> tuple[Tensor, Tensor | None]:
        """The result, and the scaled low-rank code on the way to it. Going backward, both are gradients."""
        matrix, bias, a, b, scale = projection
        result, code = self.product(rows.values, matrix, backward), None
        if a is not None and b is not None:
            first, second = (b, a) if backward else (a, b)
            code = self.product(rows.values, first, backward).mul_(scale)
            self.product(code, second, backward, add_to=result)
        if bias is not None and not backward:
            result += self.of_experts(bias).to(result.dtype)
        return result, code

    @abstractmethod
    def product(self, rows: Tensor, stack: Stack, backward: bool = False, add_to: Tensor | None = None) -> Tensor:
        """`rows @ matrix.T`, or `rows @ matrix` going backward."""

    @abstractmethod
    def of_experts(self, values: Tensor) -> Tensor:
        """What each row's expert has among `values`."""

    @abstractmethod
    def add_outer(self, total: Tensor | None, like: Tensor, outputs: Rows, inputs: Rows) -> Tensor:
        """The gradient of matrices `like`, which mapped `inputs` to rows whose gradient is `outputs`."""

    @abstractmethod
    def add_rows(self, total: Tensor | None, like: Tensor, rows: Tensor) -> Tensor:
        """The sum of each expert's rows."""

    @abstractmethod
    def add_by_token(self, total: Tensor | None, like: Tensor, rows: Tensor) -> Tensor:
        """The sum of each token's rows."""

    @abstractmethod
    def add_by_slot(self, total: Tensor | None, like: Tensor, values: Tensor) -> Tensor:
        """A value for each row, laid out as the router's weights are."""
