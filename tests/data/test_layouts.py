import json

import datasets
import pytest

from moe_ft import UserError, load_examples
from tests.data.templates import PARAMETERS, TOOLS, answers, calling, result, tokenizer_for, turn
from tests.tiny import tiny_tokenizer

FUNCTION = TOOLS[0]["function"]
CALL_TEXT = '{"name": "tide", "arguments": {"port": "Orby"}}'
ORBY = {"port": "Orby"}
AGENT = {
    "messages": [
        turn("system", "Be brief."),
        turn("user", "Tide?"),
        calling("Orby", reasoning_content="Look."),
        result('{"at": 2}'),
        turn("assistant", "Two."),
    ],
    "tools": TOOLS,
}
SCHEMALESS = {"name": "tide", "description": "Next high tide."}
THE_SAME_AGENT = {
    "OpenAI's older function calls": {
        "messages": [
            *AGENT["messages"][:2],
            turn("assistant", None, reasoning="Look.", function_call={"name": "tide", "arguments": '{"port":"Orby"}'}),
            turn("function", '{"at": 2}', name="tide"),
            turn("assistant", "Two.", weight=1),
        ],
        "functions": [FUNCTION],
        "parallel_tool_calls": False,
    },
    "LLaMA-Factory": {
        "conversations": [
            {"from": "human", "value": "Tide?"},
            {"from": "function_call", "value": f"<think>\nLook.\n</think>\n\n{CALL_TEXT}"},
            {"from": "observation", "value": '{"at": 2}'},
            {"from": "gpt", "value": "Two."},
        ],
        "system": "Be brief.",
        "tools": json.dumps([FUNCTION]),
    },
    "ms-swift": {
        "messages": [
            *AGENT["messages"][:2],
            turn("assistant", "<think>Look.</think>"),
            turn("tool_call", CALL_TEXT),
            turn("tool_response", '{"at": 2}'),
            turn("assistant", "Two.", loss=True),
        ],
        "tools": json.dumps(TOOLS),
    },
    "Anthropic": {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            turn("user", [{"type": "text", "text": "Tide?"}]),
            turn(
                "assistant",
                [
                    {"type": "thinking", "thinking": "Look.", "signature": "x"},
                    {"type": "tool_use", "id": "toolu_1", "name": "tide", "input": ORBY},
                ],
            ),
            turn("user", [{"type": "tool_result", "tool_use_id": "toolu_1", "content": '{"at": 2}'}]),
            turn("assistant", [{"type": "text", "value": "Two."}]),
        ],
        "tools": [SCHEMALESS | {"input_schema": PARAMETERS}],
    },
    "Gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Tide?"}]},
            {
                "role": "model",
                "parts": [{"text": "Look.", "thought": True}, {"functionCall": {"name": "tide", "args": ORBY}}],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": {"at": 2}}}]},
            {"role": "model", "parts": [{"text": "Two."}]},
        ],
        "tools": [{"functionDeclarations": [FUNCTION]}],
    },
    "Bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "Be brief."}],
        "messages": [
            turn("user", [{"text": "Tide?"}]),
            turn(
                "assistant",
                [
                    {"reasoningContent": {"reasoningText": {"text": "Look."}}},
                    {"toolUse": {"toolUseId": "1", "name": "tide", "input": ORBY}},
                ],
            ),
            turn("user", [{"toolResult": {"toolUseId": "1", "content": [{"json": {"at": 2}}]}}]),
            turn("assistant", [{"text": "Two."}]),
        ],
        "toolConfig": {"tools": [{"toolSpec": SCHEMALESS | {"inputSchema": {"json": PARAMETERS}}}]},
    },
}


@pytest.mark.parametrize("layout", THE_SAME_AGENT)
def test_every_vendors_layout_gives_the_same_tokens(layout):
    tokenizer = tokenizer_for("qwen3")
    examples = load_examples([THE_SAME_AGENT[layout]], tokenizer)
    assert answers(tokenizer, examples) == answers(tokenizer, load_examples([AGENT], tokenizer))
    assert not examples.notes


