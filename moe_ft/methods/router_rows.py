"""Fits plug-in experts' router rows: to win on the new domain's tokens, and to lose on all others."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moe_ft.routing.capture import RouterInputs
from moe_ft.routing.clusters import cluster

MARGIN = 2.0  # logits by which a row should miss the top-k on replay, so that it also misses on unseen text
SILENCE_WEIGHT = 10.0
_RIDGE = 0.01
_ITERATIONS = 40


def silence_penalty(rows: Tensor, replay: RouterInputs) -> Tensor:
    logits = replay.features.to(rows) @ rows.T
    return (logits - replay.entry.to(rows) + MARGIN).relu().square().sum(1).mean()


def firing_rate(rows: Tensor, tokens: RouterInputs) -> float:
    """The share of tokens that would pick at least one of the rows."""
    return float((tokens.features.to(rows) @ rows.T > tokens.entry.to(rows)).any(1).float().mean())


@dataclass
class Whitener:
    """Coordinates in which the features are uncorrelated, where a few dozen L-BFGS steps are enough."""

    factor: Tensor

    @classmethod
    def of(cls, features: Tensor) -> "Whitener":
        moments = features.T @ features / len(features)
        moments.diagonal().add_(_RIDGE * moments.diagonal().mean() + 1e-12)
        identity = torch.eye(len(moments), device=moments.device)
        return cls(torch.linalg.solve_triangular(torch.linalg.cholesky(moments), identity, upper=False))

    def rows(self, white: Tensor) -> Tensor:
        return white @ self.factor


def fit_rows(new: RouterInputs, replay: RouterInputs | None, device: torch.device, dormant: bool = False) -> Tensor:
    """Each row takes its own cluster of the new tokens, so that the experts specialise. Dormant rows take none."""
    new = new[~new.opens]  # first tokens are attention sinks in every domain
    count = new.entry.shape[1]
    features = new.features.to(device, torch.float32)
    quiet = replay and RouterInputs(replay.features.to(features), replay.entry.to(device), replay.best, replay.opens)
    everything = features if quiet is None else torch.cat([features, quiet.features[:: len(quiet.features) // 4096 + 1]])
    whitener = Whitener.of(everything)
    own = torch.nn.functional.one_hot(cluster(features, count), count).bool() & (not dormant)
    entry = new.entry.to(device)
    goal = torch.maximum(new.best.to(device)[:, None], entry + 0.5)
    white = torch.zeros(count, features.shape[1], device=device, requires_grad=True)
    optimizer = torch.optim.LBFGS([white], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        rows = whitener.rows(white)
        logits = features @ rows.T
        elsewhere = (logits - entry + MARGIN * dormant).relu().square()
        loss = torch.where(own, (logits - goal).square(), elsewhere * (1.0 if dormant else 0.1)).sum(1).mean()
        if quiet is not None:
            loss = loss + SILENCE_WEIGHT * silence_penalty(rows, quiet)
        loss = loss + _RIDGE * white.square().sum()
        loss.backward()
        return loss

    with torch.enable_grad():
        optimizer.step(objective)
    return whitener.rows(white).detach()
