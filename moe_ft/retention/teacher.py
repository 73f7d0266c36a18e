"""A reference model's predictions on some examples, kept so that no later step has to run it."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moe_ft import ranks
from moe_ft.engine.batch import Batch
from moe_ft.engine.head import Head
from moe_ft.engine.runner import Runner
from moe_ft.example import Example

_START_TOKENS, _START_REPEATS = 48, 3


@dataclass
class Teacher:
    """The reference model's final hidden states on some examples, from which its predictions follow without a pass."""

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
