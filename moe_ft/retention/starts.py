"""More places where an answer begins, for the shield and the anchor, at a few tokens each.

A chat task spreads through the first token of other answers, and replay has only one of those for each conversation.
But any text that is cut short and closed as a request gives another, and the cuts of one text share its tokens.
"""

from collections.abc import Sequence

import numpy as np

from moe_ft.data.encoder import Encoder
from moe_ft.example import Example, shared_length
from moe_ft.retention.answers import around_a_request
from moe_ft.retention.sampling import kind_of, start_of_an_answer

_CUT_KINDS = "text", "request", "whole answer", "refusal"  # a cut of a near sample could be the new task itself
_MOST_TEXTS, _MOST_TOKENS, _STEP = 256, 48, 6


def answer_starts(samples: Sequence[Example], encoder: Encoder) -> list[Example]:
    """Prompts, each with one labelled token that stands for any answer."""
    head, tail = map(encoder.tokens.encode, around_a_request(encoder))
    starts: list[Example] = []
    for number, sample in enumerate([sample for sample in samples if kind_of(sample) in _CUT_KINDS][:_MOST_TEXTS]):
        first = shared_length(sample.ids, head)
        words = sample.ids[first : sample.last_answer.start - len(tail)] if sample.has_prompt else sample.ids[first:]
        for length in range(_STEP, min(len(words), _MOST_TOKENS), _STEP):
            starts.append(start_of_an_answer(np.concatenate([head, words[:length], tail]), "cut", f"text {number}"))
    return starts
