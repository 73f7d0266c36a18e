"""Rewrites a conversation so that a template keeps all of it. Each rewrite is counted in the notes."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from moe_ft.data.chat.abilities import Abilities
from moe_ft.data.chat.format import TemplateRefusal
from moe_ft.data.conversation import Conversation, Notes, Turn, with_context

# Some models leave out the opening tag, since their prompt ends with it.
_TAGGED_REASONING = re.compile(r"\s*(?:<think>(.*?)</think>|(.*?)\n</think>\n)\s*", re.DOTALL)


def convert(conversation: Conversation, can: Abilities, notes: Notes) -> Conversation:
    for step in (_spelled_ends, _tools, _documents, _instructions, _reasoning, _calls, _repeated_roles):
        conversation = step(conversation, can, notes)
    return conversation


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _spelled_ends(conversation: Conversation, can: Abilities, notes: Notes) -> Conversation:
    """Some data ends each answer with the end token, which the template adds too."""
    ends = tuple(filter(None, (can.chat.terminator, can.chat.tokenizer.eos_token)))
    turns = list(conversation.turns)
    for index, turn in enumerate(turns):
        if turn.role == "assistant" and (text := turn.content.rstrip()).endswith(ends):
            notes["answers that spell their end token, which is trained once"] += 1
            turns[index] = replace(turn, content=text.removesuffix(ends[-1]).removesuffix(ends[0]))
            conversation = replace(conversation, turns=tuple(turns))
    return conversation


def _tools(conversation: Conversation, can: Abilities, notes: Notes) -> Conversation:
    if not conversation.tools or can.tools:
        return conversation
    notes["rows with tools that the template does not print: listed in the system prompt, as they must be served"] += 1
    listing = "You can call these tools:\n" + "\n".join(json.dumps(t, ensure_ascii=False) for t in conversation.tools)
    first, *rest = conversation.turns
    if first.role in ("system", "developer"):
        turns = replace(first, content=_paragraphs(first.content, listing)), *rest
    else:
        turns = Turn("system", listing), first, *rest
    return replace(conversation, turns=turns, tools=())


def _documents(conversation: Conversation, can: Abilities, notes: Notes) -> Conversation:
    if not conversation.documents or can.documents:
        return conversation
    notes["rows with documents that the template does not print: put before the request"] += 1
    texts = ["\n".join(map(str, document.values())) for document in conversation.documents]
    return replace(conversation, turns=with_context(conversation.turns, _paragraphs(*texts)), documents=())


def _instructions(conversation: Conversation, can: Abilities, notes: Notes) -> Conversation:
    """An instruction takes the first place that the template has: its own role, `system`, or the next request."""
    if not any(turn.role in ("system", "developer") for turn in conversation.turns):
        return conversation
    turns, waiting = list[Turn](), ""
    for turn in conversation.turns:
        if turn.role == "developer" and (turns or not can.developer):
            notes["`developer` turns made `system` turns"] += 1
            turn = replace(turn, role="system")
        at_start = not turns or turns[-1].role in ("system", "developer") and len(turns) == 1
        if turn.role != "system":
            if waiting and turn.role != "user":
                turns.append(Turn("user", waiting))
            elif waiting:
                turn = replace(turn, content=_paragraphs(waiting, turn.content))
            turns.append(turn)
            waiting = ""
        elif not (can.system if at_start else can.late_system):
            notes["system turns that the template has no place for: put before the next request"] += 1
            waiting = _paragraphs(waiting, turn.content)
        elif at_start and turns and not can.several_systems:
            notes["system turns joined to the one before"] += 1
            turns[0] = replace(turns[0], content=_paragraphs(turns[0].content, turn.content))
        else:
            turns.append(turn)
    return replace(conversation, turns=tuple(turns))


def _reasoning(conversation: Conversation, can: Abilities, notes: Notes) -> Conversation:
    if not any(turn.reasoning or "</think>" in turn.content for turn in conversation.turns):
        return conversation
    turns, reasons = list[Turn](), False
    for turn in conversation.turns:
        tagged = _TAGGED_REASONING.match(turn.content) if turn.role == "assistant" else None
        inside = (tagged[1] or tagged[2] or "").strip() if tagged else ""
        reasons = reasons or turn.is_answer and bool(inside or turn.reasoning)
        if turn.reasoning and can.style.reasoning == "inline":
            notes["turns whose reasoning the template has no field for: put in <think> tags"] += 1
        already_in_place = can.style.reasoning == "inline" and not turn.reasoning and tagged and tagged[1] is not None
        if tagged and not already_in_place:
            turn = replace(turn, reasoning=_paragraphs(turn.reasoning, inside), content=turn.content[tagged.end() :])
        turns.append(turn)
    switch = {name: on for name, on in can.reasoning_switch.items() if reasons and name not in conversation.options}
    for name, on in switch.items():
        notes[f"rows with reasoning: rendered with {name}={json.dumps(on)}, as they must be served"] += 1
    return replace(conversation, turns=tuple(turns), options={**conversation.options, **switch})


def _calls(conversation: Conversation, can: Abilities, notes: Notes) -> Conversation:
    if not any(turn.calls for turn in conversation.turns):
        return conversation
    if not can.calls:
        raise TemplateRefusal("the model's chat template leaves out tool calls")
    turns, options = list[Turn](), dict(conversation.options)
    for turn, results in _steps(_paired(conversation.turns, can)):
        if turn.calls and turn.content.strip():
            fits = can.both_beside_call if turn.reasoning else can.text_beside_call
            if not fits and can.style.reasoning == "field" and can.reasoning_beside_call:
                notes["texts beside a call that the template has no place for: made its reasoning"] += 1
                turn = replace(turn, content="", reasoning=_paragraphs(turn.reasoning, turn.content))
                options = can.reasoning_switch | options
        if len(turn.calls) < 2 or can.parallel_calls:
            turns += [turn, *results]
            continue
        notes["turns with parallel calls, which the template does not take: made one call after another"] += 1
        for number, call in enumerate(turn.calls):
            turns.append(Turn("assistant", calls=(call,), learn=turn.learn) if number else replace(turn, calls=(call,)))
            turns += [result for result in results if result.call_id == call.id]
        turns += [result for result in results if result.call_id not in {call.id for call in turn.calls}]
    return replace(conversation, turns=tuple(turns), options=options)


def _steps(turns: Sequence[Turn]) -> Iterator[tuple[Turn, list[Turn]]]:
    """Each turn with the tools' results that follow it."""
    index = 0
    while index < len(turns):
        following = (turns[later] for later in range(index + 1, len(turns)))
        results = list(takewhile(lambda turn: turn.role == "tool", following))
        yield turns[index], results
        index += 1 + len(results)


