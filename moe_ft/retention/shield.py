"""Keeps low-rank updates in the input directions that the new data uses and ordinary text does not.

An update B A changes a layer's output by B A x. If A x is small on replay, that text is left nearly untouched
whatever B learns, and this costs no pass through the model during training.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_ft.engine.state import running_batch
from moe_ft.example import Example
from moe_ft.retention.lora_pairs import LoraPair
from moe_ft.retention.moments import SecondMoments, main_axes
from moe_ft.retention.token_weights import TokenWeights, aimed_at, uncommon
from moe_ft.routing.capture import CAPTURE_BYTES, Reservoir

MAX_AXES = 512
_AIMED_AXES = 32
_QUERY_OR_KEY = re.compile(r"\.[qk]_proj\.")  # a change in where attention looks disturbs much and teaches little


def held_still(pairs: Sequence[LoraPair], shielded: Collection[str]) -> list[LoraPair]:
    """Those that do not learn behind the shield: queries and keys, and any that cannot be `shielded`.

    Experts' down projections cannot: each has inputs of its own, so nothing would keep them off replay.
    """
    learning = [name for name in shielded if not _QUERY_OR_KEY.search(name)] or shielded
    return [pair for pair in pairs if learning and pair.name not in learning]


class NewInputs(NamedTuple):
    """Of one map, on a sample of the new data without its common tokens."""

    at_labels: Tensor
    anywhere: Tensor


@dataclass
class Damper:
    axes: Tensor  # (inputs, axes), orthonormal
    variances: Tensor  # (axes,), rising

    @classmethod
    def fit(cls, moments: SecondMoments) -> Damper:
        variances, axes = (part.to(moments.sums.device) for part in moments.spectrum())
        keep = min(MAX_AXES, len(axes) // 2)
        return cls(axes[:, -keep:].contiguous(), variances[-keep:].clamp(min=1e-7 * float(variances[-1]) + 1e-20))

    def __call__(self, a: Tensor) -> Tensor:
        """Scale each axis by about the inverse of its variance, relative to the weakest one kept."""
        gains = 2 * self.variances[0] / (self.variances + self.variances[0])
        removed = ((a.to(self.axes) @ self.axes) * (1 - gains)) @ self.axes.T
        return a - removed.to(a)

    def aimed(self, a: Tensor, new: NewInputs, rank: int) -> Tensor:
        """Random rows `a`, turned into the directions where `new` inputs are largest relative to replay."""
        even = self(F.normalize(new.at_labels.to(a), dim=1))  # so that no single token decides a direction
        axes = main_axes(even, max(_AIMED_AXES, 2 * rank))
        directions, mix = self(axes.T), a @ axes

        def gain_on(rows: Tensor) -> Tensor:
            codes = rows @ directions.T
            squares = ((mix @ (codes.T @ codes / len(rows))) * mix).sum(-1, keepdim=True)
            return (squares.clamp(min=0) / rows.square().mean()).sqrt()

        # Directions that are faint at the labels must not be blown up for the other tokens.
        gains = torch.maximum(gain_on(new.at_labels.to(a)), gain_on(new.anywhere.to(a)))
        return mix @ directions / gains.clamp(min=1e-20)


@contextmanager
def _watch_inputs(pairs: Sequence[LoraPair], see: Callable[[str, Tensor], None]) -> Iterator[dict[str, str]]:
    """Weights such as query, key and value read one tensor, which is seen once. Yields whose input each one shares."""
    sources: dict[str, str] = {}
    previous_input, previous_source = None, ""

    def record(name: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        nonlocal previous_input, previous_source
        source = sources.setdefault(name, previous_source if args[0] is previous_input else name)
        previous_input, previous_source = args[0], source
        if source == name:
            see(name, args[0].flatten(0, -2))

    with ExitStack() as stack:
        for pair in pairs:
            if pair.reader:
                stack.enter_context(pair.reader.register_forward_pre_hook(partial(record, pair.name)))
        yield sources


@dataclass
class InputMoments:
    """Of the inputs of low-rank updates on replay."""

    sources: dict[str, str] = field(default_factory=dict)  # for each weight, the first one that reads the same input
    moments: dict[str, SecondMoments] = field(default_factory=dict)  # by source

    @contextmanager
    def adding(self, pairs: Sequence[LoraPair], weights: TokenWeights) -> Iterator[None]:
        """Sweep the base model over the examples of `weights` inside this block."""

        def see(name: str, rows: Tensor) -> None:
            batch = running_batch()
            if len(rows) == len(batch.uses):  # some maps do not read token by token
                rows = rows * weights.of(batch).sqrt()[:, None]
            if name not in self.moments:
                self.moments[name] = SecondMoments.empty(rows.shape[1], rows.device)
            self.moments[name].add(rows)

        with _watch_inputs(pairs, see) as sources:
            yield
        self.sources |= sources

    def pop_dampers(self) -> dict[str, Damper]:
        fitted = {name: Damper.fit(self.moments.pop(name)) for name in list(self.moments)}
        return {name: fitted[source] for name, source in self.sources.items()}


@contextmanager
def capture_lora_inputs(
    pairs: Sequence[LoraPair], examples: Sequence[Example]
) -> Iterator[dict[tuple[str, ...], NewInputs]]:
    """Keyed by the names of the weights that read them."""
    rules, width = (aimed_at, uncommon), sum(pair.a.shape[-1] for pair in pairs if pair.reader)
    capacity = CAPTURE_BYTES // (4 * len(rules) * max(width, 1))
    weights = [TokenWeights(examples, rule) for rule in rules]
    expected = [sum(int(rule(example, 0).sum()) for example in examples) for rule in rules]
    stores = defaultdict[str, list[Reservoir]](lambda: [Reservoir(capacity, tokens) for tokens in expected])

    def see(name: str, rows: Tensor) -> None:
        batch = running_batch()
        for store, own in zip(stores[name], weights, strict=True):
            is_by_token = len(rows) == len(batch.uses)
            store.add((rows.repeat_interleave(own.of(batch).long(), dim=0) if is_by_token else rows).float())

    captured: dict[tuple[str, ...], NewInputs] = {}
    with _watch_inputs(pairs, see) as sources:
        yield captured
    for source, own in stores.items():
        captured[tuple(name for name in sources if sources[name] == source)] = NewInputs(*map(Reservoir.pop, own))
