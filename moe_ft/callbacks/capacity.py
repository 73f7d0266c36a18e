"""Limits how many tokens an expert takes in one pass."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import TrainerControl, TrainerState, TrainingArguments

from moe_ft import ranks
from moe_ft.anatomy.layers import LayerSpec, MoELayer
from moe_ft.callbacks.routed import RoutedCallback
from moe_ft.errors import UserError
from moe_ft.progress import say
from moe_ft.report.schema import LogEntry
from moe_ft.routing.capacity import within_capacity

_HIGH_DROP_RATE = 0.05


class CapacityCallback(RoutedCallback):
    """Drops each expert's lowest-weighted overflow. Given several factors, moves to the next when the logged loss
    has not improved by `min_improvement` for `patience` logs."""

    per_token = True
    kept = ("stage", "best_loss", "stalled", "warned")
    tallies = ("slots",)

    def __init__(
        self,
        factor: float | Sequence[float] = 1.25,
        patience: int = 3,
        min_improvement: float = 0.01,
        layers: LayerSpec = None,
    ) -> None:
        self.factors = list(factor) if isinstance(factor, Sequence) else [factor]
        if not self.factors or min(self.factors) <= 0:
            raise UserError("A capacity factor must be above 0.")
        self.patience, self.min_improvement, self.layer_spec = patience, min_improvement, layers

    def start(self) -> None:
        super().start()
        self.stage, self.stalled, self.warned = 0, 0, False
        self.best_loss: float | None = None
        self.slots = torch.zeros(2, device=self.device)  # offered, dropped

    def routed(self, place: int, layer: MoELayer, picks: Tensor, weights: Tensor) -> Tensor:
        offered = (weights != 0) & (self.uses(picks)[:, None] > 0)
        kept = within_capacity(picks, weights.detach(), offered, layer.width, self.factors[self.stage])
        if self.counting:
            self.slots += torch.stack([offered.sum(), (offered & ~kept).sum()]).to(self.device)
        return weights * kept

    def figures(self) -> dict[str, float]:
        offered, dropped = ranks.summed(self.slots).tolist()
        self.slots.zero_()
        rate, factor = dropped / max(offered, 1), self.factors[self.stage]
        if rate > _HIGH_DROP_RATE and not self.warned:
            say(f"Warning: capacity factor {factor} drops {rate:.0%} of expert picks. Raise it, or add --balance.")
            self.warned = True
        return {"capacity/factor": factor, "capacity/dropped": dropped, "capacity/drop_rate": rate}

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: LogEntry, **_: object
    ) -> None:
        if "loss" not in logs:
            return
        if self.best_loss is None or logs["loss"] < self.best_loss * (1 - self.min_improvement):
            self.best_loss, self.stalled = logs["loss"], 0
            return
        self.stalled += 1
        if self.stalled >= self.patience and self.stage + 1 < len(self.factors):
            self.stage, self.stalled, self.best_loss, self.warned = self.stage + 1, 0, None, False
