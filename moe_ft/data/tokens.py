"""Tokenises text piece by piece, with the same result as all at once, in bounded memory."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
from tokenizers import Tokenizer, normalizers
from transformers import PreTrainedTokenizerBase

BLOCK_CHARACTERS = 1 << 15  # the tokenizer needs some 200 bytes for each character that it holds
_CONTEXT_CHARACTERS = 64
_LITERAL = "moeftliteral"
_LAST_WORD_BREAKS = re.compile(r"(?s).*\S(?= \S)"), re.compile(r"(?s).*\n(?=\S)"), re.compile(r"(?s).*\w(?=[^\w\s])")


def as_text(token: str) -> str:
    """A spelling of an added token that `Tokens` encodes as ordinary characters."""
    return token[:1] + _LITERAL + token[1:]


class Tokens:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._ready: dict[str, np.ndarray] = {}

    def prefetch(self, texts: Iterable[str]) -> None:
        """Encode the texts that will be asked for next, on all cores and each only once."""
        ordinary = [text for text in dict.fromkeys(texts) if len(text) <= BLOCK_CHARACTERS and _LITERAL not in text]
        self._ready = dict(zip(ordinary, self._encode_all(ordinary), strict=True))

    def _encode_all(self, texts: list[str]) -> list[np.ndarray]:
        if not texts:
            return []
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [np.array(ids, np.int64) for ids in encoded["input_ids"]]

    def encode(self, text: str) -> np.ndarray:
        if (ready := self._ready.get(text)) is not None:
            return ready
        if len(text) > 2 * BLOCK_CHARACTERS:
            return np.concatenate(list(self.blocks(text)))
        if _LITERAL in text:
            return np.array(self._literal_tokenizer.encode(text, add_special_tokens=False).ids, np.int64)
        return self._encode_all([text])[0]

    def decode(self, ids: list[int] | np.ndarray, skip_special_tokens: bool = False) -> str:
        text = self.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)
        assert isinstance(text, str)  # it is a list only for a batch
        return text

    def continuation(self, context: str, text: str) -> np.ndarray:
        """The tokens of `text` where it follows `context`, whose own tokens stay as they are."""
        before, together = self.encode(context), self.encode(context + text)
        if np.array_equal(together[: len(before)], before):
            return together[len(before) :]
        # A token spans the join. Behind a special token, tokenizers that put a space before a text put none.
        anchor = self.tokenizer.eos_token or ""
        return self.encode(anchor + text)[len(self.encode(anchor)) :]

    def blocks(self, text: str) -> Iterator[np.ndarray]:
        """The tokens of a text of any length, cut between words."""
        start = 0
        while start < len(text):
            end = start + BLOCK_CHARACTERS
            if end < len(text):
                breaks = (pattern.match(text, end - BLOCK_CHARACTERS // 2, end) for pattern in _LAST_WORD_BREAKS)
                end = next((found.end() for found in breaks if found), end)
            context = text[max(start - _CONTEXT_CHARACTERS, 0) : start]
            yield self.continuation(context, text[start:end]) if context else self.encode(text[:end])
            start = end

    def starts_afresh(self, token: str) -> bool:
        """Whether a text can be cut just before this added token with no effect on its tokens."""
        if any(token in other[1:] for other in self._added):
            return False
        cuts = [(before, token + after) for before in ("a", "a ", "a\n") for after in ("b", " b")]
        return all(self.encode(a + b).tolist() == [*self.encode(a), *self.encode(b)] for a, b in cuts)

    @cached_property
    def _added(self) -> list[str]:
        return list(self.tokenizer.get_added_vocab())

    @cached_property
    def opening(self) -> list[int]:
        """The tokens that the tokenizer puts before any plain text."""
        full, bare = self.tokenizer("a").input_ids, self.tokenizer("a", add_special_tokens=False).input_ids
        return full[: full.index(bare[0])]

    @cached_property
    def _literal_tokenizer(self) -> Tokenizer:
        """Looks for added tokens first and removes the mark of `as_text` after, so that marked ones are not found."""
        description = json.loads(self.tokenizer.backend_tokenizer.to_str())
        for token in description["added_tokens"]:
            token["normalized"] = token["normalized"] and not token["content"].strip()
        tokenizer = Tokenizer.from_str(json.dumps(description | {"truncation": None, "padding": None}))
        own = [tokenizer.normalizer] if tokenizer.normalizer else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(_LITERAL, ""), *own])
        return tokenizer
