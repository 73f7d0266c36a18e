"""The new data's own inputs under other requests, answered by the base.

A new task spreads first to whatever looks like its inputs, and no broad sample comes close enough to stop that.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

from moe_ft.data.chat.format import MARK
from moe_ft.data.conversation import Conversation
from moe_ft.data.encoder import Encoder
from moe_ft.example import Example
from moe_ft.retention.answers import opening_symbols
from moe_ft.retention.sampling import (
    KINDS,
    TURN_TOKENS,
    BroadSample,
    Sample,
    answer_in_place,
    answer_to,
    count_of,
    samples_of,
    start_of_an_answer,
    user,
)
from moe_ft.retention.writer import Ask, Writer, prompt_of

_CHARACTERS_A_TOKEN = 4
_OPENER_CHARACTERS = 16
_ASK_TOKENS = 40  # the instruction and the answer
_TEMPLATE_TOKENS = 5  # between a request and its answer
_COMMON_OPENING = 0.3  # of the new answers
_SAME_OPENING_SHARE = 0.5  # on top of the other near samples


def near_samples(writer: Writer, broad: BroadSample, inputs: Sequence[str], tokens: int) -> list[Sample]:
    asks: list[Ask] = []
    budget = tokens * KINDS["near"][0] if count_of("near", tokens) else 0
    for number, (text, instruction) in enumerate(zip(inputs, cycle(broad.instructions))):
        if budget <= 0:
            break
        budget -= _ASK_TOKENS + len(text) / _CHARACTERS_A_TOKEN
        before, after = user(f"{instruction}:", text), user(text, _about_the_above(instruction))
        history = broad.exchanges[number % len(broad.exchanges)] if broad.exchanges and number % 5 == 4 else ()
        asks.append(answer_to("near", number // 2, *history, after if number % 2 else before))
    return samples_of(writer.write(asks, "Answering other requests about the new data", cache=None))


def near_starts(encoder: Encoder, broad: BroadSample, inputs: Sequence[str], tokens: int) -> list[Sample]:
    """Further inputs, each followed by several requests, up to where the answer begins.

    That token decides whether the new task takes over, and the requests share the input's tokens.
    """
    starts: list[Sample] = []
    markup = encoder.answer_markup(enable_thinking=False)
    budget = tokens * KINDS["near"][0] if count_of("near", tokens) and broad.exchanges else 0
    instructions, exchanges = cycle(map(_about_the_above, reversed(broad.instructions))), cycle(broad.exchanges)
    for number, text in enumerate(reversed(inputs)):
        if budget <= 0:
            break
        requests = next(instructions), next(instructions), next(exchanges)[0].content
        budget -= len("".join([text, *requests])) / _CHARACTERS_A_TOKEN + len(requests) * _TEMPLATE_TOKENS
        for request in requests:
            ask = replace(answer_to("near", 0, user(text, request)), opener=markup)
            if (prompt := prompt_of(ask, encoder)) is not None:
                starts.append(start_of_an_answer(prompt, "near", f"input {number}"))
    return starts


def same_opening_samples(writer: Writer, broad: BroadSample, new: Sequence[Example], tokens: int) -> list[Sample]:
    """Other requests, whose answers are made to begin as the new data's do, and go on as the base likes.

    A task whose answers are all JSON would otherwise put its own keys after every opening brace.
    """
    symbols = Counter(opening_symbols(new, writer.encoder))
    openers = [symbol for symbol, count in symbols.items() if symbol and count >= _COMMON_OPENING * symbols.total()]
    count = round(tokens * _SAME_OPENING_SHARE * KINDS["near"][0] / _ASK_TOKENS)
    pairs = zip(range(count), cycle(broad.exchanges), cycle(openers))
    asks = [replace(answer_to("near", 0, exchange[0]), opener=opener) for _, exchange, opener in pairs]
    return samples_of(writer.write(asks, "Writing answers that begin alike", cache=None))


def lookalike_samples(writer: Writer, questions: Sequence[str], tokens: int) -> list[Sample]:
    """Questions on the world at large that begin as those on the documents do, which must keep their old answers."""
    starts = [question.split()[:2] for question in sorted(questions)]
    openers = [" ".join(words if words[-1].islower() else words[:1])[:_OPENER_CHARACTERS] for words in starts]
    drawn = np.random.default_rng(0).choice(openers, round(tokens * KINDS["near"][0] / _ASK_TOKENS))
    asks = [Ask("near", TURN_TOKENS, Conversation((user(MARK),)), str(opener)) for opener in drawn]
    requests = writer.write(asks, "Writing other questions", cache="study")
    answers = [answer_in_place(2 * number, request) for number, request in enumerate(requests)]
    return samples_of(writer.write(answers, "Answering them", cache="study"))


def _about_the_above(instruction: str) -> str:
    return instruction.replace("following", "above").replace("below", "above")