def _paired(turns: Sequence[Turn], can: Abilities) -> list[Turn]:
    """Give every call an id that the template takes, and its result that id and the tool's name."""
    paired, count = list[Turn](), 0
    for turn, results in _steps(turns):
        calls = []
        for call in turn.calls:
            count += 1
            fits = call.id and (can.any_call_id or len(call.id) == 9 and call.id.isalnum())
            calls.append(call if fits else replace(call, id=f"call{count:05d}"))
        paired.append(replace(turn, calls=tuple(calls)))
        unanswered, ordered = list(range(len(calls))), list[tuple[int, Turn]]()
        for result in results:
            by_id = [number for number in unanswered if result.call_id and turn.calls[number].id == result.call_id]
            by_name = [number for number in unanswered if turn.calls[number].name == result.name]
            if candidates := by_id or by_name or unanswered:
                call = calls[candidates[0]]
                unanswered.remove(candidates[0])
                result = replace(result, call_id=call.id, name=result.name or call.name)
            ordered.append((candidates[0] if candidates else len(calls), result))
        # Most templates print no ids, so only their order ties results to calls.
        paired += [result for _, result in sorted(ordered, key=lambda entry: entry[0])]
    return paired


def _repeated_roles(conversation: Conversation, can: Abilities, notes: Notes) -> Conversation:
    turns = list(conversation.turns[:1])
    for turn in conversation.turns[1:]:
        last = turns[-1]
        repeats = (turn.role, turn.learn) == (last.role, last.learn) and turn.role != "tool" and not last.calls
        if repeats and turn.role != "system" and not can.repeated_roles:
            notes["turns joined to the one before, since the template wants speakers to alternate"] += 1
            reasoning = _paragraphs(last.reasoning, turn.reasoning)
            turns[-1] = replace(turn, content=_paragraphs(last.content, turn.content), reasoning=reasoning)
        else:
            turns.append(turn)
    return conversation if len(turns) == len(conversation.turns) else replace(conversation, turns=tuple(turns))