def test_a_row_renders_the_same_beside_rows_with_other_keys():
    tokenizer = tokenizer_for("qwen3")
    other = calling("Skell")
    other["tool_calls"][0]["function"]["arguments"]["day"] = "Monday"
    rows = [AGENT, {"messages": [turn("user", "Hi"), other], "tools": None}]
    together = load_examples(datasets.Dataset.from_list(rows), tokenizer)
    assert answers(tokenizer, together) == answers(tokenizer, load_examples(rows, tokenizer))


def shown(row, **columns):
    """The example with what carries loss in brackets, and the template's tokens shortened."""
    tokenizer = tiny_tokenizer()
    (example,) = load_examples([row], tokenizer, **columns)
    text, place = "", 0
    for prompt, trained in answers(tokenizer, [example]):
        text += tokenizer.decode(prompt)[place:] + f"[{trained}]"
        place = len(tokenizer.decode(prompt) + trained)
    for token, short in {"<|system|>": "S:", "<|user|>": "U:", "<|assistant|>": "A:", "<|end|>": "|"}.items():
        text = text.replace(token, short)
    return text


Q, A, B = turn("user", "q"), turn("assistant", "a"), turn("assistant", "b")


@pytest.mark.parametrize(
    "row, expected",
    [
        ({"instruction": "Do", "input": "this", "output": "a"}, "U:Do\n\nthis|A:[a|]"),
        ({"instruction": "Do", "context": "c", "response": "a", "category": "qa"}, "U:Do\n\nc|A:[a|]"),
        ({"instruction": "q", "output": "b", "system": "s", "history": [["p", "a"]]}, "S:s|U:p|A:[a|]U:q|A:[b|]"),
        ({"query": "q", "response": "b", "history": '[["p", "a"]]'}, "U:p|A:[a|]U:q|A:[b|]"),
        ({"system_prompt": "s", "question": "q", "response": "a", "id": 1}, "S:s|U:q|A:[a|]"),
        ({"context": "c", "question": "q", "answer": "a"}, "U:c\n\nq|A:[a|]"),
        ({"context": "c", "question": "q", "answers": {"text": ["a"], "answer_start": [0]}}, "U:c\n\nq|A:[a|]"),
        ({"text": "Orby is here.", "question": "Where?", "answer": "a"}, "U:Orby is here.\n\nWhere?|A:[a|]"),
        ({"instruction": "Do", "output": "a", "text": "### Do\n### a"}, "U:Do|A:[a|]"),
        ({"prompt": "q", "input": "i", "completion": "a"}, "U:q\n\ni|A:[a|]"),
        ({"question": "q", "choices": ["x", "y"], "answer": "B"}, "U:q\n\nA: x\nB: y|A:[B|]"),
        ({"question": "q", "A": "x", "B": "y", "answer": "B"}, "U:q\n\nA: x\nB: y|A:[B|]"),
        ({"question": "q", "choices": {"label": ["1"], "text": ["x"]}, "answerKey": "1"}, "U:q\n\n1: x|A:[1|]"),
        ({"Question": "q", "Complex_CoT": "r", "Response": "a"}, "U:q|A:[<think>\nr\n</think>\n\na|]"),
        *(({"text": "q", name: "a"}, "U:q|A:[a|]") for name in ("category", "labels", "sentiment", "completion")),
        ({"text": "q", "label": 3, "label_text": "a"}, "U:q|A:[a|]"),
        ({"text": "plain", "url": "x", "doc_id": 4}, "p[lain|]"),
        ({"text": "plain<|end|>"}, "p[lain|]"),
        ({"prompt": "q", "completion": [{"type": "PER", "text": "Bo"}]}, 'U:q|A:[[{"type": "PER", "text": "Bo"}]|]'),
        ({"prompt": "q", "completion": 0}, "U:q|A:[0|]"),
        ({"prompt": [Q, A, Q], "completion": [B]}, "U:q|A:a|U:q|A:[b|]"),
        ({"conversations": [{"from": f, "value": f[0]} for f in ("system", "human", "gpt")]}, "S:s|U:h|A:[g|]"),
        ({"conversation": [{"human": "q", "assistant": "a"}], "system": "s"}, "S:s|U:q|A:[a|]"),
        ({"messages": [Q, A], "prompt": "q", "context": "c"}, "U:c\n\nq|A:[a|]"),
        ({"messages": [turn("system", "t"), Q, A], "system": "s"}, "S:s|S:t|U:q|A:[a|]"),
        ({"messages": [turn("developer", "d"), Q, A]}, "S:d|U:q|A:[a|]"),
        ({"messages": [turn("assistant", "plain")]}, "p[lain|]"),
        *(
            ({"messages": [Q, A | mark, Q, B]}, "U:q|A:a|U:q|A:[b|]")
            for mark in ({"weight": 0}, {"loss": False}, {"train": False}, {"training": False}, {"masked": True})
        ),
        ({"messages": [Q, turn("assistant", ""), Q, B]}, "U:q|A:|U:q|A:[b|]"),
        ({"messages": [Q, turn("assistant", "a<|end|>")]}, "U:q|A:[a|]"),
        ({"segments": [{"label": False, "text": "q "}, {"label": True, "text": "a"}]}, "q [a|]"),
        ({"prompt": "q", "completion": "a", "label": True}, "U:q|A:[a|]"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "U:q|A:[a|]"),
        ({"prompt": "q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, "U:q|A:[a|]"),
        ({"messages": [Q, B, Q], "chosen": A, "rejected": B}, "U:q|A:b|U:q|A:[a|]"),
        ({"messages": [Q, A], "rejected_response": "b"}, "U:q|A:[a|]"),
        ({"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [B]}, "U:q|A:[a|]"),
        ({"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"}, "U:q|A:[a|]"),
        ({"prompt": str([Q]), "completion": str([A])}, "U:q|A:[a|]"),
        ({"chosen": str([Q, A]), "rejected": json.dumps([Q, B])}, "U:q|A:[a|]"),
        ({"question": "q", "answers": str({"text": ["a"]})}, "U:q|A:[a|]"),
        ({"text": "It is a. What?", "question": "What?", "answer": "a"}, "U:It is a. What?|A:[a|]"),
        ({"question": "q", "option1": "x", "option2": "y", "answer": "2"}, "U:q\n\n1: x\n2: y|A:[2|]"),
        ({"conversation": [{"input": "q", "output": "a"}]}, "U:q|A:[a|]"),
        ({"conversations": ["q", "a"]}, "U:q|A:[a|]"),
        ({"prompt": "q", "completion": "a<|end|>\n"}, "U:q|A:[a|]"),
        ({"input_ids": [65, 66, 67], "completion_mask": [0, 0, 1]}, "ab[c]"),
        ({"input_ids": [0, 65, 66, 67], "attention_mask": [0, 1, 1, 1], "labels": [0, 65, -100, 67]}, "ab[c]"),
    ],
)
def test_what_a_row_trains(row, expected):
    assert shown(row) == expected


def test_named_columns():
    assert shown({"Q": "q", "A": 7, "context": "c"}, prompt="q", completion="a") == "U:c\n\nq|A:[7|]"
    assert shown({"body": "plain", "label": 1}, text="body") == "p[lain|]"
    assert shown({"prompt": "q", "completion": "a", "context": "c"}, ignore=["Context"]) == "U:q|A:[a|]"
    for columns in ({"text": "body"}, {"messages": "chat"}, {"prompt": "text", "completion": "answer"}):
        with pytest.raises(UserError, match="No row was read by --"):
            shown({"text": "plain"}, **columns)


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"text": "Good film", "mood": "happy"}, "there is `mood`.*--text_column text.*--completion_column"),
        ({"messages": [Q, A], "images": ["quay.jpg"]}, "`images`, and only text"),
        ({"messages": [turn("user", [{"type": "image_url", "image_url": {}}]), A]}, "only text"),
        ({"contents": [{"role": "user", "parts": [{"inlineData": {}}]}]}, "only text"),
        ({"question": "q", "answer": "a", "image_path": "y.png"}, "`image_path`, and only text"),
        ({"prompt": "q", "completion": "a", "target_language": "fr"}, "--ignore_columns target_language"),
        ({"messages": [Q, A], "choices": ["x", "y"]}, "may depend on `choices`"),
        ({"messages": [Q, A], "instruction": "Be rude"}, "may depend on `instruction`"),
        ({"messages": [Q, A | {"weight": 0.5}]}, "`weight` is 0.5"),
        ({"messages": [Q, A | {"training_detail": [{"end_offset": 1, "train": False}]}]}, "only part of an answer"),
        ({"messages": [Q, turn("assistant", [{"type": "text", "text": "a"}, {"type": "x"}])]}, "no known kind"),
        ({"question": "q", "choices": ["x", "y"], "answer": 1}, "count from 0 or from 1"),
        ({"prompt": "q", "completion": "a", "label": 0}, "true or false"),
        ({"prompt": "q", "Prompt": "p", "completion": "a"}, "both `prompt` and `Prompt`"),
        ({"input_ids": [50, 60], "labels": 1}, "`labels` must be a list of integers, one for each"),
        ({"input_ids": [50, 60], "labels": [60, -100]}, "Do not shift"),
        ({"input_ids": "[50, 60]"}, "`input_ids` must be a list of integers"),
        ({"input_ids": [50, 70000]}, "the id 70000 is not among the 260"),
        ({"input_ids": [5, 6, 7], "position_ids": [0, 1, 0]}, "packs several"),
    ],
)
def test_a_row_that_would_train_something_else_is_refused(row, cause):
    with pytest.raises(UserError, match=f"row 2: .*{cause}"):
        load_examples([{"text": "fine"}, row], tiny_tokenizer())


