"""Starts training with fewer experts a token."""

import torch
from torch import Tensor

from moe_ft.anatomy.layers import MoELayer
from moe_ft.callbacks.routed import RoutedCallback
from moe_ft.errors import UserError


class TopKScheduleCallback(RoutedCallback):
    """Uses each token's `start_k` best experts until the step or share `until`, then the model's own number."""

    def __init__(self, until: float = 0.5, start_k: int = 1) -> None:
        if start_k < 1:
            raise UserError("A token needs at least one expert.")
        self.until, self.start_k = until, start_k

    def _k(self, layer: MoELayer) -> int:
        return min(self.start_k, layer.top_k) if self.state.global_step < self.step_of(self.until) else layer.top_k

    def routed(self, place: int, layer: MoELayer, picks: Tensor, weights: Tensor) -> Tensor | None:
        self.latest_k = self._k(layer)
        if self.latest_k == layer.top_k:
            return None
        kept = weights * torch.zeros_like(weights).scatter_(1, weights.topk(self.latest_k).indices, 1)
        # The kept experts carry the whole weight. Detached, since a renormalised top-1 weight has no gradient.
        return kept * (weights.sum(1, keepdim=True) / kept.sum(1, keepdim=True).clamp(min=1e-9)).detach()

    def figures(self) -> dict[str, float]:
        return {"routing/top_k": self.latest_k}
