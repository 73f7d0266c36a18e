"""Fits rows of a linear map to captured features."""

from collections.abc import Callable

import torch
from torch import Tensor

_RIDGE = 0.01
_ITERATIONS = 40


def _moments(features: Tensor, ridge: float) -> Tensor:
    moments = features.T @ features / len(features)
    moments.diagonal().add_(ridge * moments.diagonal().mean() + 1e-12)
    return moments


def least_squares(features: Tensor, targets: Tensor, ridge: float = _RIDGE) -> Tensor:
    """The (outputs, features) matrix that best gives `targets`, and stays near zero where the samples say little."""
    return torch.linalg.solve(_moments(features, ridge), features.T @ targets / len(features)).T


def minimise(loss: Callable[[Tensor], Tensor], start: Tensor, features: Tensor) -> Tensor:
    """Rows near `start` with a low `loss`. In whitened coordinates, a few dozen L-BFGS steps are enough."""
    identity = torch.eye(features.shape[1], device=features.device)
    whitener = torch.linalg.solve_triangular(torch.linalg.cholesky(_moments(features, _RIDGE)), identity, upper=False)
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
