"""Fits plug-in experts' router rows: to win on the new domain's tokens, and to lose on all others."""

import torch
from torch import Tensor

from moe_ft.routing.capture import RouterInputs
from moe_ft.routing.clusters import cluster
from moe_ft.routing.fitting import minimise

MARGIN = 2.0  # logits by which a row should miss the top-k on replay, so that it also misses on unseen text
SILENCE_WEIGHT = 10.0
ROW_RATE = 0.1  # of their experts' learning rate: a small move of a row reroutes many tokens


def silence_penalty(rows: Tensor, replay: RouterInputs, margin: float = MARGIN) -> Tensor:
    logits = replay.features.to(rows) @ rows.T
    return (logits - replay.entry.to(rows) + margin).relu().square().sum(1).mean()


def firing_rate(rows: Tensor, tokens: RouterInputs) -> float:
    """The share of tokens that would pick at least one of the rows."""
    return float((tokens.features.to(rows) @ rows.T > tokens.entry.to(rows)).any(1).float().mean())


def fit_rows(
    new: RouterInputs, replay: RouterInputs | None, device: torch.device, dormant: bool = False, strictness: float = 1.0
) -> Tensor:
    """Each row takes its own cluster of the new tokens, so that the experts specialise. Dormant rows take none."""
    new = new[~new.opens]  # first tokens are attention sinks in every domain
    count = new.entry.shape[1]
    features = new.features.to(device, torch.float32)
    quiet, everything = None, features
    if replay is not None:
        quiet = RouterInputs(replay.features.to(features), replay.entry.to(device), replay.best, replay.opens)
        stride = len(quiet.features) // 4096 + 1
        everything = torch.cat([features, quiet.features[::stride]])
    own = torch.nn.functional.one_hot(cluster(features, count), count).bool()  # (tokens, rows)
    if dormant:
        own = torch.zeros_like(own)
    # A live row may also fire on its siblings' tokens at little cost. A dormant one must stay well clear of all.
    margin, elsewhere_weight = (MARGIN, 1.0) if dormant else (0.0, 0.1)
    entry = new.entry.to(device)
    goal = torch.maximum(new.best.to(device)[:, None], entry + 0.5)

    def loss(rows: Tensor) -> Tensor:
        logits = features @ rows.T
        elsewhere = (logits - entry + margin).relu().square() * elsewhere_weight
        reach = torch.where(own, (logits - goal).square(), elsewhere).sum(1).mean()
        if quiet is None:
            return reach
        return reach + strictness * SILENCE_WEIGHT * silence_penalty(rows, quiet, strictness * MARGIN)

    return minimise(loss, features.new_zeros(count, features.shape[1]), everything)
