"""The base model's own broad sample of text and conversations. It writes the requests as well as the answers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from itertools import cycle

import numpy as np
import yaml

from moe_ft.data.chat.format import MARK
from moe_ft.data.conversation import Conversation, Json, Turn
from moe_ft.data.encoder import Encoder
from moe_ft.example import Example, repeats_itself
from moe_ft.retention.writer import Ask, Writer, Written, prompt_of

# For each kind: its share of the tokens, and about how many one sample takes with its prompt.
KINDS = {
    "text": (0.28, 80),
    "request": (0.16, 45),
    "whole answer": (0.08, 170),
    "turns": (0.09, 90),
    "system": (0.03, 60),
    "tools": (0.06, 200),
    "refusal": (0.015, 45),
    "long input": (0.055, 550),
    "near": (0.23, 65),
}
BARE_CALL = "bare call"  # a kind that is made from the tools' samples
# Many short samples cover more ground than a few long ones, and answers are lost at their start.
TEXT_TOKENS, TURN_TOKENS, ANSWER_TOKENS, WHOLE_ANSWER_TOKENS = 80, 28, 24, 192
_MIN_TEXT_TOKENS = 8
_SIZE_OF_A_START = ANSWER_TOKENS // 3
_LONG_INPUT_TEXTS = (6, 3, 12, 6, 24)  # later ones exist only in a large replay
_MOST_INSTRUCTIONS = 256
_REQUESTS_FOR_TOOLS = 5  # to one set of tools: its definitions cost far more than a call does, and are computed once
_TOOL_WORD = re.compile(r"\b[a-z]{5,12}\b")
OPENERS = yaml.safe_load((files("moe_ft.retention") / "openers.yaml").read_text(encoding="utf-8"))


@dataclass(frozen=True, eq=False)
class Sample(Example):
    kind: str = ""
    stem: str = ""  # names a long beginning that it shares with other samples, which are then drawn with it


@dataclass(frozen=True)
class BroadSample:
    samples: list[Sample]
    instructions: list[str]  # requests that can be made of any text
    exchanges: list[tuple[Turn, ...]]  # a request and its answer, to begin a conversation with


def kind_of(example: Example) -> str:
    return example.kind if isinstance(example, Sample) else "given"


def places_by_stem(examples: Sequence[Example]) -> list[list[int]]:
    """The places of the samples that have the same stem. Any other sample is a group by itself."""
    groups: dict[str | int, list[int]] = {}
    for place, example in enumerate(examples):
        stem = example.stem if isinstance(example, Sample) else ""
        groups.setdefault(stem or place, []).append(place)
    return list(groups.values())


def start_of_an_answer(prompt: np.ndarray, kind: str, stem: str) -> Sample:
    """Its one labelled token stands for any answer: the base's prediction there is all that is used."""
    example = Example.of([*prompt, 0], len(prompt))
    return Sample(example.ids, example.labelled, kind=kind, stem=stem)


def size_of(example: Example) -> int:
    """The tokens that its KL is a mean over. A few starts alone would otherwise give a step a far larger gradient."""
    return _SIZE_OF_A_START if is_a_start(example) else example.label_count


def is_a_start(example: Example) -> bool:
    return isinstance(example, Sample) and bool(example.stem) and example.label_count == 1


def count_of(kind: str, tokens: int) -> int:
    share, size = KINDS[kind]
    return round(tokens * share / size)


def user(*parts: str) -> Turn:
    return Turn("user", "\n\n".join(parts))


def answer_to(kind: str, number: int, *turns: Turn, tools: tuple[Json, ...] = ()) -> Ask:
    """Every other one thinks first. Templates without that switch ignore it."""
    limit = WHOLE_ANSWER_TOKENS if kind == "whole answer" else ANSWER_TOKENS * (2 if tools else 1)
    return Ask(kind, limit, Conversation(turns, tools, options={"enable_thinking": number % 2 == 1}))


def samples_of(written: Sequence[Written]) -> list[Sample]:
    """Texts and answers, without those that loop."""
    samples = []
    for one in written:
        is_text = one.ask.conversation is None
        if one.ask.fills_a_turn or repeats_itself(one.tokens) or (is_text and len(one.tokens) < _MIN_TEXT_TOKENS):
            continue
        example = Example.of([*one.prompt, *one.tokens], 1 if is_text else len(one.prompt) - len(one.ask.so_far))
        stem = repr(one.ask.conversation.tools) if one.ask.conversation and one.ask.conversation.tools else ""
        samples.append(Sample(example.ids, example.labelled, kind=one.ask.kind, stem=stem))
    return samples


