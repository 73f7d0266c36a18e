"""Watches the loss on held-out rows, to end on the step where it was lowest."""

from collections.abc import Sequence
from functools import partial
from typing import TypedDict

from transformers import TrainerControl, TrainerState, TrainingArguments

from moe_ft.callbacks.base import MoECallback
from moe_ft.callbacks.snapshots import BEST_STEP_FOLDER, Snapshots
from moe_ft.engine.runner import Runner
from moe_ft.example import Example
from moe_ft.progress import say

CHECKS, _FEWEST_STEPS_BETWEEN = 10, 4
_CLEARLY_HIGHER = 1.02  # a smaller rise is noise, and going back for it would fit the held-out rows


class _Reading(TypedDict):
    step: int
    loss: float


class BestStepCallback(MoECallback):
    """With `patience`, training stops after that many checks in a row without a new lowest loss.

    If `held_out` is only a sample, going back is confirmed on `all_held_out`.
    """

    kept = ("best", "misses")

    def __init__(
        self,
        held_out: Sequence[Example],
        patience: int | None = None,
        goes_back: bool = True,
        all_held_out: Sequence[Example] = (),
    ) -> None:
        self.held_out, self.patience, self.goes_back = held_out, patience, goes_back
        self.all_held_out = all_held_out or held_out
        self.ending_step: int | None = None

    def start(self) -> None:
        self.snapshots, self.runner = Snapshots(self, BEST_STEP_FOLDER), Runner(self.model)
        self.best: _Reading | None = None
        self.misses = 0
        self.latest: dict[str, float] = {}

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        period = max(state.max_steps // CHECKS, _FEWEST_STEPS_BETWEEN)
        if state.global_step % period or state.global_step >= state.max_steps:
            return
        loss = self.runner.mean_loss(self.held_out)
        self.latest, control.should_log = {"held_out_loss": loss}, True
        if self.best is None or loss < self.best["loss"]:
            self.best, self.misses = {"step": state.global_step, "loss": loss}, 0
            if self.goes_back:
                self.snapshots.save()
            return
        self.misses += 1
        if self.patience and self.misses >= self.patience:
            say(f"Stopping, since the held-out loss has not fallen since step {self.best['step']}.")
            control.should_training_stop = True

    def figures(self) -> dict[str, float]:
        latest, self.latest = self.latest, {}
        return latest

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        super().on_train_end(args, state, control)
        self.ending_step = state.global_step
        if not (self.best and self.snapshots.has(self.best["step"])):
            return
        if self.runner.mean_loss(self.held_out) <= _CLEARLY_HIGHER * self.best["loss"]:
            return
        step, whole_loss = self.best["step"], partial(self.runner.mean_loss, self.all_held_out)
        last = whole_loss()
        if (best := self.snapshots.go_back(step, whole_loss, last / _CLEARLY_HIGHER)) is not None:
            self.ending_step = step
            say(f"Going back to step {step}, whose held-out loss is {best:.3g} against {last:.3g}.")
