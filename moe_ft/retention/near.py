"""The new data's own inputs under other requests, answered by the base.

A new task spreads first to whatever looks like its inputs, and no broad sample comes close enough to stop that.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

from moe_ft.data.chat.format import MARK
from moe_ft.data.conversation import Conversation
from moe_ft.data.inputs import Request
from moe_ft.retention.sampling import (
    KINDS,
    TURN_TOKENS,
    BroadSample,
    Sample,
    answer_in_place,
    answer_to,
    count_of,
    samples_of,
    user,
)
from moe_ft.retention.writer import Ask, Writer

_CHARACTERS_A_TOKEN = 4
_OPENER_CHARACTERS = 16
_ANSWER_TOKENS = 12  # a task takes an answer over at its start
_ASK_TOKENS = 30  # a question and its answer
_MOST_WORDING = 200  # characters
_WORD = re.compile(r"[^\W\d_]{3,}")


def near_samples(writer: Writer, broad: BroadSample, requests: Sequence[Request], tokens: int) -> list[Sample]:
    asks: list[Ask] = []
    budget = tokens * KINDS["near"][0] if count_of("near", tokens) else 0
    words, rng = sorted(set(_WORD.findall(" ".join(broad.instructions).lower()))), np.random.default_rng(0)
    for number, (request, instruction) in enumerate(zip(requests, cycle(broad.instructions))):
        if budget <= 0:
            break
        if number % 3 == 2 and words and (request.before or request.after):
            before, after = (
                _in_other_words(part[:_MOST_WORDING], words, rng) for part in (request.before, request.after)
            )
            turn = user(before + request.text + after)
        else:
            turn = (
                user(request.text, _about_the_above(instruction))
                if number % 2
                else user(f"{instruction}:", request.text)
            )
        history = broad.exchanges[number % len(broad.exchanges)] if broad.exchanges and number % 5 == 4 else ()
        asks.append(replace(answer_to("near", number // 2, *history, turn), limit=_ANSWER_TOKENS))
        budget -= _ANSWER_TOKENS + len(turn.content) / _CHARACTERS_A_TOKEN
    return samples_of(writer.write(asks, "Answering other requests about the new data", cache=None))


def _in_other_words(wording: str, words: Sequence[str], rng: np.random.Generator) -> str:
    """The task's layout and punctuation alone must not set it off."""

    def another(word: re.Match[str]) -> str:
        chosen = str(rng.choice(words))
        return chosen.capitalize() if word[0][0].isupper() else chosen

    return _WORD.sub(another, wording)


def lookalike_samples(writer: Writer, questions: Sequence[str], tokens: int) -> list[Sample]:
    """Questions on the world at large that begin as those on the documents do, which must keep their old answers."""
    starts = [question.split()[:2] for question in sorted(questions)]
    openers = [" ".join(words if words[-1].islower() else words[:1])[:_OPENER_CHARACTERS] for words in starts]
    drawn = np.random.default_rng(0).choice(openers, round(tokens * KINDS["near"][0] / _ASK_TOKENS))
    asks = [Ask("near", TURN_TOKENS, Conversation((user(MARK),)), str(opener)) for opener in drawn]
    requests = writer.write(asks, "Writing other questions", cache="study")
    answers = [replace(answer_in_place(0, request), limit=_ANSWER_TOKENS) for request in requests]
    return samples_of(writer.write(answers, "Answering them", cache="study"))


def _about_the_above(instruction: str) -> str:
    return instruction.replace("following", "above").replace("below", "above")
