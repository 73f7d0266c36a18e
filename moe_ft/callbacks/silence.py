"""Keeps plug-in experts' router rows out of the top-k on replay while they train."""

from typing import Any

import torch

from moe_ft.callbacks.base import MoECallback
from moe_ft.methods.router_rows import firing_rate, silence_penalty
from moe_ft.routing.capture import RouterInputs


class SilenceCallback(MoECallback):
    """One small product a layer on cached router inputs, which stay valid for as long as the rows stay silent."""

    kept = ("allowed",)

    def __init__(self, router_inputs: dict[int, RouterInputs], weight: float = 1.0) -> None:
        self.router_inputs, self.weight = router_inputs, weight

    def start(self) -> None:
        overlay = self.model.overlay
        rows = {layer.index: overlay.get("plugin", layer.router_weight_name) for layer in overlay.layers}
        self.layers = [
            (row, self.router_inputs[index].to(row.device)) for index, row in rows.items() if row.requires_grad
        ]
        # Warm-up has already traded silence against reach. Pushing on from there would drive the rows off new tokens.
        self.allowed = [float(silence_penalty(rows.detach(), inputs)) for rows, inputs in self.layers]

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for (rows, inputs), allowed in zip(self.layers, self.allowed, strict=True):
            self.scaled(self.weight * (silence_penalty(rows, inputs) - allowed).relu()).backward()

    @torch.no_grad()
    def figures(self) -> dict[str, float]:
        return {"plugin/replay_firing": sum(firing_rate(*layer) for layer in self.layers) / len(self.layers)}
