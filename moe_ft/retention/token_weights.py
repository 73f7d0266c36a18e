"""How much each token of replay counts when the shield is fitted."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moe_ft.engine.batch import Batch
from moe_ft.example import Example, shared_length
from moe_ft.retention.sampling import kind_of, places_by_stem

# Most attention lands on a text's first token, and a shared prefix is in every conversation, so an update that reads
# those would reach all text.
COMMON_WEIGHT, _COMMON_USES = 30.0, 4
# A task's loss acts where answers begin, and those places look alike whatever was asked.
OPENING_WEIGHT, ANSWER_WEIGHT = 30.0, 3.0
LEAD_WEIGHT, _LEAD_TOKENS = 8.0, 4  # the template's tokens between a request and its answer
_AIMED_STEP = 16

Rule = Callable[[Example, int], np.ndarray]  # given the length of the example's common start, a weight for each token


def importance_for(new: Sequence[Example]) -> Rule:
    """Replay counts most where answers begin, and its plain text counts more if the `new` data has some."""
    return partial(_importance, 1.0 if all(example.has_prompt for example in new) else ANSWER_WEIGHT)


def _importance(text_weight: float, example: Example, common: int) -> np.ndarray:
    # Near replay holds the new data's own inputs, which the update must stay free to read.
    weights = np.full(len(example), float(kind_of(example) != "near") if example.has_prompt else text_weight)
    if example.has_prompt:
        predictors = np.flatnonzero(example.labelled) - 1
        weights[max(predictors[0] - _LEAD_TOKENS, 0) : predictors[0]] = LEAD_WEIGHT
        weights[predictors] = ANSWER_WEIGHT + (OPENING_WEIGHT - ANSWER_WEIGHT) * 0.5**example.answer_offsets
    weights[:common] = COMMON_WEIGHT
    return weights


def at_answers(example: Example, common: int) -> np.ndarray:
    """For an answer's start alone, whose request has been counted elsewhere."""
    weights = _importance(0.0, example, 0)
    weights[: max(example.last_answer.start - 1 - _LEAD_TOKENS, 0)] = weights[-1] = 0
    return weights


def uncommon(example: Example, common: int) -> np.ndarray:
    return np.arange(len(example)) >= common


def aimed_at(example: Example, common: int) -> np.ndarray:
    """The tokens that predict a label, and a few others in case those are too few to give LoRA its directions."""
    predicts, is_spare = np.append(example.labelled[1:], False), np.arange(len(example)) % _AIMED_STEP == 0
    return uncommon(example, common) & (predicts | is_spare)


class TokenWeights:
    """An example's common start is its first token, or what it shares with several others in any batch.

    Samples with one stem count as one, or each set of tools would weigh as much as the system prompt.
    """

    def __init__(self, examples: Sequence[Example], rule: Rule) -> None:
        groups = [[examples[place] for place in places] for places in places_by_stem(examples)]
        groups.sort(key=lambda group: group[0].ids.astype(">u4").tobytes())
        ordered = [group[0] for group in groups]
        lengths = np.ones(len(ordered), int)
        for start in range(len(ordered) - _COMMON_USES + 1):
            alike = slice(start, start + _COMMON_USES)
            lengths[alike] = lengths[alike].clip(min=shared_length(ordered[start].ids, ordered[alike][-1].ids))
        self._common = {
            example.ids.tobytes(): length for group, length in zip(groups, lengths, strict=True) for example in group
        }
        self._rule = rule
        self._latest: tuple[Batch, Tensor] | None = None

    def of(self, batch: Batch) -> Tensor:
        """For each node, summed over the examples that run through it."""
        if self._latest is None or self._latest[0] is not batch:
            weights = np.zeros(len(batch.uses), np.float32)
            for example, nodes in zip(batch.examples, batch.nodes, strict=True):
                weights[nodes] += self._rule(example, self._common[example.ids.tobytes()])
            self._latest = batch, torch.from_numpy(weights).to(batch.uses.device)
        return self._latest[1]
