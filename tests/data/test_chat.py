import re
from importlib.resources import files

import datasets
import numpy as np
import pytest

from moe_ft import load_examples
from moe_ft.data.examples import Encoder
from tests.tiny import tiny_tokenizer

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Adds.",
            "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "A."}}},
        },
    }
]
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "add", "arguments": {"a": 1}}}


def turn(role, content, **extra):
    return {"role": role, "content": content, **extra}


CONVERSATIONS = {
    "single": [turn("user", "Hi"), turn("assistant", "Hello")],
    "several": [
        turn("system", "Be kind"),
        turn("user", "One"),
        turn("assistant", "One"),
        turn("user", "Two"),
        turn("assistant", "2"),
    ],
    "thinking": [
        turn("user", "A?"),
        turn("assistant", "a", reasoning_content="first", thinking="first"),
        turn("user", "B?"),
        turn("assistant", "b", reasoning_content="second", thinking="second"),
    ],
    "tools": [
        turn("user", "Add"),
        turn("assistant", "", tool_calls=[CALL]),
        turn("tool", "2", tool_call_id="abcdefghi"),
        turn("assistant", "Two"),
    ],
}


def template(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(name):
    text = template(name)
    tokenizer = tiny_tokenizer(text, sorted({*re.findall(r"<\|[a-z_]+\|>|\[/?[A-Z_]{4,}\]", text), "<s>", "</s>"})[:40])
    tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
    return tokenizer


def runs(tokenizer, ids, mask):
    edges = np.flatnonzero(np.diff(np.r_[0, np.asarray(mask, int), 0])).reshape(-1, 2)
    return [tokenizer.decode(ids[start:end]).strip() for start, end in edges]


@pytest.mark.parametrize("kind", CONVERSATIONS)
@pytest.mark.parametrize(
    "name",
    ["qwen3", "qwen2_5", "qwen3_instruct_2507", "mistral_7b_v0_3", "mistral_nemo", "gptoss", "llama3_1", "smollm2"],
)
def test_only_answers_carry_loss(name, kind):
    messages, tools = CONVERSATIONS[kind], TOOLS if kind == "tools" else None
    tokenizer = tokenizer_for(name)
    (example,) = load_examples([{"messages": messages, "tools": tools}], tokenizer, max_length=9999)
    assert example.ids.tolist() == tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
    marked = tokenizer.apply_chat_template(
        messages, tools=tools, chat_template=template(f"{name}_training"), return_assistant_tokens_mask=True
    )
    ours, theirs = (
        runs(tokenizer, example.ids, example.labelled),
        runs(tokenizer, marked["input_ids"], marked["assistant_masks"]),
    )
    if marked["input_ids"] == example.ids.tolist():
        assert ours == theirs
    else:  # TRL's version keeps earlier thinking, which the model's own template drops
        assert len(ours) == len(theirs) and ours[-1].endswith(theirs[-1][-12:])
        assert all(
            reference.endswith(answer) or reference[:-10].endswith(answer[:-7])
            for answer, reference in zip(ours[:-1], theirs, strict=False)
        )


def test_a_template_that_prints_the_date_can_be_pinned():
    tokenizer = tiny_tokenizer("{{ strftime_now('%B %d, %Y') }}" + tiny_tokenizer().chat_template)
    (example,) = Encoder(tokenizer, date="2020-02-03").load([{"messages": CONVERSATIONS["single"]}])
    assert tokenizer.decode(example.ids).startswith("February 03, 2020<|user|>")
    assert tokenizer.decode(example.ids[example.labelled]) == "Hello<|end|>"  # the end token is also the padding


def test_a_row_renders_the_same_beside_rows_with_other_keys():
    tokenizer, rows = (
        tokenizer_for("qwen3"),
        [{"messages": CONVERSATIONS[kind]} for kind in ("single", "tools", "thinking")],
    )
    together = load_examples(datasets.Dataset.from_list(rows), tokenizer)
    for row, example in zip(rows, together, strict=True):
        assert example.ids.tolist() == load_examples([row], tokenizer)[0].ids.tolist()


def test_assistant_turns_in_a_prompt_are_context(tokenizer):
    messages = CONVERSATIONS["several"]
    (example,) = load_examples([{"prompt": messages[:-1], "completion": messages[-1:]}], tokenizer)
    assert runs(tokenizer, example.ids, example.labelled) == ["2<|end|>"]


def test_without_a_template_a_pair_is_joined_as_text():
    tokenizer = tiny_tokenizer(None)
    (example,) = load_examples([{"prompt": "Q", "completion": "A"}], tokenizer)
    assert (tokenizer.decode(example.ids), runs(tokenizer, example.ids, example.labelled)) == (
        "Q\nA<|end|>",
        ["A<|end|>"],
    )
