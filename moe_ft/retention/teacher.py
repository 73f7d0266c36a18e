"""A reference model's predictions on some examples, kept so that no later step has to run it."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moe_ft import ranks
from moe_ft.engine.batch import Batch
from moe_ft.engine.hardware import put_on
from moe_ft.engine.head import Head
from moe_ft.engine.runner import Runner
from moe_ft.example import Example

_FIRST_TOKEN_EXTRA = 3.0


def _stress(example: Example) -> Tensor:
    """A weight for each labelled token. An answer's first tokens decide its form, so they count 4, 2.5, 1.75, ..."""
    return torch.from_numpy(1 + example.has_prompt * _FIRST_TOKEN_EXTRA * 0.5**example.answer_offsets)


@dataclass
class Teacher:
    """The reference model's final hidden states on some examples, from which its predictions follow without a pass."""

    examples: list[Example]
    states: list[Tensor]
    head: Head

    @classmethod
    def record(cls, base: Runner, examples: Sequence[Example], title: str | None = None) -> Teacher:
        mine: dict[int, Tensor] = {}
        for batch, hidden, head in base.sweep(examples, title):  # noqa: B007 - every batch has the same head
            if batch.members:
                mine.update(zip(batch.members, map(torch.clone, hidden.cpu().split(batch.label_counts)), strict=True))
        if head.weight.requires_grad:  # a model without an overlay is about to change
            head = replace(head, weight=head.weight.detach().clone())
        states = ChainMap(*ranks.from_all(mine))
        return cls(list(examples), [states[place] for place in range(len(examples))], head)

    def divergence(
        self, chosen: Sequence[int], batch: Batch, hidden: Tensor, head: Head, stress_starts: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Summed KL to a student's `hidden` states, on a batch of `chosen` examples, and each token's term."""
        terms = torch.zeros(len(hidden), device=hidden.device)
        if not batch.members:
            return 0 * head.cross_entropy(hidden, batch.targets), terms[:0]
        places = [chosen[member] for member in batch.members]
        states = put_on(hidden.device, torch.cat([self.states[place] for place in places]))
        weights = None
        if stress_starts:
            weights = put_on(hidden.device, torch.cat([_stress(self.examples[place]) for place in places]).float())
        return head.divergence(hidden, self.head, states, weights, terms), terms

    def mean_divergence(self, student: Runner) -> float:
        chosen, total = ranks.my_share(range(len(self.examples))), 0.0
        with student.inference():
            for batch in student.batches([self.examples[place] for place in chosen]):
                _, terms = self.divergence(chosen, batch, *student.forward(batch, labelled_only=True))
                total += float(terms.clamp(min=0).sum())  # a term that rounding made negative would hide a real one
        return sum(ranks.from_all(total)) / sum(example.label_count for example in self.examples)
