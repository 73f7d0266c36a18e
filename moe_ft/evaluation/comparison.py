"""Runs a base and a tuned model over the same examples, and keeps what every figure in a report is made from."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from moe_ft import ranks
from moe_ft.anatomy.growth import Growth, expert_groups
from moe_ft.anatomy.layers import MoELayer, find_layers, has_experts
from moe_ft.engine.batch import Batch
from moe_ft.engine.head import Head, kl_per_token
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.example import Example, shared_length
from moe_ft.progress import track
from moe_ft.routing.tap import tap_router
from moe_ft.routing.usage import count_picks, entropy, watch_routing

TOKEN_FIGURES = (
    "nll_before",
    "nll_after",
    "kl",
    "agrees",
    "right_before",
    "right_after",
    "overlap",
    "entropy",
    "effective",
)


@dataclass
class Pass:
    """One model's view of a batch. Routing tensors are stacked over layers."""

    hidden: Tensor
    head: Head
    picks: Tensor | None = None  # (layers, nodes, top_k)
    usage: Tensor | None = None  # (layers, experts)
    entropy: Tensor | None = None  # (nodes,) of the router's softmax, averaged over layers
    effective: Tensor | None = None  # (nodes,) the number of equal weights with the same entropy as the chosen ones


def run_pass(runner: Runner, batch: Batch) -> Pass:
    layers = find_layers(runner.model) if has_experts(runner.model) else []
    entropies: dict[int, Tensor] = {}

    def note(layer: MoELayer, _: Tensor, logits: Tensor) -> Tensor:
        entropies[layer.index] = entropy(logits.float().softmax(-1))
        return logits

    with runner.inference(), watch_routing(layers) as latest, ExitStack() as stack:
        for layer in layers:
            tap_router(stack, layer, partial(note, layer))
        result = Pass(*runner.forward(batch))
    if layers:
        routed = [latest[layer.index] for layer in layers]
        result.picks = torch.stack([r.picks for r in routed])
        result.usage = torch.stack([count_picks(r.picks, r.weights, batch.uses, layers[0].width) for r in routed])
        result.entropy = torch.stack(list(entropies.values())).mean(0)
        result.effective = torch.stack([entropy(r.weights.float()).exp() for r in routed]).mean(0)
    return result


