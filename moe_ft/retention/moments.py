"""The main directions of a stream of rows, from running sums whose size does not depend on the stream's."""

from functools import lru_cache

import torch
from torch import Tensor

from moe_ft import ranks
from moe_ft.engine.hardware import for_linear_algebra

SKETCH_WIDTH = 1024  # twice the axes that are wanted of it
_WIDEST_IN_FLOAT64 = 256
_SPARE_AXES, _ITERATIONS = 16, 4


@lru_cache(maxsize=4)
def _probes(width: int, device: torch.device) -> Tensor:
    """Orthonormal, and the same on every rank."""
    draws = torch.randn(width, SKETCH_WIDTH, generator=torch.Generator().manual_seed(0))
    return torch.linalg.qr(draws).Q.to(device)


def main_axes(rows: Tensor, count: int) -> Tensor:
    """(width, count): about the directions in which `rows` are largest. Those beyond their rank are zero."""
    own = for_linear_algebra(rows).double()
    axes = torch.randn(rows.shape[1], count + _SPARE_AXES, generator=torch.Generator().manual_seed(0)).to(own)
    for _ in range(_ITERATIONS):
        axes = torch.linalg.qr(own.T @ (own @ axes)).Q
    codes = own @ axes
    sizes, turns = torch.linalg.eigh(codes.T @ codes)
    fading = sizes.clamp(min=0) / (sizes + 1e-4 * sizes[-1] + 1e-30)  # or rounding would decide the last axes
    return (axes @ (turns * fading)[:, -count:]).to(rows)


class SecondMoments:
    """X^T X of all rows so far. For wide rows it is kept times fixed random probes, which is a Nyström sketch."""

    def __init__(self, sums: Tensor) -> None:
        self.sums, self.is_exact = sums, len(sums) <= SKETCH_WIDTH

    @classmethod
    def empty(cls, width: int, device: torch.device) -> SecondMoments:
        sums = torch.zeros(width, min(width, SKETCH_WIDTH), device=device)
        # In float32, the order of the rows moves the weakest axes by about 1e-4. Only small sums can afford better.
        return cls(sums.double() if sums.is_cpu and width <= _WIDEST_IN_FLOAT64 else sums)

    def add(self, rows: Tensor) -> None:
        rows = rows.detach().to(self.sums.dtype)
        self.sums.addmm_(rows.T, rows if self.is_exact else rows @ _probes(rows.shape[1], rows.device).to(rows))

    def spectrum(self) -> tuple[Tensor, Tensor]:
        """Rising variances and their axes, over the rows of all ranks."""
        sums = for_linear_algebra(ranks.summed(self.sums))
        if self.is_exact:
            variances, axes = torch.linalg.eigh(sums)
            return variances.float(), axes.float()
        sums = sums.double()
        sizes, turns = torch.linalg.eigh(_probes(len(sums), sums.device).double().T @ sums)
        factor = sums @ turns / sizes.clamp(min=1e-7 * sizes[-1] + 1e-30).sqrt()  # factor @ factor.T is about X^T X
        axes, deviations, _ = torch.linalg.svd(factor.float(), full_matrices=False)
        return deviations.square().flip(0), axes.flip(1)
