"""Trains LoRA in the input directions that ordinary text uses least."""

from typing import Any

import torch

from moe_ft.callbacks.base import MoECallback
from moe_ft.retention import shield
from moe_ft.retention.shield import Damper


class ShieldCallback(MoECallback):
    """Damps each A matrix's gradient and its update, which amounts to running the optimiser in damped coordinates."""

    def __init__(self, dampers: dict[str, Damper]) -> None:
        self.dampers = dampers

    @torch.no_grad()
    def start(self) -> None:
        overlay = self.model.overlay
        self.matrices = [(overlay.get("lora_a", name), damper) for name, damper in self.dampers.items()]
        self.unshielded = [b for piece, name, b in overlay.items() if piece == "lora_b" and name not in self.dampers]
        for (a, damper), name in zip(self.matrices, self.dampers, strict=True):
            if not overlay.get("lora_b", name).any():  # while B is zero, A can be redrawn without any effect
                damped = damper(damper(a))
                a.copy_(damped * a.norm(dim=-1, keepdim=True) / damped.norm(dim=-1, keepdim=True))

    @torch.no_grad()
    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.before = [a.clone() for a, _ in self.matrices]
        self.unshielded_before = [b.clone() for b in self.unshielded]
        for a, damper in self.matrices:
            if a.grad is not None:
                a.grad = damper(a.grad)

    @torch.no_grad()
    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for (a, damper), before in zip(self.matrices, self.before, strict=True):
            a.copy_(before + damper(a - before))
        for b, before in zip(self.unshielded, self.unshielded_before, strict=True):
            b.lerp_(before, 1 - shield.UNSHIELDED_RATE)
        self.before = self.unshielded_before = []
