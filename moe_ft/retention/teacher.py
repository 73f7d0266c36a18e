"""What one pass of the base model over the replay leaves for the rest of the run."""

from collections import ChainMap
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moe_ft import ranks
from moe_ft.engine.batch import Batch
from moe_ft.engine.head import Head
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.example import Example
from moe_ft.overlay.model import overlay_model_of
from moe_ft.retention.shield import Damper, capture_lora_inputs
from moe_ft.routing.capture import RouterInputs, capture_router_inputs

_HELD_OUT_SHARE = 0.08
_MAX_HELD_OUT = 64
_START_TOKENS, _START_REPEATS = 48, 3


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

    def favouring(self, conversations: bool) -> "Teacher":
        """With the starts of samples of one form repeated, since a new habit shows first where an answer begins."""
        examples, states = list(self.examples), list(self.states)
        for example, own in zip(self.examples, self.states, strict=True):
            if example.has_prompt == conversations:
                examples += [example.opening(_START_TOKENS)] * _START_REPEATS
                states += [own[:_START_TOKENS]] * _START_REPEATS
        return Teacher(examples, states, self.head)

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


def remember(model: Any, replay: Sequence[Example]) -> Memory:
    """Run the base model over the replay, keeping what the overlay's present pieces will need."""
    if len(replay) < 2:
        raise UserError("Fewer than two replay samples are left. Raise --replay_tokens, or pass --replay FILE or none.")
    shuffled = [replay[place] for place in np.random.default_rng(0).permutation(len(replay))]
    held = min(max(round(len(replay) * _HELD_OUT_SHARE), 1), _MAX_HELD_OUT)
    base, wrapped = Runner.base_of(model), overlay_model_of(model)
    held_out, router_inputs = Teacher.record(base, shuffled[:held]), dict[int, RouterInputs]()
    tokens = sum(int((batch.uses > 0).sum()) for batch in base.batches(shuffled[held:]))
    lora_inputs: dict[tuple[str, ...], Tensor] = {}
    with ExitStack() as stack:
        if wrapped and wrapped.overlay.growth:
            router_inputs = stack.enter_context(capture_router_inputs(wrapped, tokens))
            base.state = nullcontext  # the capture has its own way of giving the base's function
        if wrapped and wrapped.overlay.config.lora_rank:
            lora_inputs = stack.enter_context(capture_lora_inputs(wrapped.overlay, tokens))
        anchor = Teacher.record(base, shuffled[held:], "Reading replay")
    memory = Memory(anchor, held_out, router_inputs)
    for names in list(lora_inputs):
        memory.dampers |= dict.fromkeys(names, Damper.fit(lora_inputs.pop(names).to(base.device)))
    return memory
