"""Has the base model write text, a part of a conversation or an answer, and caches what it wrote."""

import hashlib
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from moe_ft.data.chat.format import MARK
from moe_ft.data.conversation import Conversation
from moe_ft.data.encoder import Encoder
from moe_ft.engine.generation import TEMPERATURE, TOP_K, Request, generate
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError, first_line
from moe_ft.files import json_or_none, write_json
from moe_ft.first_rank import on_first_rank
from moe_ft.progress import say

_ASKS_IN_A_FILE = 1024
_TOKENS_AFTER_THINKING = 96
_WHOLE_SENTENCES = re.compile(r"(?s).*([.!?](?=\s)|[。！？])")


@dataclass(frozen=True)
class Ask:
    """What to write: plain text, the place in a conversation where MARK stands, or else its next answer."""

    kind: str
    limit: int
    conversation: Conversation | None = None
    opener: str = ""  # how it begins
    so_far: tuple[int, ...] = ()  # the answer's tokens from an earlier ask
    is_greedy: bool = False
    is_one_line: bool = False
    attempt: int = 0  # tells equal asks apart

    @property
    def fills_a_turn(self) -> bool:
        return bool(self.conversation and any(MARK in turn.content for turn in self.conversation.turns))


@dataclass(frozen=True)
class Written:
    ask: Ask
    prompt: np.ndarray
    tokens: list[int]
    text: str  # with the opener, and without the stop token
    ended: bool

    @property
    def whole_sentences(self) -> str:
        """The text, taken back to its last full sentence if it was cut off."""
        sentences = _WHOLE_SENTENCES.match(self.text)
        return (self.text if self.ended else sentences[0] if sentences else "").strip()


def cache_folder() -> Path:
    return Path(os.environ.get("MOE_FT_CACHE") or Path.home() / ".cache" / "moe_ft")


class Writer:
    def __init__(self, teacher: Runner, encoder: Encoder, identity: str) -> None:
        """`identity` tells the teacher's weights from any others."""
        self.teacher, self.encoder, self.identity = teacher, encoder, identity
        self._undated = Encoder(encoder.tokenizer, date="2000-01-01")  # so that the cache outlasts the day
        self._stops = encoder.chat.stop_tokens(teacher.model.generation_config)

    def write(self, asks: Sequence[Ask], title: str, cache: str | None = "replay") -> list[Written]:
        """Asks that the chat template refuses are left out. `cache` is a folder of the user's cache."""
        prompts = [(ask, prompt) for ask in asks if (prompt := prompt_of(ask, self.encoder)) is not None]
        written = []
        for start in range(0, len(prompts), _ASKS_IN_A_FILE):
            part = prompts[start : start + _ASKS_IN_A_FILE]
            for (ask, prompt), tokens in zip(part, self._tokens(part, start, title, cache), strict=True):
                ended = tokens[-1] in self._stops_of(ask)
                text = self.encoder.tokens.decode(tokens[: -1 if ended else None], skip_special_tokens=True)
                written.append(Written(ask, prompt, tokens, ask.opener + text, ended))
        return written

    def past_thinking(self, answers: Sequence[Written], title: str) -> list[Written]:
        """Answers that were cut off while thinking, with the thinking closed and an answer after it."""
        opening, closing = self.encoder.chat.reasoning_tags
        asks = []
        for answer in answers:
            text = self.encoder.tokens.decode([*answer.prompt[-8:], *answer.tokens])
            if not answer.ended and text.rfind(opening.strip()) > text.rfind(closing.strip()):
                closed = (*answer.tokens, *self.encoder.tokens.encode(closing).tolist())
                asks.append(replace(answer.ask, limit=_TOKENS_AFTER_THINKING, so_far=closed))
        return self.write(asks, title)

    def _tokens(
        self, part: Sequence[tuple[Ask, np.ndarray]], start: int, title: str, cache: str | None
    ) -> list[list[int]]:
        names = [repr((start + place, ask)) for place, (ask, _) in enumerate(part)]
        key = repr((self.identity, self._undated_template, TOP_K, TEMPERATURE, names))
        path = cache_folder() / (cache or "") / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"
        vocabulary = len(self.encoder.tokenizer)
        if cache and (cached := _read_cache(path, len(part), vocabulary)):
            return cached
        requests = [
            Request(prompt, ask.limit, self._stops_of(ask), None if ask.is_greedy else zlib.crc32(name.encode()))
            for (ask, prompt), name in zip(part, names, strict=True)
        ]
        tokens = generate(self.teacher, requests, vocabulary, title)
        if cache:
            _write_cache(path, tokens)
        return tokens

    @cached_property
    def _undated_template(self) -> tuple[object, ...]:
        tokenizer, chat = self.encoder.tokenizer, self._undated.chat
        templates = (chat.source(False), chat.source(True)) if tokenizer.chat_template else ()
        return len(tokenizer), sorted(self._stops), self.encoder.tokens.opening, *templates

    def _stops_of(self, ask: Ask) -> set[int]:
        return self._turn_ends if ask.fills_a_turn or ask.is_one_line else self._stops

    @cached_property
    def _turn_ends(self) -> set[int]:
        """Left alone, a model runs on from a request into its answer, so a line break also ends the user's turn."""
        breaks = [int(self.encoder.tokens.encode(text)[-1]) for text in ("\n", "\n\n")]
        return {*self._stops, *self.encoder.tokenizer.get_added_vocab().values(), *breaks}


def prompt_of(ask: Ask, encoder: Encoder) -> np.ndarray | None:
    """None if the chat template refuses it."""
    if ask.conversation is None:
        return np.array([*encoder.tokens.opening, *encoder.tokens.encode(ask.opener)], np.int64)
    try:
        text = encoder.prompt_text(ask.conversation)
    except UserError:
        return None
    text = (text.partition(MARK)[0] if ask.fills_a_turn else text) + ask.opener
    return np.array([*encoder.tokens.encode(text), *ask.so_far], np.int64)


@on_first_rank
def _read_cache(path: Path, count: int, vocabulary: int) -> list[list[int]] | None:
    def is_sample(sample: object) -> bool:
        tokens = sample if isinstance(sample, list) else []
        return bool(tokens) and all(isinstance(token, int) and 0 <= token < vocabulary for token in tokens)

    samples = json_or_none(path)
    if isinstance(samples, list) and len(samples) == count and all(map(is_sample, samples)):
        return samples
    if path.exists():
        say(f"{path} is damaged, so its texts are written again.")
    return None


@on_first_rank
def _write_cache(path: Path, samples: list[list[int]]) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # study material is as private as its documents
        write_json(path, samples, indent=None)
    except (OSError, UserError) as error:  # read-only, or another run is writing the same file
        say(f"These texts are not cached: {first_line(error)}")