def broad_sample(writer: Writer, tokens: int) -> BroadSample:
    """It depends on the model alone, so it is cached. With near replay, it comes to about `tokens`."""
    if not writer.encoder.tokenizer.chat_template:
        texts = [Ask("text", TEXT_TOKENS, opener=opener) for opener in _openers("text", max(tokens // TEXT_TOKENS, 4))]
        return BroadSample(samples_of(writer.write(texts, "Writing text")), [], [])
    material = writer.write(_material(tokens), "Writing text and requests")
    instructions = [re.split(r"[:\n]", text)[0].strip() for text in _texts(material, "instruction")]
    first = writer.write(_first_answers(material, instructions, tokens), "Writing answers")
    finished = writer.past_thinking([one for one in first if one.ask.kind == "whole answer"], "Finishing answers")
    exchanges = [exchange for one in first if one.ask.kind == "request" and (exchange := _exchange(one))]
    requests = writer.write(_later_requests(exchanges, material, tokens), "Writing later turns")
    later = writer.write([answer_in_place(number, one) for number, one in enumerate(requests)], "Answering them")
    bare_calls = _without_definitions([one for one in later if one.ask.kind == "tools"], writer.encoder)
    return BroadSample(samples_of([*material, *first, *finished, *later, *bare_calls]), instructions, exchanges)


def _without_definitions(calls: Sequence[Written], encoder: Encoder) -> Iterator[Written]:
    """The same requests and calls. They hold a call's form for a fifth of the tokens, so the anchor sees it often."""
    for call in calls:
        assert call.ask.conversation
        ask = replace(call.ask, kind=BARE_CALL, conversation=replace(call.ask.conversation, tools=()))
        if (prompt := prompt_of(ask, encoder)) is not None:
            yield replace(call, ask=ask, prompt=prompt)


def _openers(name: str, count: int) -> list[str]:
    groups = OPENERS[name]
    openers = [opener for group in groups.values() for opener in group] if isinstance(groups, dict) else groups
    order = np.random.default_rng(0).permutation(max(count, len(openers)))[:count]
    return [openers[place % len(openers)].rstrip(" ") for place in order]


def _texts(written: Sequence[Written], kind: str) -> list[str]:
    return [one.text.strip() for one in written if one.ask.kind == kind]


def _material(tokens: int) -> list[Ask]:
    request, system = Conversation((user(MARK),)), Conversation((Turn("system", MARK), user("Hello")))
    wanted = {
        "request": (request, max(sum(count_of(kind, tokens) for kind in ("request", "whole answer", "system")), 2)),
        "refusal": (request, count_of("refusal", tokens)),
        "instruction": (request, min(max(count_of("near", tokens), 1), _MOST_INSTRUCTIONS)),
        "system": (system, count_of("system", tokens)),
    }
    asks = [Ask("text", TEXT_TOKENS, opener=opener) for opener in _openers("text", max(count_of("text", tokens), 2))]
    for kind, (conversation, count) in wanted.items():
        asks += [Ask(kind, TURN_TOKENS, conversation, opener) for opener in _openers(kind, count)]
    return asks


def _first_answers(material: Sequence[Written], instructions: Sequence[str], tokens: int) -> list[Ask]:
    requests, texts = _texts(material, "request"), cycle(_texts(material, "text"))
    prompts: list[tuple[str, tuple[Turn, ...]]] = [
        ("system", (Turn("system", system), user(requests.pop()))) for system in _texts(material, "system")
    ]
    whole = count_of("whole answer", tokens)
    prompts += [("whole answer" if place < whole else "request", (user(text),)) for place, text in enumerate(requests)]
    prompts += [("refusal", (user(text),)) for text in _texts(material, "refusal")]
    for _, length, instruction in zip(
        range(count_of("long input", tokens)), cycle(_LONG_INPUT_TEXTS), cycle(instructions)
    ):
        prompts.append(("long input", (user(f"{instruction}:", *(next(texts) for _ in range(length))),)))
    return [answer_to(kind, number, *turns) for number, (kind, turns) in enumerate(prompts)]


def _exchange(answer: Written) -> tuple[Turn, ...] | None:
    assert answer.ask.conversation
    if answer.ask.conversation.options["enable_thinking"]:
        return None
    text = answer.whole_sentences or answer.text.strip()
    return (*answer.ask.conversation.turns, Turn("assistant", text)) if text else None


def _later_requests(exchanges: Sequence[tuple[Turn, ...]], material: Sequence[Written], tokens: int) -> list[Ask]:
    asks = []
    for number, opener in enumerate(_openers("follow_up", count_of("turns", tokens) if exchanges else 0)):
        lengths = 2 if number % 3 == 2 else 1
        history = [turn for place in range(number, number + lengths) for turn in exchanges[place % len(exchanges)]]
        asks.append(Ask("turns", TURN_TOKENS, Conversation((*history, user(MARK))), opener))
    rng = np.random.default_rng(0)
    subjects = sorted(set(_TOOL_WORD.findall(" ".join(_texts(material, "request"))))) or ["record"]
    for _ in range(count_of("tools", tokens)):
        tools = tuple(_tool(str(subject), rng) for subject in rng.choice(subjects, rng.integers(1, 3)))
        request = Conversation((user(MARK),), tools)
        asks += [Ask("tools", TURN_TOKENS, request, opener) for opener in _openers("tool_request", _REQUESTS_FOR_TOOLS)]
    return asks


def _tool(subject: str, rng: np.random.Generator) -> Json:
    """About something that the model itself brought up."""
    verb, parameter = (str(rng.choice(OPENERS[name])) for name in ("tool_verbs", "tool_parameters"))
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    description = f"{verb.capitalize()} {subject} by {parameter}."
    function = {"name": f"{verb}_{subject}", "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def answer_in_place(number: int, request: Written) -> Ask:
    conversation = request.ask.conversation
    assert conversation
    turns = *conversation.turns[:-1], user(request.text.strip())
    return answer_to(request.ask.kind, number, *turns, tools=conversation.tools)
