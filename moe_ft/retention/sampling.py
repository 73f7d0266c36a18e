"""Has the base model write its own broad sample of text and conversations."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from itertools import zip_longest
from pathlib import Path

import numpy as np
import torch
import yaml

from moe_ft import ranks
from moe_ft.data.encoder import Encoder
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError, first_line
from moe_ft.example import Example, repeats_itself
from moe_ft.files import json_or_none, write_json
from moe_ft.first_rank import on_first_rank
from moe_ft.progress import DECODING_WORK, count_work, say, track

# Many short samples cover more ground than a few long ones, and answers are lost at their start.
SAMPLE_TOKENS = 80
_MIN_SAMPLE_TOKENS = 8
_USER_TOKENS = 32
_ROWS = {"cpu": 64, "cuda": 256}
_TOP_K = 50
_TEMPERATURE = 0.9
_MARK = "moeftmark"


@dataclass
class _Plan:
    """A batch of samples that share a prefix. A bridge leads from the user's turn to the assistant's."""

    prefix: list[int]
    openers: list[list[int]]
    bridges: list[list[int]]
    seed: int


def cache_folder() -> Path:
    return Path(os.environ.get("MOE_FT_CACHE") or Path.home() / ".cache" / "moe_ft")


def sample_replay(teacher: Runner, encoder: Encoder, tokens: int, identity: str, seed: int = 0) -> list[Example]:
    """About `tokens` sampled tokens. Each batch is cached under the weights' `identity` and its own settings."""
    rows = min(_ROWS.get(teacher.device.type, 64), max(tokens // SAMPLE_TOKENS // 2, 2))
    undated = Encoder(encoder.tokenizer, date="2000-01-01")
    plans = list(_plans(encoder, tokens, rows, seed))
    keys = [repr((identity, SAMPLE_TOKENS, _TEMPERATURE, plan)) for plan in _plans(undated, tokens, rows, seed)]
    paths = [cache_folder() / "replay" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json" for key in keys]
    batches = _read_cache(paths, plans, len(encoder.tokenizer))
    missing = [place for place in range(len(plans)) if place not in batches]
    # Ranks of a sharded model must take each step together, so there they split each batch's rows instead.
    sharded = ranks.is_sharded(teacher.model)
    for start in range(0, len(missing), 1 if sharded else ranks.world_size()):
        places = missing[start : start + (1 if sharded else ranks.world_size())]
        title = f"Sampling replay {start + 1}/{len(missing)}"
        mine = places if sharded else ranks.my_share(places)
        written = ranks.join_shares([_write(teacher, encoder, plans[place], title, sharded) for place in mine])
        for place, samples in zip(places, [_interleaved(written)] if sharded else written, strict=True):
            batches[place] = samples
            _write_cache(paths[place], samples)
    return [
        Example.of(plan.prefix + sample, start=len(plan.prefix))
        for place, plan in enumerate(plans)
        for sample in batches[place]
        if len(sample) >= _MIN_SAMPLE_TOKENS and not repeats_itself(sample)
    ]


@on_first_rank
def _read_cache(paths: list[Path], plans: list[_Plan], vocabulary: int) -> dict[int, list[list[int]]]:
    """The batches that are cached and sound, by their place."""

    def is_sample(sample: object) -> bool:
        return isinstance(sample, list) and all(isinstance(token, int) and 0 <= token < vocabulary for token in sample)

    batches = {}
    for place, (path, plan) in enumerate(zip(paths, plans, strict=True)):
        samples = json_or_none(path)
        if isinstance(samples, list) and len(samples) == len(plan.openers) and all(map(is_sample, samples)):
            batches[place] = samples
        elif path.exists():
            say(f"{path} is damaged, so its replay is sampled again.")
    return batches


@on_first_rank
def _write_cache(path: Path, samples: list[list[int]]) -> None:
    try:
        write_json(path, samples, indent=None)
    except (OSError, UserError) as error:  # read-only, or another run is writing the same batch
        say(f"This replay is not cached: {first_line(error)}")


def _interleaved(shares: list[list[list[int]]]) -> list[list[int]]:
    return [row for rows in zip_longest(*shares) for row in rows if row is not None]


def _plans(encoder: Encoder, tokens: int, rows: int, seed: int) -> Iterator[_Plan]:
    openers = yaml.safe_load((files("moe_ft.retention") / "openers.yaml").read_text(encoding="utf-8"))

    def encode(text: str) -> list[int]:
        return encoder.tokenizer(text, add_special_tokens=False).input_ids

    def plan(
        number: int, texts: list[str], count: int, tools: list[dict[str, object]] | None = None, chat: bool = False
    ) -> _Plan:
        order = np.random.default_rng([seed, number]).permutation(max(count, len(texts)))[:count]
        chosen = [encode(texts[place % len(texts)].rstrip(" ")) for place in order]
        if not chat:
            return _Plan(encoder.tokens.opening, chosen, [], seed * 100_003 + number)
        # Templates without a thinking switch ignore it, and give one bridge twice.
        turn = [{"role": "user", "content": _MARK}]
        forms = [encoder.chat.render(turn, tools, True, enable_thinking=on).split(_MARK) for on in (True, False)]
        bridges = [encode(after) for before, after in forms if before == forms[0][0]]
        return _Plan(encode(forms[0][0]), chosen, bridges, seed * 100_003 + number)

    has_chat = bool(encoder.tokenizer.chat_template)
    for number in range(max(round(tokens / (rows * SAMPLE_TOKENS)), 2)):
        chat = has_chat and number % 2 == 0
        yield plan(number, sum(openers["chat" if chat else "text"].values(), []), rows, chat=chat)
    if has_chat and "tools" in str(encoder.tokenizer.chat_template):
        try:
            yield plan(100_000, openers["tool_requests"], max(tokens // SAMPLE_TOKENS // 32, 2), openers["tools"], True)
        except UserError:
            return  # the template mentions tools only to refuse them


def _write(teacher: Runner, encoder: Encoder, plan: _Plan, title: str, split_rows: bool) -> list[list[int]]:
    """Every row advances one token a step, forced or sampled, so the batch needs no padding."""
    model, device = teacher.model, teacher.device
    numbers = ranks.my_share(range(len(plan.openers))) if split_rows else list(range(len(plan.openers)))
    # Left alone, a model runs on from the request into its answer, so a line break also ends the user's turn.
    breaks = encoder.tokenizer(["\n", "\n\n"], add_special_tokens=False).input_ids
    turn_ends = {*encoder.tokenizer.get_added_vocab().values(), *(ids[-1] for ids in breaks)}
    stops = encoder.chat.stop_tokens(model.generation_config)
    rows = [
        _Row(plan.openers[number], plan.bridges[number % len(plan.bridges)] if plan.bridges else None)
        for number in numbers or [0]
    ]
    draws = np.random.default_rng(plan.seed).random((SAMPLE_TOKENS, len(plan.openers), 1))[:, numbers or [0]]
    cache, sampled = None, [0] * len(rows)
    with teacher.inference():
        if plan.prefix:
            cache = model(input_ids=torch.tensor([plan.prefix], device=device), use_cache=True, logits_to_keep=1).cache
            cache.reorder_cache(torch.zeros(len(rows), dtype=torch.long, device=device))
        for draw in track(draws, title, "tokens"):
            step = [[row.advance(token, turn_ends, stops)] for row, token in zip(rows, sampled, strict=True)]
            if not split_rows and all(row.done for row in rows):
                break
            output = model(input_ids=torch.tensor(step, device=device), cache=cache, use_cache=True)
            cache = output.cache
            count_work(len(rows) * DECODING_WORK)
            top = output.logits[:, -1, : len(encoder.tokenizer)].float().topk(_TOP_K)
            cumulative = (top.values / _TEMPERATURE).softmax(-1).cumsum(-1).cpu()
            choice = (cumulative < torch.from_numpy(draw)).sum(-1, keepdim=True).clamp(max=_TOP_K - 1)
            sampled = top.indices.cpu().gather(1, choice)[:, 0].tolist()
    return [row.tokens for row in rows[: len(numbers)]]


class _Row:
    def __init__(self, opener: list[int], bridge: list[int] | None) -> None:
        self.forced, self.bridge = list(opener), bridge
        self.tokens: list[int] = []
        self.done = False

    def advance(self, sampled: int, turn_ends: set[int], stops: set[int]) -> int:
        if self.done:
            return sampled
        if not self.forced and self.bridge is not None and (sampled in turn_ends or len(self.tokens) >= _USER_TOKENS):
            self.forced, self.bridge = list(self.bridge), None
        self.done = not self.forced and sampled in stops
        self.tokens.append(self.forced.pop(0) if self.forced else sampled)
        return self.tokens[-1]
