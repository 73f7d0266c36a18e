"""Holds a model to its base's predictions on replay."""

import numpy as np
import torch
from torch import Tensor
from transformers import TrainerControl, TrainerState, TrainingArguments

from moe_ft import ranks
from moe_ft.callbacks.base import MoECallback
from moe_ft.callbacks.own_replay import base_runner, own_replay
from moe_ft.data.sources import Source
from moe_ft.engine.runner import Runner
from moe_ft.retention.job import MIN_PASS_TOKENS, Job
from moe_ft.retention.schedule import Schedule
from moe_ft.retention.teacher import Teacher
from moe_ft.settings import RetentionSettings

_MOST_MORE_TOKENS = 4
_TOKENS_PER_STEP = 256  # on replay that is given


def teacher_for(callback: MoECallback, source: Teacher | Source, title: str) -> Teacher:
    """The base's view of data of any kind. A Teacher stays as it is."""
    if isinstance(source, Teacher):
        return source
    return Teacher.record(base_runner(callback), callback.load(source), title)


class AnchorCallback(MoECallback):
    """Adds `weight` times KL(base || model) on about `tokens_per_step` replay tokens to each step's gradient.

    By default the base writes the replay, and the amount follows the run, as in MoETrainer.
    """

    kept = ("weight", "drift")
    tallies = ("totals",)
    retains = True

    def __init__(
        self,
        replay: Teacher | Source | None = None,
        weight: float = RetentionSettings.anchor_weight,
        tokens_per_step: float | None = None,
    ) -> None:
        self.replay, self.weight, self._asked_tokens = replay, weight, tokens_per_step
        self._first_weight = weight

    @classmethod
    def for_job(cls, job: Job, teacher: Teacher, weight: float) -> "AnchorCallback":
        return cls(teacher, weight, max(job.anchor_tokens / job.steps, 1))

    def start(self) -> None:
        usual = self
        if self.replay is None:
            job, readings = own_replay(self)
            usual = self.for_job(job, readings.anchor, self.weight)
        assert usual.replay is not None
        self.teacher = teacher_for(self, usual.replay, "Reading replay")
        self.tokens_per_step = self._asked_tokens or usual._asked_tokens or _TOKENS_PER_STEP
        self.student = Runner(self.model)
        self.period = max(round(MIN_PASS_TOKENS / self.tokens_per_step), 1)
        self.schedule = Schedule(self.teacher.examples)
        self.drift: dict[str, float] = {}
        self.unread: tuple[list[int], Tensor] | None = None
        self.totals = torch.zeros(2, device=self.device)

    def _note_drift(self) -> None:
        """A step after it was measured, so that reading it does not stall the device."""
        if self.unread:
            (chosen, sums), self.unread = self.unread, None
            counts = [self.teacher.examples[place].label_count for place in chosen]
            readings = ranks.summed(sums).cpu() / torch.tensor(counts)
            self.schedule.note(self.drift, dict(zip(chosen, readings.tolist(), strict=True)))

    def store_state(self) -> None:
        self._note_drift()
        super().store_state()

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step % self.period:
            return
        self._note_drift()
        rng = np.random.default_rng([args.seed, state.global_step])
        # A weight that a budget has raised only helps as far as the sample is large enough to point the right way.
        more = np.clip((self.weight / self._first_weight) ** 0.5, 1, _MOST_MORE_TOKENS) if self._first_weight else 1
        chosen = self.schedule.draw(self.drift, more * self.tokens_per_step * self.period, rng)
        labels = sum(self.teacher.examples[place].label_count for place in chosen)
        mine, sums = ranks.my_share(chosen), torch.zeros(len(chosen), device=self.device)
        with self.student.evaluating():
            for batch in self.student.batches([self.teacher.examples[place] for place in mine]):
                divergence, terms = self.teacher.divergence(self.student, mine, batch, stress_starts=True)
                # Gradients are averaged over ranks, and skipped steps are made up for.
                self.scaled(divergence * (self.weight * self.period * ranks.world_size() / labels)).backward()
                for member, own in zip(batch.members, terms.split(batch.label_counts), strict=True):
                    sums[chosen.index(mine[member])] = own.sum()
                self.totals[1] += sum(batch.label_counts)
        self.totals[0] += sums.sum()
        self.unread = chosen, sums

    def figures(self) -> dict[str, float]:
        divergence, tokens = ranks.summed(self.totals).tolist()
        self.totals.zero_()
        return {"anchor/kl": divergence / tokens, "anchor/weight": self.weight} if tokens else {}
