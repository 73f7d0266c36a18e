"""Skips experts that would add little to a token."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from moe_ft import ranks
from moe_ft.anatomy.layers import MoELayer
from moe_ft.callbacks.routed import RoutedCallback
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.example import Example
from moe_ft.progress import say


class ExpertThresholdCallback(RoutedCallback):
    """Skips picks below `threshold` of a token's total weight; its best expert always runs.

    Given `probe` examples, it measures the cost in loss and the gain in speed before training starts.
    """

    tallies = ("slots",)

    def __init__(self, threshold: float, probe: Sequence[Example] = ()) -> None:
        if not 0 < threshold < 1:
            raise UserError(f"The expert threshold is a share between 0 and 1, not {threshold}.")
        self.threshold, self.probe = threshold, probe

    def start(self) -> None:
        super().start()
        self.slots = torch.zeros(2, device=self.device)  # offered, skipped
        self.trade_off = self._measure() if len(self.probe) else {}

    def _kept(self, weights: Tensor) -> Tensor:
        return weights >= torch.minimum(self.threshold * weights.sum(1, keepdim=True), weights.amax(1, keepdim=True))

    def _measure(self) -> dict[str, float]:
        runner = Runner(self.model)

        def timed_loss() -> tuple[float, float]:
            start = time.perf_counter()
            return runner.mean_loss(self.probe), time.perf_counter() - start

        def skip(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            hidden, picks, weights = args
            return hidden, picks, weights * self._kept(weights)

        timed_loss()  # the first pass pays for fresh memory
        loss, seconds = timed_loss()
        handles = [layer.experts.register_forward_pre_hook(skip) for layer in self.layers]
        skipping_loss, skipping_seconds = timed_loss()
        for handle in handles:
            handle.remove()
        cost, gain = skipping_loss - loss, seconds / skipping_seconds
        say(f"Expert threshold {self.threshold}: loss {cost:+.3f} nats a token, forward pass {gain:.2f}x as fast.")
        return {"threshold/loss_cost": cost, "threshold/speed_gain": gain}

    def routed(self, place: int, layer: MoELayer, picks: Tensor, weights: Tensor) -> Tensor:
        kept = self._kept(weights)
        if self.counting:
            offered = (weights != 0) * self.uses(picks)[:, None]
            self.slots += torch.stack([offered.sum(), (offered * ~kept).sum()]).to(self.device)
        return weights * kept

    def figures(self) -> dict[str, float]:
        offered, skipped = ranks.summed(self.slots).tolist()
        self.slots.zero_()
        return {"threshold/skipped": skipped / max(offered, 1), **self.trade_off}
