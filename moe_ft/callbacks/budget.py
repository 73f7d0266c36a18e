"""Trains as far as a limit on forgetting allows."""

from collections.abc import Sequence
from pathlib import Path

from transformers import TrainerControl, TrainerState, TrainingArguments

from moe_ft import compat, ranks
from moe_ft.callbacks.anchor import AnchorCallback
from moe_ft.callbacks.base import MoECallback
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.example import Example
from moe_ft.first_rank import on_first_rank
from moe_ft.overlay.config import CONFIG_FILE, WEIGHTS_FILE
from moe_ft.overlay.model import overlay_model_of
from moe_ft.ownership import OwnFiles
from moe_ft.progress import say
from moe_ft.report.schema import BestStep, Budget
from moe_ft.retention.teacher import Teacher

BUDGET_FOLDER = "within_budget"
_CHECKS = 12
_AIM = 0.7  # of the budget, so that most checks land inside it
_MAX_CHANGE = 3.0
_WEIGHT_RANGE = (0.05, 100.0)


class ForgettingBudgetCallback(MoECallback):
    """Steers the anchor's weight by the KL on held-out replay, and ends on the best overlay within `max_kl`.

    Best means the lowest loss on `probe`, a fixed sample of the training data.
    """

    kept = ("best", "closest")

    def __init__(self, max_kl: float, anchor: AnchorCallback, held_out: Teacher, probe: Sequence[Example]) -> None:
        self.max_kl, self.anchor, self.held_out, self.probe = max_kl, anchor, held_out, probe

    def start(self) -> None:
        wrapped = overlay_model_of(self.model)
        if wrapped is None:
            raise UserError("A forgetting budget goes back to an earlier overlay, so it needs a model from MoEAdapter.")
        self.wrapped, self.student = wrapped, Runner(self.model)
        self.base_loss = Runner.base_of(self.model).mean_loss(self.probe)
        self.best: BestStep | None = None
        self.closest: float | None = None
        self.latest: dict[str, float] = {}
        run = Path(str(self.args.output_dir))
        self.folder, self.files = run / BUDGET_FOLDER, OwnFiles(run)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step % max(state.max_steps // _CHECKS, 1) and state.global_step < state.max_steps:
            return
        kl = self.held_out.mean_divergence(self.student)
        # KL falls more slowly than the weight rises, so the weight answers to the square of the miss.
        change = min(max((kl / (_AIM * self.max_kl)) ** 2, 1 / _MAX_CHANGE**0.5), _MAX_CHANGE)
        self.anchor.weight = min(max(self.anchor.weight * change, _WEIGHT_RANGE[0]), _WEIGHT_RANGE[1])
        self.closest = kl if self.closest is None else min(kl, self.closest)
        self.latest, control.should_log = {"forgetting/held_out_replay": kl}, True
        if kl <= self.max_kl:
            loss = self.student.mean_loss(self.probe)
            if loss < (self.best["loss"] if self.best else 0.99 * self.base_loss):
                self.best = {"step": state.global_step, "kl": kl, "loss": loss}
                self._claim(state.global_step)
                self.wrapped.overlay.save(self.folder / str(state.global_step))
                self._drop_outdated()

    @on_first_rank
    def _claim(self, step: int) -> None:
        self.files.claim(f"{BUDGET_FOLDER}/{step}/{name}" for name in (CONFIG_FILE, WEIGHTS_FILE))

    @on_first_rank
    def _drop_outdated(self) -> None:
        """Keep the best, and the one that the latest checkpoint will come back to."""
        checkpointed = compat.callback_states(self.state).get(self.state_key, {}).get("best")
        needed = {best["step"] for best in (self.best, checkpointed) if best}
        saved = {int(Path(name).parent.name) for name in self.files.names(BUDGET_FOLDER)}
        for step in saved - needed:
            if step < self.state.global_step:
                self.files.remove(f"{BUDGET_FOLDER}/{step}")

    def figures(self) -> dict[str, float]:
        latest, self.latest = self.latest, {}
        return latest

    @property
    def outcome(self) -> Budget:
        best: BestStep = self.best or {}
        return {"max_kl": self.max_kl, "met": self.best is not None, "lowest_kl": self.closest, **best}

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        super().on_train_end(args, state, control)
        if self.closest is None:
            return
        if self.best:
            ranks.barrier()
            self.wrapped.load_adapter(self.folder / str(self.best["step"]))
            say(f"Kept step {self.best['step']}, with forgetting of {self.best['kl']:.3g} (budget {self.max_kl}).")
        else:
            say(
                f"No checkpoint that learned something stayed within --max_forgetting {self.max_kl} (the lowest was "
                f"{self.closest:.3g}). The run keeps its last step. Raise the budget or lower --learning_rate."
            )
