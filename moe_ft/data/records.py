"""Recognises what a row is: plain text, a prompt with its completion, or a conversation."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from moe_ft.errors import UserError

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"},
}
_PAIRS = (("prompt", "completion"), ("prompt", "response"), ("question", "answer"), ("input", "output"))
_LABELS = ("label", "category", "intent", "target")


@dataclass(frozen=True)
class Columns:
    """Column names for rows that are not in a known layout."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None

    def __post_init__(self) -> None:
        if bool(self.prompt) != bool(self.completion):
            raise UserError("--prompt_column and --completion_column go together.")


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    tools: Any = None
    first_answer: int = 0  # assistant turns before this message are context
    is_pair: bool = False  # made from two strings, so it also has a form without a chat template


Record = str | Conversation


def recognise(row: Any, columns: Columns) -> Record | None:
    """None for a row with nothing to learn from."""
    if isinstance(row, str):
        row = {"text": row}
    if not isinstance(row, Mapping):
        raise UserError(f"expected an object with named fields, found {type(row).__name__}.")
    cells = {str(key).strip().lower(): value for key, value in row.items() if value is not None}
    if not cells:
        return None
    names = [str(key).strip().lower() for key in row]
    for wanted in ([columns.messages], [columns.prompt, columns.completion], [columns.text]):
        mapped = [name.strip().lower() for name in wanted if name]
        if mapped and all(name in names for name in mapped):
            values = [cells.get(name, "") for name in mapped]
            if len(values) == 2:
                return _pair(values[0], values[1], cells)
            return _conversation(values[0], cells) if columns.messages in wanted else _plain(values[0])
    record = _by_layout(cells, names)
    if isinstance(record, str) and columns != Columns() and [name for name in names if name] != ["text"]:
        raise _unknown(names, "lack the ones that were named")
    return record


def _by_layout(cells: dict[str, Any], names: list[str]) -> Record | None:
    for name in ("messages", "conversations"):
        if name in cells:
            return _conversation(cells[name], cells)
    if "instruction" in cells and ("output" in names or "response" in names):
        parts = [_text(cells.get(name, "")) for name in ("instruction", "input", "context")]
        return _pair("\n\n".join(filter(None, parts)), cells.get("output", cells.get("response", "")), cells)
    for prompt, completion in _PAIRS:
        if prompt in cells and completion in names:
            return _pair(cells[prompt], cells.get(completion, ""), cells)
    if "text" in names:
        labels = [name for name in _LABELS if name in names]
        if len(labels) > 1:
            raise _unknown(names, "offer several labels")
        return (
            _pair(cells.get("text", ""), cells.get(labels[0], ""), cells) if labels else _plain(cells.get("text", ""))
        )
    raise _unknown(names, "match no known layout")


def _unknown(names: list[str], problem: str) -> UserError:
    return UserError(
        f"the columns {', '.join(name[:40] for name in names)} {problem}. Name yours with --text_column, "
        "--messages_column, or --prompt_column and --completion_column. In a table, the header comes first."
    )


def _text(value: Any) -> str:
    if isinstance(value, list) and value and all(isinstance(part, Mapping) and "type" in part for part in value):
        if any(part["type"] != "text" for part in value):
            raise UserError("only text content is supported, not images or audio.")
        return "".join(part["text"] for part in value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError("the text holds half of a Unicode surrogate pair.") from error
    return text


def _plain(value: Any) -> str | None:
    return text if (text := _text(value)).strip() else None


def _decoded(value: Any, what: str) -> Any:
    """Tables and some data sets keep nested values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise UserError(f"{what} is not valid JSON ({error.msg}).") from error


def _pair(prompt: Any, completion: Any, cells: dict[str, Any]) -> Conversation | None:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping) and "role" in prompt[0]:
        answer = completion if isinstance(completion, list) else [{"role": "assistant", "content": completion}]
        return _conversation(prompt + answer, cells, answers=len(answer))
    if not _text(prompt).strip():
        return None
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
    return _conversation(turns, cells, is_pair=True)


def _conversation(turns: Any, cells: dict[str, Any], answers: int = 0, is_pair: bool = False) -> Conversation | None:
    turns = _decoded(turns or [], "the conversation")
    if not isinstance(turns, list) or not all(isinstance(turn, Mapping) for turn in turns):
        raise UserError("a conversation must be a list of turns, each with a role and content.")
    messages = [_message(turn) for turn in turns]
    if cells.get("system") and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(cells["system"])})
    if not any(m["role"] == "assistant" and (m["content"].strip() or m.get("tool_calls")) for m in messages):
        return None
    tools = _without_nulls(_decoded(cells.get("tools") or None, "`tools`"))
    return Conversation(messages, tools, len(messages) - answers if answers else 0, is_pair)


def _message(turn: Mapping[str, Any]) -> dict[str, Any]:
    message = _without_nulls({str(key).strip().lower(): value for key, value in turn.items()})
    role = str(message.pop("role", message.pop("from", ""))).strip().lower()
    if not role:
        raise UserError("a turn has no role.")
    if not {"content", "value", "tool_calls"} & {str(key).strip().lower() for key in turn}:
        raise UserError(f"a turn by {role!r} has no content.")
    content = message.pop("content", message.pop("value", ""))
    if role == "function_call":
        role, message["tool_calls"], content = (
            "assistant",
            [{"type": "function", "function": _decoded(content, "a call")}],
            "",
        )
    if role not in _ROLES:
        raise UserError(f"unknown role {role!r}. Roles are {', '.join(_ROLES)} and function_call.")
    for call in message.get("tool_calls", ()):
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict):
            raise UserError("a tool call must be an object with a name and arguments.")
        function["arguments"] = _decoded(function.get("arguments") or {}, "a tool call's `arguments`")
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    return {"role": _ROLES[role], "content": _text(content), **message}


def _without_nulls(value: Any) -> Any:
    """Arrow gives every row the keys of all rows, filled with nulls. A row must render as it would alone."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
