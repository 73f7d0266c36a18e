"""A list of turns, as OpenAI, ShareGPT, LLaMA-Factory, ms-swift, Axolotl, Gemini and Bedrock write it."""

import re
from collections.abc import Mapping
from dataclasses import replace

from moe_ft.data.conversation import Call, Json, Role, Turn
from moe_ft.data.layouts.fields import Fields, decoded, is_media, listed, text_of, without_nulls
from moe_ft.data.layouts.parts import LEARNING_MARKS, TEXT_ONLY, Words, read_content
from moe_ft.data.layouts.tools import read_call
from moe_ft.errors import UserError

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "tool_response", "function_response", "ipython"), "tool"),
}
_USUAL = ("system", "user", "assistant")
_CALLING_ROLES = ("function_call", "tool_call")  # their content is the call
_CONTENT = ("content", "value", "parts", "text", "refusal")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_CALL_TEXT = re.compile(r"\s*(?:<think>(.*?)</think>)?\s*(.*)", re.DOTALL)
_SPELLS_TURNS = re.compile(rf"""(?s)\[\s*\{{\s*['"](content|role|from|value)['"](?=.*: ['"]({"|".join(_ROLES)})['"])""")
_ROUNDS = (("human", "assistant"), ("input", "output"))  # a request and its answer in one object
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def are_turns(value: Json) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and Fields(first).find("role", "from") is not None and _has_content(Fields(first))


def spelled_turns(value: Json) -> Json:
    """A table's cell that spells a conversation, as that conversation. Any other value stays as it is."""
    return decoded(value, "a list of turns") if isinstance(value, str) and _SPELLS_TURNS.match(value) else value


def _has_content(turn: Fields) -> bool:
    return turn.find(*_CONTENT, "tool_calls", "function_call") is not None


def read_turns(value: Json, padded: bool) -> list[Turn]:
    items = decoded(value, "the conversation") or []
    if not isinstance(items, list):
        raise UserError("a conversation must be a list of turns, each with a role and content.")
    if len(items) > 1 and all(isinstance(item, str) and not item.startswith('{"') for item in items):
        return [Turn("assistant" if number % 2 else "user", text_of(text)) for number, text in enumerate(items)]
    turns: list[Turn] = []
    for item in items:
        if type(item) is dict and len(item) == 2 and type(item.get("content")) is str and item.get("role") in _USUAL:
            turns.append(Turn(item["role"], text_of(item["content"])))  # most turns, at a tenth of the cost
            continue
        fields = Fields(decoded(item, "a turn"), "a turn", padded)
        if rounds := [names for names in _ROUNDS if all(name in fields for name in names)]:
            request, answer = map(fields.take_text, rounds[0])
            system = [Turn("system", prompt)] if (prompt := fields.take_text("system")) else []
            turns += [*system, Turn("user", request), Turn("assistant", answer)]
            continue
        role = fields.take_text("role", "from").strip().lower()
        read = _read_turn(role, fields)
        if role in _CALLING_ROLES and turns and turns[-1].role == "assistant":  # one answer, written as several turns
            text, calls = turns[-1], read.pop()
            if text.learn != calls.learn:
                raise UserError("a call and the assistant's turn before it are one answer, and need the same weight.")
            turns[-1] = replace(text, reasoning=text.reasoning + calls.reasoning, calls=text.calls + calls.calls)
        turns += read
    return turns


def _read_turn(role: str, fields: Fields) -> list[Turn]:
    if role not in _ROLES:
        raise UserError(f"unknown role {role!r}. Roles are {', '.join(_ROLES)}." if role else "a turn has no role.")
    if not _has_content(fields):
        raise UserError(f"a turn by {role!r} has no content.")
    if any(map(is_media, fields.left_over())):
        raise UserError(TEXT_ONLY)
    content = fields.take(*_CONTENT)
    parts = _written_calls(content, fields.padded) if role in _CALLING_ROLES else read_content(content, fields.padded)
    words = [part for part in parts if isinstance(part, Words)]
    listed_calls = listed(fields.take_json("tool_calls", "function_call"))
    turn = Turn(
        role=_ROLES[role],
        content="".join(part.text for part in words if not part.is_reasoning),
        reasoning=fields.take_text(*_REASONING) + "".join(part.text for part in words if part.is_reasoning),
        calls=(
            *(part for part in parts if isinstance(part, Call)),
            *(read_call(c, fields.padded) for c in listed_calls),
        ),
        call_id=fields.take_text("tool_call_id") or None,
        name=fields.take_text("name") or None,
        learn=_is_learned(fields, words, _ROLES[role]),
    )
    if (turn.calls or turn.reasoning) and turn.role != "assistant":
        raise UserError(f"a turn by {role!r} has calls or reasoning, which belong in the assistant's turns.")
    said = (turn.content, turn.reasoning)
    if extras := {fields.spellings[name]: value for name, value in fields.left_over().items() if value not in said}:
        turn = replace(turn, extras=without_nulls(extras))
    # Anthropic, Bedrock and Gemini put tools' results in the user's turn.
    results = [part for part in parts if isinstance(part, Turn)]
    return [*results, turn] if turn.content.strip() or not results else results


def _is_learned(fields: Fields, words: list[Words], role: Role) -> bool:
    whole = fields.take_mark(*LEARNING_MARKS, "label") and not fields.take("masked")  # `masked` is torchtune's
    details = listed(fields.take_json("training_detail", "train_detail"))  # Axolotl's ranges of characters
    marks = {part.learn for part in words} | {Fields(detail).take_mark(*LEARNING_MARKS) for detail in details}
    if role == "assistant" and (details or len(marks) > 1) and False in marks:
        raise UserError("only part of an answer is marked to be learned. Mark whole turns, or pass tokenised rows.")
    return role != "assistant" or (whole and False not in marks)


def _written_calls(content: Json, padded: bool) -> list[Words | Call | Turn]:
    """Calls that are a turn's whole content: JSON, perhaps in tags and after reasoning."""
    match = _CALL_TEXT.match(text_of(without_nulls(content) if padded else content))
    assert match  # every part of the pattern is optional
    written = _TAGGED_CALL.findall(match[2]) or [match[2]]
    calls = [read_call(call, False) for text in written for call in listed(decoded(text, "a call"))]
    return [Words((match[1] or "").strip(), is_reasoning=True), *calls]
