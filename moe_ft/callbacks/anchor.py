"""Holds a model to its base's predictions on replay."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from transformers import TrainerControl, TrainerState, TrainingArguments

from moe_ft import ranks
from moe_ft.callbacks.base import MoECallback
from moe_ft.callbacks.own_replay import base_runner, own_replay
from moe_ft.data.sources import Source
from moe_ft.engine.runner import Runner
from moe_ft.retention.job import Job
from moe_ft.retention.teacher import Teacher
from moe_ft.settings import RetentionSettings

_MIN_PASS_TOKENS = 192  # below this a pass costs more in reading weights than in arithmetic
_TOKENS_PER_STEP = 256  # on replay that is given


def teacher_for(callback: MoECallback, source: Teacher | Source, title: str) -> Teacher:
    """The base's view of data of any kind. A Teacher stays as it is."""
    if isinstance(source, Teacher):
        return source
    return Teacher.record(base_runner(callback), callback.load(source), title)


@lru_cache(maxsize=4)
def _order(count: int, seed: int, lap: int) -> np.ndarray:
    return np.random.default_rng([seed, lap]).permutation(count)


class AnchorCallback(MoECallback):
    """Adds `weight` times KL(base || model) on about `tokens_per_step` replay tokens to each step's gradient.

    By default the base writes the replay, and the amount follows the run, as in MoETrainer.
    """

    kept = ("weight", "cursor")
    tallies = ("totals",)
    retains = True

    def __init__(
        self,
        replay: Teacher | Source | None = None,
        weight: float = RetentionSettings.anchor_weight,
        tokens_per_step: float | None = None,
    ) -> None:
        self.replay, self.weight, self._asked_tokens = replay, weight, tokens_per_step

    @classmethod
    def for_job(cls, job: Job, teacher: Teacher, weight: float) -> "AnchorCallback":
        is_chat = job.examples.shuffled()[0].has_prompt
        return cls(teacher.favouring(is_chat), weight, max(job.anchor_tokens / job.steps, 1))

    def start(self) -> None:
        usual = self
        if self.replay is None:
            job, readings = own_replay(self)
            usual = self.for_job(job, readings.anchor, self.weight)
        assert usual.replay is not None
        self.teacher = teacher_for(self, usual.replay, "Reading replay")
        self.tokens_per_step = self._asked_tokens or usual._asked_tokens or _TOKENS_PER_STEP
        self.student = Runner(self.model)
        self.period = max(round(_MIN_PASS_TOKENS / self.tokens_per_step), 1)
        self.cursor = 0
        self.totals = torch.zeros(2, device=self.device)

    def _next_examples(self) -> Sequence[int]:
        count, chosen, tokens = len(self.teacher.examples), list[int](), 0
        while tokens < self.tokens_per_step * self.period and len(chosen) < count:
            chosen.append(int(_order(count, self.args.seed, self.cursor // count)[self.cursor % count]))
            tokens += self.teacher.examples[chosen[-1]].label_count
            self.cursor += 1
        return chosen

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step % self.period:
            return
        chosen = self._next_examples()
        labels = sum(self.teacher.examples[place].label_count for place in chosen)
        mine = ranks.my_share(chosen)
        with self.student.evaluating():
            for batch in self.student.batches([self.teacher.examples[place] for place in mine]):
                divergence = self.teacher.divergence(self.student, mine, batch)
                # Gradients are averaged over ranks, and skipped steps are made up for.
                self.scaled(divergence * (self.weight * self.period * ranks.world_size() / labels)).backward()
                self.totals[0] += divergence.detach()
                self.totals[1] += sum(batch.label_counts)

    def figures(self) -> dict[str, float]:
        divergence, tokens = ranks.summed(self.totals).tolist()
        self.totals.zero_()
        return {"anchor/kl": divergence / tokens, "anchor/weight": self.weight} if tokens else {}
