"""Holds a model to its base's predictions on replay."""

import numpy as np
import torch
from torch import Tensor
from transformers import TrainerControl, TrainerState, TrainingArguments

from moe_ft import ranks
from moe_ft.callbacks.base import MoECallback
from moe_ft.callbacks.own_replay import base_runner, own_replay
from moe_ft.data.sources import Source
from moe_ft.engine.batch import Batch
from moe_ft.engine.hardware import put_on
from moe_ft.engine.head import Head
from moe_ft.engine.runner import Runner
from moe_ft.retention.job import MIN_PASS_TOKENS, Job
from moe_ft.retention.sampling import size_of
from moe_ft.retention.schedule import Schedule
from moe_ft.retention.teacher import Teacher
from moe_ft.settings import ANCHOR_WEIGHT

_MOST_MORE_TOKENS = 4
_TOKENS_PER_STEP = 256  # on replay that is given


def teacher_for(callback: MoECallback, source: Teacher | Source, title: str) -> Teacher:
    """The base's view of data of any kind. A Teacher stays as it is."""
    if isinstance(source, Teacher):
        return source
    return Teacher.record(base_runner(callback), callback.load(source), title)


class Draw:
    """The replay of one step. `examples` are this rank's."""

    def __init__(self, teacher: Teacher, chosen: list[int], weight: float, device: torch.device) -> None:
        self.teacher, self.chosen, self.mine = teacher, chosen, ranks.my_share(chosen)
        self.examples = [teacher.examples[place] for place in self.mine]
        self.sizes = [size_of(teacher.examples[place]) for place in chosen]
        self.token_weight = weight * ranks.world_size() / sum(self.sizes)  # ranks' gradients are averaged
        self.sums = torch.zeros(len(chosen), device=device)  # of each sample's KL

    def loss(self, batch: Batch, hidden: Tensor, head: Head) -> Tensor:
        """On a batch of its examples."""
        divergence, terms = self.teacher.divergence(self.mine, batch, hidden, head, stress_starts=True)
        places = np.array([self.chosen.index(self.mine[member]) for member in batch.members], int)
        self.sums.index_add_(0, put_on(terms.device, places.repeat(batch.label_counts)), terms)
        return divergence * self.token_weight


class AnchorCallback(MoECallback):
    """Adds `weight` times KL(base || model) on about `tokens_per_step` replay tokens to each step's gradient.

    By default the base writes the replay, and the amount follows the run, as in MoETrainer.
    """

    kept = ("weight", "drift")
    tallies = ("totals",)
    retains = True
    joins_training_pass = False  # set by a trainer that calls `take_draw`, and so spares the anchor a pass of its own

    def __init__(
        self,
        replay: Teacher | Source | None = None,
        weight: float = ANCHOR_WEIGHT,
        tokens_per_step: float | None = None,
    ) -> None:
        self.replay, self.weight, self._asked_tokens = replay, weight, tokens_per_step
        self.first_weight = weight

    @classmethod
    def for_job(cls, job: Job, teacher: Teacher, weight: float) -> AnchorCallback:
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
        self.waiting: Draw | None = None
        self.unread: Draw | None = None
        self.totals = torch.zeros(2, device=self.device)

    def _note_drift(self) -> None:
        """A step after it was measured, so that reading it does not stall the device."""
        if self.unread:
            draw, self.unread = self.unread, None
            readings = ranks.summed(draw.sums).cpu() / torch.tensor(draw.sizes)
            self.schedule.note(self.drift, dict(zip(draw.chosen, readings.tolist(), strict=True)))

    def store_state(self) -> None:
        self._note_drift()
        super().store_state()

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step % self.period:
            return
        self._note_drift()
        rng = np.random.default_rng([args.seed, state.global_step])
        # A weight that a budget has raised only helps as far as the sample is large enough to point the right way.
        more = np.clip((self.weight / self.first_weight) ** 0.5, 1, _MOST_MORE_TOKENS) if self.first_weight else 1
        chosen = self.schedule.draw(self.drift, more * self.tokens_per_step * self.period, rng)
        self.unread = draw = Draw(self.teacher, chosen, self.weight * self.period, self.device)  # for skipped steps too
        if self.joins_training_pass:
            self.waiting = draw
            return
        with self.student.evaluating(), self.student.packing():
            for batch in self.student.batches(draw.examples):
                self.scaled(draw.loss(batch, *self.student.forward(batch, labelled_only=True))).backward()

    def take_draw(self) -> Draw | None:
        """This step's, once."""
        draw, self.waiting = self.waiting, None
        return draw

    def on_optimizer_step(self, *_: object, **__: object) -> None:
        if self.unread and self.state.global_step % self.period == 0:
            self.totals[0] += self.unread.sums.sum()
            self.totals[1] += sum(map(size_of, self.unread.examples))

    def figures(self) -> dict[str, float]:
        divergence, tokens = ranks.summed(self.totals).tolist()
        self.totals.zero_()
        return {"anchor/kl": divergence / tokens, "anchor/weight": self.weight} if tokens else {}
