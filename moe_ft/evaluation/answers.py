"""Generates answers before and after, and checks what a loss cannot show."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from moe_ft import ranks
from moe_ft.data.encoder import Encoder
from moe_ft.engine.runner import Runner
from moe_ft.example import Example, repeats_itself
from moe_ft.progress import DECODING_WORK, count_work, track
from moe_ft.report.schema import Habits

_ROWS = 16
_PLAIN_PROMPT_TOKENS = 32
_TOOL_CALL = re.compile(r"(?:<\|?tool_call\|?>|\[TOOL_CALLS\]|to=functions\.[^{]*<\|message\|>)\s*")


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


def tool_call_is_valid(text: str) -> bool | None:
    calls = [text[match.end() :] for match in _TOOL_CALL.finditer(text)]
    for call in calls:
        if call.startswith("<function"):  # the XML style
            if "</function>" not in call:
                return False
            continue
        try:
            json.JSONDecoder().raw_decode(re.sub(r"^[\w.-]+\[ARGS\]", "", call))
        except json.JSONDecodeError:
            return False
    return True if calls else None


def generate_answers(runner: Runner, encoder: Encoder, prompts: Sequence[list[int]], limit: int) -> list[Answer]:
    """Greedy answers of up to `limit` tokens. Ranks of a sharded model must all generate the same rows."""
    sharded = ranks.is_sharded(runner.model)
    mine = list(prompts) if sharded else ranks.my_share(prompts)
    stops = encoder.chat.stop_tokens(runner.model.generation_config)
    pad = min(stops, default=0)
    settings = GenerationConfig(
        max_new_tokens=limit,
        do_sample=False,
        repetition_penalty=1.0,
        eos_token_id=sorted(stops) or None,
        pad_token_id=pad,
        use_cache=True,
    )
    generate = cast(Callable[..., Tensor], runner.model.generate)  # every causal LM has it, but not their base class
    longest = max(map(len, mine), default=1)
    at_once = min(max(runner.token_budget // longest, 1), _ROWS)
    answers = []
    for start in track(range(0, len(mine), at_once), "Generating answers", "batches"):
        rows = mine[start : start + at_once]
        width = max(map(len, rows))
        ids = torch.tensor([[pad] * (width - len(row)) + row for row in rows], device=runner.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=runner.device)
        with runner.inference():
            generated = generate(input_ids=ids, attention_mask=mask, generation_config=settings)
        count_work(ids.numel() + generated[:, width:].numel() * DECODING_WORK)
        for tokens in generated[:, width:].tolist():
            end = next((place for place, token in enumerate(tokens) if token in stops), None)
            text = decode(encoder, tokens[:end])
            answers.append(Answer(text, end is not None, repeats_itself(tokens[:end]), tool_call_is_valid(text)))
    return answers if sharded else ranks.join_shares(answers)


def decode(encoder: Encoder, tokens: list[int] | np.ndarray, plain: bool = False) -> str:
    return encoder.tokens.decode(tokens, skip_special_tokens=plain)


def habits(answers: Sequence[Answer]) -> Habits:
    calls = [answer.tool_call_is_valid for answer in answers if answer.tool_call_is_valid is not None]
    return {
        "stops": sum(answer.stopped for answer in answers) / len(answers),
        "repeats": sum(answer.repeats for answer in answers) / len(answers),
        "broken_tool_calls": 1 - sum(calls) / len(calls) if calls else None,
    }
