"""Where the new data's answers begin, and with what. Its labels do not always show that."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from moe_ft.data.chat.format import MARK
from moe_ft.data.conversation import Conversation, Turn
from moe_ft.data.encoder import Encoder
from moe_ft.data.tool_calls import makes_a_call
from moe_ft.errors import UserError
from moe_ft.example import Example

_REQUEST, _ANSWER = "Which zebra?", "That zebra."  # words that no template has
_OPENING_TOKENS = 6  # enough for white space, and one character that takes a token for each byte


def around_a_request(encoder: Encoder) -> tuple[str, str]:
    """The template's text before a request, and from there to the answer itself, past an empty thinking block."""
    request = Conversation((Turn("user", MARK),), options={"enable_thinking": False})
    before, _, after = encoder.prompt_text(request).partition(MARK)
    return before, after + encoder.answer_markup(enable_thinking=False)


def _leads(encoder: Encoder) -> list[str]:
    """What may stand between a request and its answer: in a prompt, in a whole chat, and as moe_ft trains it."""
    if not encoder.tokenizer.chat_template:
        return []
    turns = Turn("user", _REQUEST), Turn("assistant", _ANSWER)
    try:
        trained = encoder.first_exchange(Conversation(turns))
        whole = encoder.chat.render([{"role": turn.role, "content": turn.content} for turn in turns])
        leads = [around_a_request(encoder)[1], encoder.chat.frame[1]]
    except UserError:
        return []
    leads += [chat.partition(_REQUEST)[2].partition(_ANSWER)[0] for chat in (whole, trained.added + trained.answer)]
    return [lead.rstrip(" ") for lead in leads if lead.strip()]  # a space is part of the next word's token


def _last_answer_start(example: Example, leads: Iterable[str], encoder: Encoder) -> int:
    """The place of the token after the last of the `leads`, or 0."""
    text = encoder.tokens.decode(example.ids[:-1])
    end = max((text.rindex(lead) + len(lead) for lead in leads if lead in text), default=0)
    return end and bisect_left(range(len(example)), end, key=lambda n: len(encoder.tokens.decode(example.ids[:n])))


def labelled_at_answers(examples: Iterable[Example], encoder: Encoder) -> Iterator[Example]:
    """A chat whose every token is labelled, as TRL labels `messages`, would otherwise pass for plain text."""
    leads = _leads(encoder)
    for example in examples:
        start = 0 if example.has_prompt else _last_answer_start(example, leads, encoder)
        yield replace(example, labelled=np.arange(len(example)) >= start) if start else example


def trains_tool_calls(examples: Iterable[Example], encoder: Encoder) -> bool:
    """In a chat that is labelled whole, what precedes the first answer only explains how to call."""
    leads = _leads(encoder)
    for example in examples:
        text = encoder.tokens.decode(example.ids[example.labelled])
        start = 0 if example.has_prompt else min((text.index(lead) for lead in leads if lead in text), default=0)
        if makes_a_call(text[start:]):
            return True
    return False


def opening_symbols(examples: Iterable[Example], encoder: Encoder) -> Iterator[str]:
    """For each chat, the symbol that its last answer begins with. It is empty for a word or the template's markup."""
    leads, markup = _leads(encoder), set(encoder.tokenizer.get_added_vocab().values())
    for example in examples:
        if example.has_prompt:
            start = max(example.last_answer.start, _last_answer_start(example, leads, encoder))
            ids = example.ids[start : start + _OPENING_TOKENS]
            texts = (encoder.tokens.decode(ids[:count]) for count in range(1, len(ids) + 1))
            text = next((text for text in texts if text.strip() and "\ufffd" not in text), "")
            yield "" if ids[0] in markup or text.strip()[:1].isalnum() else text
