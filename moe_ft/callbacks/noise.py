"""Lets tokens try experts that they would not pick."""

import torch
from torch import Tensor

from moe_ft.callbacks.routed import RoutedCallback
from moe_ft.routing.tap import tap_router


class RouterNoiseCallback(RoutedCallback):
    """Adds Gaussian noise to router logits. Its deviation falls from `std` to 0 at the step or share `until`."""

    per_token = True

    def __init__(self, std: float = 1.0, until: float = 0.5) -> None:
        self.std, self.until = std, until

    def start(self) -> None:
        super().start()
        for layer in self.layers:
            tap_router(self.hooks, layer, self._add_noise)

    @property
    def current_std(self) -> float:
        return self.std * max(1 - self.state.global_step / max(self.step_of(self.until), 1e-9), 0.0)

    def _add_noise(self, _: Tensor, logits: Tensor) -> Tensor:
        return logits + self.current_std * torch.randn_like(logits) if self.active and self.current_std else logits

    def figures(self) -> dict[str, float]:
        return {"routing/noise": self.current_std}
