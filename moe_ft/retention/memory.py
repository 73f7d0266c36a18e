"""What one pass of the base model over the replay leaves for the rest of the run."""

from collections import ChainMap
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moe_ft.errors import UserError
from moe_ft.example import Example
from moe_ft.model import ranks
from moe_ft.model.batch import Batch
from moe_ft.model.head import Head
from moe_ft.model.overlay_model import overlay_model_of
from moe_ft.model.runner import Runner
from moe_ft.retention.shield import Damper, capture_dampers
from moe_ft.routing.capture import RouterInputs, capture_router_inputs

_HELD_OUT_SHARE = 0.08
_MAX_HELD_OUT = 64


@dataclass
class Teacher:
    """The base model's final hidden states on some examples, from which its predictions follow without a pass."""

    examples: list[Example]
    states: list[Tensor]
    head: Head

    @classmethod
    def record(cls, base: Runner, examples: Sequence[Example], title: str | None = None) -> "Teacher":
        mine: dict[int, Tensor] = {}
        for batch, hidden, head in base.sweep(examples, title):  # noqa: B007 - every batch has the same head
            if batch.members:
                mine.update(zip(batch.members, map(torch.clone, hidden.cpu().split(batch.label_counts)), strict=True))
        if head.weight.requires_grad:  # a model without an overlay is about to change
            head = replace(head, weight=head.weight.detach().clone())
        states = ChainMap(*ranks.from_all(mine))
        return cls(list(examples), [states[place] for place in range(len(examples))], head)

    def divergence(self, student: Runner, chosen: Sequence[int], batch: Batch) -> Tensor:
        """Summed KL on a batch that was made from the `chosen` examples."""
        hidden, head = student.forward(batch, labelled_only=True)
        if not batch.members:
            return 0 * head.cross_entropy(hidden, batch.targets)
        states = torch.cat([self.states[chosen[member]] for member in batch.members])
        return head.divergence(hidden, self.head, states.to(hidden.device, non_blocking=True))

    def mean_divergence(self, student: Runner) -> float:
        chosen = ranks.my_share(range(len(self.examples)))
        with student.inference():
            batches = student.batches([self.examples[place] for place in chosen])
            total = sum(float(self.divergence(student, chosen, batch)) for batch in batches)
        return sum(ranks.from_all(total)) / sum(example.label_count for example in self.examples)


@dataclass
class Memory:
    anchor: Teacher
    held_out: Teacher  # never trained on: it judges forgetting during training
    router_inputs: dict[int, RouterInputs] = field(default_factory=dict)
    dampers: dict[str, Damper] = field(default_factory=dict)


def remember(model: Any, replay: Sequence[Example], shield: bool = True) -> Memory:
    """Run the base model over the replay, keeping what the overlay's present pieces will need."""
    if len(replay) < 2:
        raise UserError("Fewer than two replay samples are left. Raise --replay_tokens, or pass --replay FILE or none.")
    shuffled = [replay[place] for place in np.random.default_rng(0).permutation(len(replay))]
    held = min(max(round(len(replay) * _HELD_OUT_SHARE), 1), _MAX_HELD_OUT)
    base, wrapped = Runner.base_of(model), overlay_model_of(model)
    memory = Memory(*[Teacher.record(base, shuffled[:held])] * 2)
    tokens = sum(int((batch.uses > 0).sum()) for batch in base.batches(shuffled[held:]))
    with ExitStack() as stack:
        if wrapped and wrapped.overlay.growth:
            memory.router_inputs = stack.enter_context(capture_router_inputs(wrapped, tokens))
            base.state = nullcontext  # the capture has its own way of giving the base's function
        if wrapped and shield and wrapped.overlay.config.lora_rank:
            memory.dampers = stack.enter_context(capture_dampers(wrapped.overlay, tokens))
        memory.anchor = Teacher.record(base, shuffled[held:], "Reading replay")
    return memory
