"""Keeps plug-in experts' router rows out of the top-k on replay while they train."""

from collections.abc import Mapping

import torch

from moe_ft.callbacks.base import MoECallback, step_rates
from moe_ft.callbacks.own_replay import own_replay
from moe_ft.errors import UserError
from moe_ft.methods.router_rows import ROW_RATE, firing_rate, silence_penalty
from moe_ft.overlay.model import overlay_model_of
from moe_ft.routing.capture import RouterInputs


class SilenceCallback(MoECallback):
    """One small product a layer on cached router inputs, which stay valid for as long as the rows stay silent.

    By default the base writes the replay. Rows that the optimiser gives their experts' rate are slowed.
    """

    kept = ("allowed",)
    retains = True

    def __init__(self, router_inputs: Mapping[int, RouterInputs] | None = None, weight: float = 1.0) -> None:
        self.router_inputs, self.weight = router_inputs, weight

    def start(self) -> None:
        wrapped = overlay_model_of(self.model)
        if not (wrapped and wrapped.overlay.config.warmed_up):
            raise UserError("SilenceCallback is for plug-in experts. Call add_experts and warm_up first.")
        overlay = wrapped.overlay
        inputs = own_replay(self)[1].router_inputs if self.router_inputs is None else self.router_inputs
        layers = [layer for layer in overlay.layers if layer.index in overlay.config.plugin_layers]
        self.rows = [overlay.tensor("plugin", layer.router_weight_name) for layer in layers]
        self.inputs = [inputs[layer.index].to(self.device) for layer in layers]
        # Warm-up has already traded silence against reach. Pushing on from there would drive the rows off new tokens.
        self.allowed = [
            float(penalty.detach()) for penalty in map(silence_penalty, self.rows, self.inputs, strict=True)
        ]
        row_rate, expert_rate = step_rates(
            self.optimizer, [self.rows[0], overlay.tensor("plugin", layers[0].expert_names[0])]
        )
        self.slowed = self.rows if row_rate == expert_rate else []

    def on_step_begin(self, *_: object, **__: object) -> None:
        for penalty, allowed in zip(
            map(silence_penalty, self.rows, self.inputs, strict=True), self.allowed, strict=True
        ):
            self.scaled(self.weight * (penalty - allowed).relu()).backward()

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        self.before = [rows.detach().clone() for rows in self.slowed]

    @torch.no_grad()
    def on_optimizer_step(self, *_: object, **__: object) -> None:
        for rows, before in zip(self.slowed, self.before, strict=True):
            rows.lerp_(before, 1 - ROW_RATE)

    @torch.no_grad()
    def figures(self) -> dict[str, float]:
        return {"plugin/replay_firing": sum(map(firing_rate, self.rows, self.inputs, strict=True)) / len(self.rows)}