@dataclass
class Comparison:
    examples: Sequence[Example]
    tokens: list[np.ndarray]  # for each example, (labelled tokens, TOKEN_FIGURES)
    routing: dict[str, Tensor]  # totals: usage_before, usage_after (layers, experts); kept, plugin_tokens (layers,)

    def per_token(self, figure: str) -> np.ndarray:
        return np.concatenate([values[:, TOKEN_FIGURES.index(figure)] for values in self.tokens])

    def per_example(self, figure: str) -> np.ndarray:
        """Summed over each example's labelled tokens."""
        return np.array([values[:, TOKEN_FIGURES.index(figure)].sum(dtype=np.float64) for values in self.tokens])

    def at_answer_starts(self, figure: str, markup: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each example, the sum over its answers' first tokens after any `markup`, and how many answers it has."""
        starts = [_answer_starts(example, markup) for example in self.examples]
        column = TOKEN_FIGURES.index(figure)
        sums = [values[own, column].sum() for values, own in zip(self.tokens, starts, strict=True)]
        return np.array(sums, np.float64), np.array([len(own) for own in starts])

    def part(self, places: Sequence[int]) -> Comparison:
        """Some of the examples, without the routing totals."""
        return Comparison([self.examples[place] for place in places], [self.tokens[place] for place in places], {})

    @property
    def counts(self) -> np.ndarray:
        return np.array([len(values) for values in self.tokens])

    def mean(self, figure: str) -> float:
        return float(self.per_example(figure).sum() / self.counts.sum())


def _answer_starts(example: Example, markup: np.ndarray) -> list[int]:
    """Places among its labelled tokens."""
    labels, starts = example.ids[example.labelled], np.flatnonzero(example.answer_offsets == 0).tolist()
    answers = pairwise([*starts, len(labels)]) if example.has_prompt else ()
    return [start + shared_length(labels[start : end - 1], markup) for start, end in answers]


def compare(
    base: Runner,
    tuned: Runner,
    examples: Sequence[Example],
    title: str | None = None,
    each: Callable[[Batch], None] | None = None,
) -> Comparison:
    """`each` is called after both models have run a batch."""
    mine = ranks.my_share(examples)
    tokens: dict[int, np.ndarray] = {}
    routing: dict[str, Tensor] = {}
    numbering = _shared_numbering(base, tuned)
    batcher = tuned if base.traits.packs else base  # batches are packed only if both models can take that
    for batch in track(batcher.batches(mine), title, "batches"):
        before = run_pass(base, batch)
        after = before if tuned is base else run_pass(tuned, batch)
        if not batch.members:
            continue
        if each:
            each(batch)
        totals, overlap = _routing_totals(before, after, batch, numbering)
        routing = {name: routing.get(name, 0) + value.cpu() for name, value in totals.items()}
        unknown = torch.full_like(batch.uses, torch.nan, dtype=torch.float32)
        by_node = [unknown if value is None else value for value in (overlap, after.entropy, after.effective)]
        table = torch.cat([_predictions(before, after, batch.targets), torch.stack(by_node, 1)[batch.predictors]], 1)
        for member, values in zip(batch.members, table.cpu().split(batch.label_counts), strict=True):
            tokens[member] = values.numpy()
    totals = {}
    for part in ranks.from_all(routing):
        for name, value in part.items():
            totals[name] = totals.get(name, 0) + value
    return Comparison(examples, ranks.join_shares([tokens[place] for place in range(len(mine))]), totals)


@torch.no_grad()
def _predictions(before: Pass, after: Pass, targets: Tensor) -> Tensor:
    if len(before.head.weight) != len(after.head.weight):
        raise UserError("The two models have different vocabularies, so their predictions cannot be compared.")
    chunks = []
    for rows in before.head.chunks(len(targets)):
        old = before.head.log_probs(before.hidden[rows])
        new = old if after is before else after.head.log_probs(after.hidden[rows])
        target, old_best, new_best = targets[rows], old.max(1).indices, new.max(1).indices
        losses = [-log_probs.gather(1, target[:, None])[:, 0] for log_probs in (old, new)]
        hits = old_best == new_best, old_best == target, new_best == target
        chunks.append(torch.stack([*losses, kl_per_token(old, new).clamp(min=0), *hits], 1))
    return torch.cat(chunks)


class _Numbering(NamedTuple):
    order: Tensor  # the base's number for each of the tuned model's experts
    old_count: int


def _shared_numbering(base: Runner, tuned: Runner) -> _Numbering | None:
    """None if the two models' experts do not correspond."""
    if not (has_experts(base.model) and has_experts(tuned.model)):
        return None
    old, new = find_layers(base.model), find_layers(tuned.model)
    if len(old) != len(new) or new[0].width < old[0].num_experts or old[0].top_k != new[0].top_k:
        return None
    # An overlay already numbers its experts last. An export interleaves them where routing is grouped.
    groups = expert_groups(tuned.model.config) if new[0].columns is None else 1
    order = Growth(old[0].num_experts, new[0].width, groups, [], {}, {}).order
    return _Numbering(torch.tensor(order, device=tuned.device), old[0].num_experts)


def _routing_totals(
    before: Pass, after: Pass, batch: Batch, numbering: _Numbering | None
) -> tuple[dict[str, Tensor], Tensor | None]:
    usage = {"usage_before": before.usage, "usage_after": after.usage}
    totals = {name: counts for name, counts in usage.items() if counts is not None}
    if numbering is None or before.picks is None or after.picks is None:
        return totals, None
    order, old_count = numbering
    picks = order[after.picks]
    kept = (before.picks[..., None] == picks[..., None, :]).any(-1).float().mean(-1)  # (layers, nodes)
    totals["usage_after"] = totals["usage_after"][:, order.argsort()]
    totals["kept"] = (kept * batch.uses).sum(1)
    if len(order) > old_count:
        totals["plugin_tokens"] = ((picks >= old_count).any(-1) * batch.uses).sum(1).float()
    return totals, kept.mean(0)


def rounding_floor(base: Runner, examples: Sequence[Example]) -> float:
    """The KL between two runs of the base whose embeddings differ by one rounding."""

    def nudge(_: nn.Module, __: object, embeddings: Tensor) -> Tensor:
        signs = 1 - 2 * (torch.arange(embeddings.shape[-1], device=embeddings.device) % 2)
        return torch.addcmul(embeddings, embeddings, signs.to(embeddings), value=torch.finfo(embeddings.dtype).eps / 2)

    total = 0.0
    with base.inference():
        for batch in base.batches(examples):
            exact, head = base.forward(batch)
            with base.model.get_input_embeddings().register_forward_hook(nudge):
                total += float(head.divergence(base.forward(batch)[0], head, exact))
    return max(total / sum(example.label_count for example in examples), 0.0)
