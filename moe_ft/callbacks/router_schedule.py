"""Decides when routers learn, and how fast."""

import torch
from torch import Tensor
from transformers import TrainerControl, TrainerState, TrainingArguments

from moe_ft.anatomy.layers import LayerSpec, choose_layers
from moe_ft.callbacks.base import MoECallback, step_rates
from moe_ft.errors import UserError
from moe_ft.routing.editing import trainable_router_tensors


class RouterScheduleCallback(MoECallback):
    """The routers of `layers` train from `unfreeze_at` until `freeze_at`, each a step or a share of the run.

    They must be trainable when the optimiser is made. If `freeze_at` comes first, they rest in between.
    """

    def __init__(
        self,
        unfreeze_at: float = 0,
        freeze_at: float | None = None,
        layers: LayerSpec = None,
        learning_rate: float | None = None,
    ) -> None:
        self.unfreeze_at, self.freeze_at = unfreeze_at, freeze_at
        self.layer_spec, self.learning_rate = layers, learning_rate

    def start(self) -> None:
        layers = choose_layers(self.model, self.layer_spec)
        self.tensors = [tensor for layer in layers for tensor in trainable_router_tensors(self.model, layer)]
        if not self.tensors:
            raise UserError(
                "A router schedule needs routers that train. Pass --router train, or call unfreeze_routers()."
            )
        self.peak_rates = step_rates(self.optimizer, self.tensors)
        self.before: list[Tensor] = []
        for tensor in self.tensors:
            # A frozen router must not count in gradient clipping either.
            self.hooks.enter_context(tensor.register_hook(lambda grad: grad if self.is_training else grad * 0))

    @property
    def is_training(self) -> bool:
        step, start = self.state.global_step, self.step_of(self.unfreeze_at)
        stop = float("inf") if self.freeze_at is None else self.step_of(self.freeze_at)
        if start <= stop:
            return start <= step < stop
        return step < stop or step >= start  # they rest in between

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self.trained = self.is_training
        if not self.trained:
            for tensor in self.tensors:
                tensor.grad = None  # which also spares it weight decay and momentum
        elif self.learning_rate is not None:
            self.before = [tensor.detach().clone() for tensor in self.tensors]

    @torch.no_grad()
    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        """An update is proportional to the rate, so rescaling it sets the rate in any optimiser and schedule."""
        for tensor, before, peak in zip(self.tensors, self.before, self.peak_rates, strict=False):
            tensor.copy_(before.lerp(tensor, (self.learning_rate or peak) / peak))
        self.before = []

    def figures(self) -> dict[str, float]:
        return {"router/training": float(self.trained)}
