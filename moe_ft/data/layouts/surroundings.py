"""The columns that go with any conversation: system prompt, history, context, reasoning, ratings and the rest."""

import re
from dataclasses import replace

from moe_ft.data.conversation import Conversation, Json, Preference, Rated, Turn, with_context
from moe_ft.data.layouts.fields import Fields, is_blank, listed, mark_of, text_of, without_nulls
from moe_ft.data.layouts.parts import plain_text
from moe_ft.data.layouts.tools import read_tools
from moe_ft.data.layouts.turns import are_turns, read_turns, spelled_turns
from moe_ft.errors import UserError

SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "instructions")
HISTORY = ("history", "chat_history", "conversation_history")
CONTEXT = (
    "context",
    "contexts",
    "passage",
    "passages",
    "paragraph",
    "document",
    "article",
    "evidence",
    "background",
    "story",
    "sql_context",
)
REASONING = (
    *("reasoning", "reasoning_content", "thinking", "thought", "thoughts", "rationale"),
    *("chain_of_thought", "cot", "complex_cot", "complex_co_t", "cot_content", "thinking_trajectories"),
)
CHOSEN = ("chosen", "chosen_response", "response_chosen", "preferred_output")
REJECTED = ("rejected", "rejected_response", "response_rejected", "non_preferred_output", "rejected_messages")
_TEMPLATE_VARIABLES = ("enable_thinking", "reasoning_effort", "controls")
# These are apply_chat_template's own arguments, not the template's variables.
_RESERVED_OPTIONS = {"messages", "conversation", "prompt", "chat_template", "add_generation_prompt", "tokenize"}
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")  # in Anthropic's transcripts


def complete(turns: list[Turn], row: Fields, is_pair: bool = False) -> Conversation | Preference | Rated:
    """`turns` with what the rest of the row adds to them."""
    if not (row.left_over() or row.find(*REJECTED)):
        return Conversation(tuple(turns), is_pair=is_pair)
    endings = _preferred_and_not(turns, row) if row.find(*CHOSEN) or row.find(*REJECTED) else [turns]
    system, history = _system_prompt(row), _history(row)
    contexts = [paragraphs_of(row.take(name)) for name in CONTEXT if name in row]
    options = _template_variables(row)
    tools = read_tools(row) or read_tools(Fields({"tools": options.pop("tools", None)}))
    documents = tuple(map(_document, listed(row.take_json("documents") or options.pop("documents", None))))
    if len(endings) == 1:  # beside a pair, such a column is the judge's and belongs to neither answer
        endings[0] = _with_reasoning(endings[0], row)

    def conversation(own: list[Turn]) -> Conversation:
        said = "\n".join(turn.content for turn in own if turn.role != "assistant")
        if context := "\n\n".join(text for text in contexts if text.strip() not in said):
            own = list(with_context(own, context))
        opening = [turn for turn in own[:1] if turn.role in ("system", "developer")]
        added = [Turn("system", system)] if system.strip() and system not in [turn.content for turn in opening] else []
        whole = (*added, *opening, *history, *own[len(opening) :])
        return Conversation(whole, tools, documents, options, is_pair and not history)

    if len(endings) == 2:
        return Preference(*map(conversation, endings))
    desirable = _rating(row)
    if desirable is None:
        return conversation(endings[0])
    return Rated(conversation(endings[0]), desirable)


def paragraphs_of(value: Json) -> str:
    is_texts = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return "\n\n".join(value) if is_texts else text_of(value)


def as_context(turns: list[Turn]) -> list[Turn]:
    return [replace(turn, learn=False) if turn.role == "assistant" else turn for turn in turns]


def answer_turns(value: Json, padded: bool) -> list[Turn]:
    """An answer that is given as text, as JSON, as a turn or as a list of turns."""
    value = spelled_turns(value)
    if are_turns(listed(value)):
        return read_turns(listed(value), padded)
    return [Turn("assistant", plain_text(value, typed_only=True))]


def _system_prompt(row: Fields) -> str:
    value = row.take(*SYSTEM)
    if isinstance(value, dict) and "parts" in value:  # Gemini
        value = value["parts"]
    return "" if is_blank(value) else plain_text(value, "\n\n")


def _history(row: Fields) -> list[Turn]:
    """Its answers carry loss, as they do in LLaMA-Factory and ms-swift."""
    rounds = listed(row.take_json(*HISTORY))
    if are_turns(rounds):
        return read_turns(rounds, row.padded)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in rounds):
        raise UserError("`history` must be a list of turns, or of [request, answer] pairs.")
    turns = []
    for request, answer in rounds:
        turns += [Turn("user", text_of(request)), Turn("assistant", text_of(answer))]
    return turns


def _document(value: Json) -> Json:
    return without_nulls(value) if isinstance(value, dict) else {"text": text_of(value)}


def _template_variables(row: Fields) -> dict[str, Json]:
    given = row.take_json("chat_template_kwargs") or {}
    if not isinstance(given, dict) or _RESERVED_OPTIONS & set(given):
        raise UserError("`chat_template_kwargs` must be an object of the template's own variables.")
    columns = {name: row.take(name) for name in _TEMPLATE_VARIABLES if not is_blank(row.peek(name))}
    if "enable_thinking" in columns:
        columns["enable_thinking"] = mark_of(columns["enable_thinking"])
    return without_nulls(columns | given)


def _with_reasoning(turns: list[Turn], row: Fields) -> list[Turn]:
    name = row.find(*REASONING)
    if name is None or not turns or turns[-1].role != "assistant" or turns[-1].reasoning:
        return turns
    reasoning = paragraphs_of(row.take(name))
    is_switch = reasoning.lower() in ("on", "off", "true", "false")  # it says whether the answer has any
    if is_switch or reasoning.strip() in turns[-1].content:
        return turns
    return [*turns[:-1], replace(turns[-1], reasoning=reasoning)]


def _rating(row: Fields) -> bool | None:
    if not is_blank(row.peek("kto_tag")):
        return row.take_mark("kto_tag")
    label = text_of(row.peek("label")).strip().lower()
    if label in ("0", "0.0"):
        raise UserError(
            "`label` is 0, which may be a class or may mark a bad answer. Write ratings as true or false, or pass "
            "--ignore_columns label."
        )
    return row.take_mark("label") if label in ("true", "false") else None


def _preferred_and_not(turns: list[Turn], row: Fields) -> list[list[Turn]]:
    chosen, rejected = row.take(*CHOSEN), row.take(*REJECTED)
    prompt = turns[:-1] if turns and turns[-1].role == "assistant" else turns

    def ended(value: Json) -> list[Turn]:
        if not turns and isinstance(spelled_turns(value), str):
            return _transcript(value)
        ending = answer_turns(value, row.padded)
        if ending[0].role == "assistant":
            return as_context(prompt) + ending
        return as_context(ending[:-1]) + ending[-1:]  # it repeats the prompt

    if is_blank(rejected):  # an ordinary row, in a file that also holds pairs
        return [turns if is_blank(chosen) else ended(chosen)]
    if is_blank(chosen):  # the row's own answer is the preferred one
        return [as_context(prompt) + turns[len(prompt) :], ended(rejected)]
    return [ended(chosen), ended(rejected)]


def _transcript(text: str) -> list[Turn]:
    before, *said = _SPEAKER.split(text)
    if before.strip() or not said:
        raise UserError("`chosen` and `rejected` need a `prompt`.")
    turns = read_turns(
        [{"role": role, "content": words} for role, words in zip(said[::2], said[1::2], strict=True)], False
    )
    return as_context(turns[:-1]) + turns[-1:]
