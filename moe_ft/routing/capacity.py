"""Which picks fit into experts of limited capacity."""

import torch
from torch import Tensor


def within_capacity(picks: Tensor, weights: Tensor, offered: Tensor, width: int, factor: float) -> Tensor:
    """Each expert keeps its highest-weighted `ceil(factor * offered slots / experts)` of the `offered` slots."""
    by_weight = weights.flatten().argsort(descending=True, stable=True)
    experts, by_expert = torch.where(offered, picks, width).flatten()[by_weight].sort(stable=True)
    place_in_queue = torch.arange(len(experts), device=picks.device) - torch.searchsorted(experts, experts)
    fits = place_in_queue < torch.ceil(factor * offered.sum() / width)
    return torch.empty_like(fits).scatter_(0, by_weight[by_expert], fits).view_as(picks) & offered
