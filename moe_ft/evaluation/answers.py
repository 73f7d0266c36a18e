"""Generates answers before and after, and checks what a loss cannot show."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moe_ft.data.encoder import Encoder
from moe_ft.data.tool_calls import tool_call_is_valid
from moe_ft.engine.generation import Request, generate
from moe_ft.engine.runner import Runner
from moe_ft.example import Example, repeats_itself
from moe_ft.report.schema import Habits

_PLAIN_PROMPT_TOKENS = 32


@dataclass
class Answer:
    text: str
    stopped: bool
    repeats: bool
    tool_call_is_valid: bool | None  # None if it made no call


def split_example(example: Example) -> tuple[list[int], list[int]]:
    """The prompt and the reference. Plain text is continued from its first half."""
    if example.has_prompt:
        answer = example.last_answer
        return example.ids[: answer.start].tolist(), example.ids[answer].tolist()
    middle = min(len(example) // 2, _PLAIN_PROMPT_TOKENS)
    return example.ids[:middle].tolist(), example.ids[middle:].tolist()


def generate_answers(
    runner: Runner, encoder: Encoder, prompts: Sequence[Sequence[int]], limits: int | Sequence[int]
) -> list[Answer]:
    """Greedy answers of up to `limits` tokens, which is one number or one for each."""
    stops = encoder.chat.stop_tokens(runner.model.generation_config)
    each = np.broadcast_to(limits, len(prompts))
    requests = [Request(np.asarray(prompt), int(limit), stops) for prompt, limit in zip(prompts, each, strict=True)]
    answers = []
    for tokens in generate(runner, requests, len(encoder.tokenizer), "Generating answers"):
        stopped = tokens[-1] in stops
        words = tokens[:-1] if stopped else tokens
        text = decode(encoder, words)
        answers.append(Answer(text, stopped, repeats_itself(words), tool_call_is_valid(text)))
    return answers


def decode(encoder: Encoder, tokens: list[int] | np.ndarray, plain: bool = False) -> str:
    return encoder.tokens.decode(tokens, skip_special_tokens=plain)


def habits(answers: Sequence[Answer]) -> Habits:
    calls = [answer.tool_call_is_valid for answer in answers if answer.tool_call_is_valid is not None]
    return {
        "stops": sum(answer.stopped for answer in answers) / len(answers),
        "repeats": sum(answer.repeats for answer in answers) / len(answers),
        "broken_tool_calls": 1 - sum(calls) / len(calls) if calls else None,
    }
