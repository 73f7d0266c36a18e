"""A conversation's prompts and answers as text, with nothing of it lost."""

import re
from collections.abc import Mapping
from dataclasses import replace

from moe_ft.data.chat.abilities import Abilities
from moe_ft.data.chat.conversion import convert
from moe_ft.data.chat.exchanges import Exchange
from moe_ft.data.chat.format import ChatFormat, TemplateRefusal, any_of
from moe_ft.data.chat.style import shape_of
from moe_ft.data.conversation import Conversation, Json, Notes, Turn
from moe_ft.data.tokens import as_text

_MAX_REMEMBERED_SHAPES = 4096
_WORD = re.compile(r"\w+")


class Renderer:
    def __init__(self, chat: ChatFormat) -> None:
        self.chat, self.abilities = chat, Abilities(chat)
        self._losses: dict[tuple[object, ...], str | None] = {}
        special = {token.content for token in chat.tokenizer.added_tokens_decoder.values() if token.special}
        # Whoever writes the system prompt or the answers may mean a token such as <|tool_call|>. A user never does.
        self._from_outside = re.compile(any_of(special | chat.turn_tokens))
        self._from_inside = re.compile(any_of(chat.turn_tokens))
        self._stray_closer = re.compile(any_of(chat.turn_tokens | {chat.reasoning_tags[1].strip()}))

    def exchanges(self, conversation: Conversation, notes: Notes) -> list[Exchange]:
        self._note_unread(conversation, notes)
        conversation = convert(conversation, self.abilities, notes)
        if not any(turn.is_answer for turn in conversation.turns):  # it held reasoning and nothing else
            return []
        if loss := self._first_loss(conversation):
            raise TemplateRefusal(f"the model's chat template leaves out {loss}")
        conversation = self._with_literal_tokens(conversation, notes)
        script = self.abilities.style.script(self.chat, conversation)
        exchanges = script.exchanges()
        for index, exchange in zip(script.answers, exchanges, strict=True):
            _require_words(conversation.turns[index].content, exchange.answer)
        return exchanges

    def _first_loss(self, conversation: Conversation) -> str | None:
        shape = shape_of(conversation)
        if shape not in self._losses:
            if len(self._losses) >= _MAX_REMEMBERED_SHAPES:
                self._losses.clear()
            self._losses[shape] = self.abilities.style.first_loss(self.chat, conversation)
        return self._losses[shape]

    def _note_unread(self, conversation: Conversation, notes: Notes) -> None:
        given = {*conversation.options, *(name for turn in conversation.turns for name in turn.extras)}
        if any(turn.name and turn.role != "tool" for turn in conversation.turns):
            given.add("name")
        if conversation.documents and self.abilities.documents:
            given.update(name for document in conversation.documents for name in document)
        for name in sorted(given):
            if not self.chat.mentions(name):
                notes[f"rows with `{name}`, which the chat template does not read"] += 1

    def _with_literal_tokens(self, conversation: Conversation, notes: Notes) -> Conversation:
        """Keep the spelling of a special token in a row's text from acting as that token."""
        literal = replace(
            conversation,
            turns=tuple(map(self._literal_turn, conversation.turns)),
            tools=_literal(conversation.tools, self._from_inside),
            documents=_literal(conversation.documents, self._from_outside),
        )
        if literal != conversation:
            notes["rows that spell a special token: kept as text"] += 1
        return literal

    def _literal_turn(self, turn: Turn) -> Turn:
        pattern = self._from_inside
        if turn.role in ("user", "tool"):
            pattern = self._from_outside
        elif turn.role == "assistant" and self.abilities.style.reasoning != "inline":
            pattern = self._stray_closer  # or the template would take the text before it for reasoning
        if not (turn.calls or turn.reasoning or pattern.search(turn.content)):
            return turn
        calls = [replace(call, arguments=_literal(call.arguments, self._from_outside)) for call in turn.calls]
        reasoning = _literal(turn.reasoning, pattern)
        return replace(turn, content=_literal(turn.content, pattern), reasoning=reasoning, calls=tuple(calls))


def _literal(value: Json, tokens: re.Pattern[str]) -> Json:
    if isinstance(value, str):
        return tokens.sub(lambda token: as_text(token[0]), value)
    if isinstance(value, Mapping):
        return {key: _literal(inner, tokens) for key, inner in value.items()}
    return type(value)(_literal(inner, tokens) for inner in value) if isinstance(value, list | tuple) else value


def _require_words(content: str, answer: str) -> None:
    """A template may trim or escape an answer, but some also cut it at a marker of their own."""
    if content.strip() not in answer and not all(word in answer for word in _WORD.findall(content)):
        raise TemplateRefusal("the model's chat template leaves out part of an answer")
