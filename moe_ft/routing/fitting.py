"""Fits rows of a linear map to captured features."""

from collections.abc import Callable

import torch
from torch import Tensor

from moe_ft.engine.hardware import for_linear_algebra

_RIDGE = 0.01
_ITERATIONS = 40


def _moments(features: Tensor, ridge: float) -> Tensor:
    moments = features.T @ features / len(features)
    moments.diagonal().add_(ridge * moments.diagonal().mean() + 1e-12)
    return for_linear_algebra(moments)


def least_squares(features: Tensor, targets: Tensor, ridge: float = _RIDGE) -> Tensor:
    """The (outputs, features) matrix that best gives `targets`, and stays near zero where the samples say little."""
    products = for_linear_algebra(features.T @ targets / len(features))
    return torch.linalg.solve(_moments(features, ridge), products).T.to(features.device)


def minimise(loss: Callable[[Tensor], Tensor], start: Tensor, features: Tensor) -> Tensor:
    """Rows near `start` with a low `loss`. In whitened coordinates, a few dozen L-BFGS steps are enough."""
    root = torch.linalg.cholesky(_moments(features, _RIDGE))
    whitener = torch.linalg.solve_triangular(root, torch.eye(len(root), device=root.device), upper=False).to(start)
    white = torch.zeros_like(start, requires_grad=True)
    optimizer = torch.optim.LBFGS([white], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        value = loss(start + white @ whitener) + _RIDGE * white.square().sum()
        value.backward()
        return value

    with torch.enable_grad():
        optimizer.step(objective)
    return start + white.detach() @ whitener
