"""Text that goes through no chat template."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
from transformers import PreTrainedTokenizerBase

from moe_ft.data.chat.format import any_of
from moe_ft.data.conversation import Conversation, Text
from moe_ft.data.tokens import Tokens, as_text
from moe_ft.errors import UserError
from moe_ft.example import Example


def pair_as_text(conversation: Conversation, tokenizer: PreTrainedTokenizerBase) -> Text:
    """The prompt, a line break and the answer."""
    *prompts, last = conversation.turns
    if not conversation.is_pair or conversation.tools or conversation.documents or last.calls or not prompts:
        raise UserError(
            "this is a conversation, but the model has no chat template. Use an instruct model, or pass "
            "--chat_template FILE."
        )
    prompt = "\n".join(turn.content for turn in prompts)
    prompt = re.sub(any_of(tokenizer.all_special_tokens), lambda token: as_text(token[0]), prompt)
    answer = f"<think>\n{last.reasoning}\n</think>\n\n{last.content}" if last.reasoning else last.content
    return Text(((prompt if prompt[-1].isspace() or answer[0].isspace() else prompt + "\n", False), (answer, True)))


def _frame(first: str, last: str, tokens: Tokens) -> tuple[np.ndarray, np.ndarray]:
    """The start and end tokens to put around a text, unless it spells them itself."""
    tokenizer = tokens.tokenizer
    has_start = bool(tokenizer.bos_token) and first.startswith(tokenizer.bos_token)
    has_end = not tokenizer.eos_token or last[-100:].rstrip().endswith(tokenizer.eos_token)
    opening, closing = [] if has_start else tokens.opening, [] if has_end else [tokenizer.eos_token_id]
    return np.array(opening, np.int64), np.array(closing, np.int64)


def document_ids(text: str, tokens: Tokens) -> Iterator[np.ndarray]:
    opening, closing = _frame(text, text, tokens)
    yield opening
    yield from tokens.blocks(text)
    yield closing


def segmented_example(text: Text, tokens: Tokens) -> Example:
    texts = [segment for segment, _ in text.segments]
    opening, closing = _frame(texts[0], texts[-1], tokens)
    pieces = [opening, tokens.encode(texts[0]), *map(tokens.continuation, texts, texts[1:], strict=False), closing]
    learned = [learn for _, learn in text.segments]
    labelled = np.repeat([False, *learned, learned[-1]], [len(piece) for piece in pieces])
    labelled[:1] = False
    return Example(np.concatenate(pieces), labelled)


def windows(blocks: Iterable[np.ndarray], length: int) -> Iterator[np.ndarray]:
    """Runs of at most `length` ids. They overlap by one, because the first token of each is not predicted."""
    waiting = np.zeros(0, np.int64)
    for block in blocks:
        waiting = np.concatenate([waiting, block])
        while len(waiting) > length:
            yield waiting[:length]
            waiting = waiting[length - 1 :]
    if len(waiting) > 1:
        yield waiting
