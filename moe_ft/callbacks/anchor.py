"""Holds a model to its base's predictions on replay."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from moe_ft import ranks
from moe_ft.callbacks.base import MoECallback
from moe_ft.data.encoder import Encoder
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.overlay.model import identity_of
from moe_ft.retention.replay import MIN_TOKENS
from moe_ft.retention.sampling import sample_replay
from moe_ft.retention.teacher import Teacher

DEFAULT_WEIGHT = 4.0
_MIN_PASS_TOKENS = 192  # below this a pass costs more in reading weights than in arithmetic


def teacher_for(callback: MoECallback, source: Any, title: str) -> Teacher:
    """The base's view of `source`: a Teacher as it is, data of any kind, or None for self-written samples."""
    if isinstance(source, Teacher):
        return source
    if callback.state.global_step and not hasattr(callback.model, "disable_adapter"):
        raise UserError(
            f"{type(callback).__name__} cannot recover the base model from a resumed full fine-tune. "
            "Pass it `Teacher.record(Runner(model), examples)`, made before the checkpoint loads."
        )
    base, encoder = Runner.base_of(callback.model), Encoder(callback.tokenizer)
    examples = (
        sample_replay(base, encoder, MIN_TOKENS, identity_of(callback.model))
        if source is None
        else encoder.load(source)
    )
    return Teacher.record(base, examples, title)


@lru_cache(maxsize=4)
def _order(count: int, seed: int, lap: int) -> np.ndarray:
    return np.random.default_rng([seed, lap]).permutation(count)


class AnchorCallback(MoECallback):
    """Adds `weight` times KL(base || model) on about `tokens_per_step` replay tokens to each step's gradient."""

    kept = ("weight", "cursor")
    tallies = ("totals",)

    def __init__(self, replay: Any = None, weight: float = DEFAULT_WEIGHT, tokens_per_step: float = 256) -> None:
        self.replay, self.weight, self.tokens_per_step = replay, weight, tokens_per_step

    def start(self) -> None:
        self.teacher = teacher_for(self, self.replay, "Reading replay")
        self.student = Runner(self.model, getattr(self.args, "token_budget", None))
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

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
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
