"""What a row means, whichever layout it came in."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

Role = Literal["system", "developer", "user", "assistant", "tool"]
Json = Any  # whatever json.loads gives
Notes = Counter[str]  # each key reads on from its count: "3 rows dropped: ..."


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Mapping[str, Json]
    id: str | None = None


@dataclass(frozen=True)
class Turn:
    role: Role
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str | None = None  # of the call that a tool's turn answers
    name: str | None = None  # of the tool or the speaker
    learn: bool = True  # False makes an assistant's turn context only
    extras: Mapping[str, Json] = field(default_factory=dict)  # fields that only some templates read

    @property
    def is_answer(self) -> bool:
        """Whether this turn carries loss. An empty one would teach the model to stop at once."""
        return self.role == "assistant" and self.learn and bool(self.calls or self.content.strip())


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    tools: tuple[Mapping[str, Json], ...] = ()  # in OpenAI's form: {"type": "function", "function": {...}}
    documents: tuple[Mapping[str, Json], ...] = ()
    options: Mapping[str, Json] = field(default_factory=dict)  # variables for the chat template
    is_pair: bool = False  # made from two strings, so it also has a form without a chat template


@dataclass(frozen=True)
class Preference:
    """Two conversations that differ in how they end."""

    chosen: Conversation
    rejected: Conversation


@dataclass(frozen=True)
class Rated:
    """A conversation whose last answer is marked as good or bad, as KTO takes it."""

    conversation: Conversation
    desirable: bool


@dataclass(frozen=True)
class Text:
    """Text that goes through no template: pieces, each with whether it carries loss."""

    segments: tuple[tuple[str, bool], ...]

    def texts(self) -> list[str]:
        """What tokenising it will ask for: each segment alone, and with the next."""
        alone = [text for text, _ in self.segments]
        return alone + [first + second for first, second in pairwise(alone)]


def with_context(turns: Sequence[Turn], context: str) -> tuple[Turn, ...]:
    """`context` put before the text of the user's first turn."""
    first = next((index for index, turn in enumerate(turns) if turn.role == "user"), None)
    if first is None:
        return Turn("user", context), *turns
    request = replace(turns[first], content=f"{context}\n\n{turns[first].content}")
    return *turns[:first], request, *turns[first + 1 :]