def test_whatever_is_left_out_is_counted():
    rows = [
        {"prompt": "q", "completion": "a", "rating": 4, "id": 1, "title": "t"},
        {"prompt": "q", "completion": float("nan")},
        {"prompt": None, "completion": "a"},
        {"prompt": "q", "completion": "a", "label": False},
        {"messages": [Q, A], "weight": 0},
        {"messages": [Q, A | {"mood": "glad"}, Q]},
        {"prompt": "q", "chosen": "a", "rejected": "b"},
    ]
    assert load_examples(rows, tiny_tokenizer()).notes == {
        "rows with the column `rating`, which is not used": 1,
        "rows with the column `title`, which is not used": 1,
        "rows dropped: blank, or without an answer to learn": 2,
        "rows dropped: marked as not to be learned": 2,
        "conversations with turns after their last answer, which are left out": 1,
        "rows with `mood`, which the chat template does not read": 1,
        "preference pairs: the chosen answer is learned, and the rejected one is not used": 1,
    }


def test_text_that_spells_its_own_start_token_gets_no_second_one():
    tokenizer = tiny_tokenizer(extra_tokens=["<s>"])
    tokenizer.bos_token, tokenizer.add_bos_token = "<s>", True
    assert {tokenizer.decode(e.ids) for e in load_examples(["<s>a<|end|>", "a"], tokenizer)} == {"<s>a<|end|>"}


def test_without_a_template_a_pair_is_joined_as_text():
    tokenizer = tiny_tokenizer(None)
    (example,) = load_examples([{"prompt": "Q<|end|>", "completion": "A"}], tokenizer)
    assert (tokenizer.decode(example.ids), answers(tokenizer, [example])[0][1]) == ("Q<|end|>\nA<|end|>", "A<|end|>")
    assert example.ids.tolist().count(tokenizer.eos_token_id) == 1
    with pytest.raises(UserError, match="no chat template.*--chat_template FILE"):
        load_examples([{"messages": [Q, A]}], tokenizer)
