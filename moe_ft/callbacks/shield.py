"""Trains LoRA in the input directions that ordinary text uses least."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from moe_ft.callbacks.base import MoECallback
from moe_ft.engine.runner import Runner
from moe_ft.example import Example
from moe_ft.overlay.tensors import Overlay
from moe_ft.retention.shield import UNSHIELDED_RATE, Damper, capture_lora_inputs

_INPUT_RATE = 0.5  # A starts well aimed, and the optimiser's noise would blur it
_QUERY_OR_KEY = re.compile(r"\.[qk]_proj\.")  # a change in where attention looks disturbs much and teaches little


class ShieldCallback(MoECallback):
    """Aims each A matrix at a `sample` of the new data, then damps its gradient and its update.

    That amounts to running the optimiser in damped coordinates.
    """

    def __init__(self, dampers: dict[str, Damper], sample: Sequence[Example]) -> None:
        self.dampers, self.sample = dampers, sample

    @torch.no_grad()
    def start(self) -> None:
        overlay = self.model.overlay
        self.matrices = [(overlay.get("lora_a", name), damper) for name, damper in self.dampers.items()]
        self.slowed = [
            b
            for piece, name, b in overlay.items()
            if piece == "lora_b" and (name not in self.dampers or _QUERY_OR_KEY.search(name))
        ]
        # While every B is zero, A can be redrawn without any effect.
        if not any(b.any() for piece, _, b in overlay.items() if piece == "lora_b"):
            self._aim(overlay)

    def _aim(self, overlay: Overlay) -> None:
        with capture_lora_inputs(overlay, sum(map(len, self.sample)), common_weight=0) as inputs:
            for _ in Runner.base_of(self.model).sweep(self.sample, "Aiming LoRA"):
                pass
        for names, new in inputs.items():
            matrices = [overlay.get("lora_a", name) for name in names]
            for a, aimed in zip(matrices, self.dampers[names[0]].aimed(torch.stack(matrices), new), strict=True):
                a.copy_(aimed)

    @torch.no_grad()
    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.before = [a.clone() for a, _ in self.matrices]
        self.slowed_before = [b.clone() for b in self.slowed]
        for a, damper in self.matrices:
            if a.grad is not None:
                a.grad = damper(a.grad)

    @torch.no_grad()
    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for (a, damper), before in zip(self.matrices, self.before, strict=True):
            a.copy_(before + _INPUT_RATE * damper(a - before))
        for b, before in zip(self.slowed, self.slowed_before, strict=True):
            b.lerp_(before, 1 - UNSHIELDED_RATE)
        self.before = self.slowed_before = []
