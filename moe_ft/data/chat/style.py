"""Writes turns as the messages that a template takes, and checks that none of them is lost in it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from moe_ft.data.chat.exchanges import SPLICED_REASONING, Script, prompts_of
from moe_ft.data.chat.format import ChatFormat, Message
from moe_ft.data.conversation import Call, Conversation, Turn

# `field` is the template's own `reasoning_content`, `inline` is tags in the content, and `spliced` is tags that are
# put around the rendered answer because the template would strip them.
ReasoningPlace = Literal["field", "inline", "spliced"]
_TOOL_MARK, _DOCUMENT_MARK, _KEY_MARK = "moefttool", "moeftdocument", "moeftkey"
_KINDS = {
    "system": "the system prompt",
    "developer": "the developer's instruction",
    "user": "a user's turn",
    "assistant": "an assistant's text",
    "tool": "a tool's result",
}
SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": _TOOL_MARK,
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {_KEY_MARK: {"type": "string", "description": "A value."}},
            "required": [_KEY_MARK],
        },
    },
}
SAMPLE_DOCUMENT = {"title": "A title", "text": _DOCUMENT_MARK}


@dataclass(frozen=True)
class Style:
    """The spellings on which templates disagree."""

    reasoning: ReasoningPlace = "field"
    arguments_as_text: bool = False
    no_content: str | None = ""  # the content of a turn that holds only calls

    def script(self, chat: ChatFormat, conversation: Conversation) -> Script:
        turns, options = conversation.turns, dict(conversation.options)
        if conversation.tools:
            options["tools"] = list(conversation.tools)
        if conversation.documents:
            options["documents"] = list(conversation.documents)
        answers = [index for index, turn in enumerate(turns) if turn.is_answer]
        return Script(chat, [self._message(chat, turn) for turn in turns], answers, options)

    def _message(self, chat: ChatFormat, turn: Turn) -> Message:
        message: Message = {"role": turn.role, "content": turn.content, **turn.extras}
        if turn.reasoning and self.reasoning == "inline":
            opener, closer = chat.reasoning_tags
            message["content"] = opener + turn.reasoning + closer + turn.content
        elif turn.reasoning:
            message["reasoning_content" if self.reasoning == "field" else SPLICED_REASONING] = turn.reasoning
        if turn.calls:
            message |= {"content": message["content"] or self.no_content, "tool_calls": [*map(self._call, turn.calls)]}
        if turn.call_id:
            message["tool_call_id"] = turn.call_id
        if turn.name:
            message["name"] = turn.name
        return message

    def _call(self, call: Call) -> dict[str, object]:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self.arguments_as_text else call.arguments
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def first_loss(self, chat: ChatFormat, conversation: Conversation) -> str | None:
        """What the template leaves out of a conversation of this shape, if anything.

        Every piece of text is replaced by a mark of its own, which no escaping changes and nothing else contains.
        """
        marked = replace(
            conversation,
            turns=tuple(_marked(turn, index) for index, turn in enumerate(conversation.turns)),
            tools=(SAMPLE_TOOL,) if conversation.tools else (),
            documents=(SAMPLE_DOCUMENT,) if conversation.documents else (),
        )
        script = self.script(chat, marked)
        exchanges = script.exchanges()
        always = [(_TOOL_MARK, "the list of tools")] * len(marked.tools)
        always += [(_DOCUMENT_MARK, "the documents")] * len(marked.documents)
        start = 0
        for index, exchange, prompt in zip(script.answers, exchanges, prompts_of(exchanges), strict=True):
            # What a template drops from earlier turns, it drops in service too.
            news = [turn for turn in marked.turns[start:index] if turn.role != "assistant"]
            if any(turn.role == "system" for turn in news):  # which must not take the place of an earlier one
                news += [turn for turn in marked.turns[:start] if turn.role in ("system", "developer")]
            in_prompt = [*always, *(mark for turn in news for mark in _marks(turn))]
            lost = [kind for mark, kind in in_prompt if mark not in prompt]
            lost += [kind for mark, kind in _marks(marked.turns[index]) if mark not in exchange.answer]
            if f"{{'{_KEY_MARK}'" in exchange.answer or f'\\"{_KEY_MARK}' in exchange.answer:
                lost.append("a call's arguments as JSON")  # printed as a Python value, or encoded twice
            if lost:
                return lost[0]
            start = index
        return None


def shape_of(conversation: Conversation) -> tuple[object, ...]:
    """Equal for conversations that `first_loss` cannot tell apart."""
    turns = [
        (turn.role, bool(turn.content.strip()), bool(turn.reasoning), len(turn.calls), turn.learn)
        for turn in conversation.turns
    ]
    return bool(conversation.tools), bool(conversation.documents), repr(conversation.options), *turns


def _marked(turn: Turn, index: int) -> Turn:
    calls = [
        Call(f"moeft{index}n{number}x", {_KEY_MARK: f"moeft{index}v{number}x"}, call.id)
        for number, call in enumerate(turn.calls)
    ]
    content = f"moeft{index}cx" if turn.content.strip() else ""
    reasoning = f"moeft{index}rx" if turn.reasoning else ""
    return replace(turn, content=content, reasoning=reasoning, calls=tuple(calls))


def _marks(turn: Turn) -> Iterator[tuple[str, str]]:
    for call in turn.calls:
        yield call.name, "a tool call"
        yield call.arguments[_KEY_MARK], "a tool call"
    yield turn.content, "the text beside a tool call" if turn.calls else _KINDS[turn.role]
    yield turn.reasoning, "the reasoning"
