"""Holds a run within a limit on forgetting."""

from collections.abc import Sequence
from functools import partial

from transformers import TrainerControl, TrainerState, TrainingArguments

from moe_ft import ranks
from moe_ft.callbacks.anchor import AnchorCallback
from moe_ft.callbacks.base import MoECallback
from moe_ft.callbacks.snapshots import BUDGET_FOLDER, Snapshots
from moe_ft.engine.runner import Runner
from moe_ft.example import Example
from moe_ft.progress import say
from moe_ft.report.schema import Budget, Candidate
from moe_ft.retention.teacher import Teacher

_CHECKS = 12
_AIM = 0.7  # of the budget, so that most checks land inside it
_MAX_CHANGE = 3.0
_MOST_WEIGHT = 100.0
_BISECTIONS = 8
_LEARNED = 0.99  # of the loss at the start


class ForgettingBudgetCallback(MoECallback):
    """Raises the anchor's weight by the KL on held-out replay, and ends on the best overlay within `max_kl`.

    That is a step that was within it, or the last step with its update scaled back. Best means the lowest loss on
    `probe`, a fixed sample of the new data. The final choice goes by `final_probe`, if there is a larger one.
    """

    kept = ("best",)

    def __init__(
        self,
        max_kl: float,
        anchor: AnchorCallback,
        held_out: Teacher,
        probe: Sequence[Example],
        final_probe: Sequence[Example] = (),
    ) -> None:
        self.max_kl, self.anchor, self.held_out, self.probe = max_kl, anchor, held_out, probe
        self.final_probe = final_probe or probe
        self.outcome: Budget | None = None

    def start(self) -> None:
        self.snapshots, self.student = Snapshots(self, BUDGET_FOLDER), Runner(self.model)
        self.best: Candidate | None = None
        self.latest: dict[str, float] = {}

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step % max(state.max_steps // _CHECKS, 1) and state.global_step < state.max_steps:
            return
        kl = self.held_out.mean_divergence(self.student)
        # KL falls more slowly than the weight rises, so the weight answers to the square of the miss.
        change = min(max((kl / (_AIM * self.max_kl)) ** 2, 1 / _MAX_CHANGE**0.5), _MAX_CHANGE)
        self.anchor.weight = max(min(self.anchor.weight * change, _MOST_WEIGHT), self.anchor.first_weight)
        self.latest, control.should_log = {"forgetting/held_out_replay": kl}, True
        if kl <= self.max_kl:
            loss = self.student.mean_loss(self.probe)
            if self.best is None or loss < self.best["loss"]:
                self.best = {"step": state.global_step, "kl": kl, "loss": loss}
                self.snapshots.save()

    def figures(self) -> dict[str, float]:
        latest, self.latest = self.latest, {}
        return latest

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        super().on_train_end(args, state, control)
        loss = partial(self.student.mean_loss, self.final_probe)
        unscaled_loss = loss()
        chosen, best = self._scale_back(unscaled_loss), self.best
        has_bound = chosen["scale"] < 1
        if best and best["step"] < state.global_step and self.snapshots.has(best["step"]):
            best_loss = self.snapshots.go_back(best["step"], loss, chosen["loss"])
            chosen = chosen if best_loss is None else {**best, "loss": best_loss}
        first_loss = Runner(self.model, self.snapshots.model.reference.as_teacher).mean_loss(self.final_probe)
        met = chosen["kl"] <= self.max_kl and (chosen["loss"] < _LEARNED * first_loss or not has_bound)
        self.outcome = {**chosen, "max_kl": self.max_kl, "met": met, "unscaled_loss": unscaled_loss}
        scaled = f" at {chosen['scale']:.0%} of its update" if chosen.get("scale", 1) < 1 else ""
        say(
            f"Kept step {chosen['step']}{scaled}, with forgetting of {chosen['kl']:.3g} (budget {self.max_kl}). Its "
            f"loss is {chosen['loss']:.3g}; the last step's was {unscaled_loss:.3g}, and the start's {first_loss:.3g}."
        )

    def _scale_back(self, unscaled_loss: float) -> Candidate:
        """Keep the largest share of the update that is within the budget."""
        scale, kl = 1.0, self.held_out.mean_divergence(self.student)
        if kl > self.max_kl:
            origins = self.snapshots.model.reference.origins()
            ends = [(tensor, origin.cpu(), ranks.whole(tensor.detach()).cpu().clone()) for tensor, origin in origins]

            def divergence_at(share: float) -> float:
                for tensor, origin, trained in ends:
                    ranks.assign(tensor, origin.lerp(trained, share))
                return self.held_out.mean_divergence(self.student)

            scale, too_much = 0.0, 1.0
            for _ in range(_BISECTIONS):
                middle = (scale + too_much) / 2
                scale, too_much = (middle, too_much) if divergence_at(middle) <= self.max_kl else (scale, middle)
            kl = divergence_at(scale)
        loss = self.student.mean_loss(self.final_probe) if scale < 1 else unscaled_loss
        return {"step": self.state.global_step, "kl": kl, "loss": loss, "scale": scale}
