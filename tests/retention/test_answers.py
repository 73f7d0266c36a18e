from types import SimpleNamespace

import pytest
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from moe_ft import MoEAdapter, protect
from moe_ft.callbacks import AnchorCallback, ShieldCallback
from moe_ft.data.conversation import Turn
from moe_ft.data.encoder import Encoder
from moe_ft.data.examples import Examples
from moe_ft.example import Example
from moe_ft.retention.answers import labelled_at_answers, opening_symbols
from moe_ft.retention.job import Job
from moe_ft.retention.near import near_starts
from moe_ft.retention.replay import gather_replay
from moe_ft.retention.sampling import Sample, kind_of
from moe_ft.retention.starts import answer_starts
from tests.callbacks.trainers import SETTINGS
from tests.data.templates import NAMES, TOOLS, calling, result, tokenizer_for, turn
from tests.retention.test_sink import with_a_sink
from tests.tiny import chat_rows, tiny_model


def chat(answer, request="Parse this.", **extra):
    return {"messages": [turn("user", request), turn("assistant", answer, **extra)]}


@pytest.mark.parametrize("name", NAMES)
def test_a_chat_that_is_labelled_whole_is_told_from_text_and_its_symbol_is_found(name):
    encoder = Encoder(tokenizer_for(name))
    turns = [*chat("Fine.")["messages"], *chat("{a}", "And that?")["messages"]]
    whole, text = (Example.of(encoder.tokens.encode(text)) for text in (encoder.chat.render(turns), "Plain words."))
    found, unchanged = labelled_at_answers([whole, text], encoder)
    answer = encoder.tokens.decode(found.ids[found.labelled])
    assert "{a}" in answer and "that" not in answer and unchanged is text
    symbols = opening_symbols([found, *encoder.load([chat("{a}")])], encoder)
    assert [symbol.strip() for symbol in symbols] == ["{", "{"]


@pytest.mark.parametrize("answer, symbol", [("是的", ""), ("😀 yes", "😀"), ("\n{a}", "\n{"), ("yes", "")])
def test_a_symbol_is_a_whole_character(answer, symbol, tokenizer):
    encoder = Encoder(tokenizer)
    assert list(opening_symbols(encoder.load([chat(answer)]), encoder)) == [symbol]


def test_thinking_is_no_symbol_and_cuts_end_after_it():
    encoder = Encoder(tokenizer_for("qwen3"))
    assert list(opening_symbols(encoder.load([chat("yes"), chat("yes", reasoning_content="Hm.")]), encoder)) == ["", ""]
    text = Example.of(encoder.tokens.encode("abcdefghijk"))
    (cut,) = answer_starts([Sample(text.ids, text.labelled, kind="text")], encoder)
    assert encoder.tokens.decode(cut.ids[:-1]).endswith("assistant\n<think>\n\n</think>\n\n")


def test_cuts_end_where_the_answer_begins_in_a_model_that_always_thinks():
    encoder = Encoder(tokenizer_for("gptoss"))
    text = Example.of(encoder.tokens.encode("abcdefghijk"))
    (cut,) = answer_starts([Sample(text.ids, text.labelled, kind="text")], encoder)
    broad = SimpleNamespace(instructions=["Sum it up."], exchanges=[(Turn("user", "Why?"),)])
    near = near_starts(encoder, broad, ["My card."], 10_000)[0]
    assert all(encoder.tokens.decode(one.ids[:-1]).endswith("<|channel|>final<|message|>") for one in (cut, near))


@pytest.mark.parametrize("answer, has_some", [("<b>", True), ('<tool_call>{"name": "tide"}', False)])
def test_no_answers_are_made_to_begin_as_a_tool_call_does(answer, has_some, tokenizer):
    encoder = Encoder(tokenizer)
    replay = gather_replay(tiny_model(), Job(encoder.load([chat(answer)]), encoder), 1500)
    assert any(encoder.tokens.decode(one.ids[~one.labelled]).endswith("<") for one in replay) == has_some


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "gptoss"])
@pytest.mark.parametrize("calls", [False, True])
def test_a_call_before_the_last_answer_counts_in_a_chat_that_is_labelled_whole(name, calls):
    encoder = Encoder(tokenizer_for(name))
    turns = [turn("user", "Tide?"), *([calling("Hull"), result("Noon")] if calls else []), turn("assistant", "Noon.")]
    text = encoder.tokenizer.apply_chat_template(turns, tools=TOOLS, tokenize=False)
    assert Job(Examples.store([Example.of(encoder.tokens.encode(text))]), encoder).calls_tools == calls


@pytest.mark.parametrize("texts, is_slowed", [(0, False), (2, True)])
def test_trls_messages_get_the_guards_of_a_chat_and_a_little_text_is_noticed(texts, is_slowed, tokenizer, tmp_path):
    chats = [chat(row["completion"], 8 * row["prompt"])["messages"] for row in chat_rows(200)]
    rendered = [tokenizer.apply_chat_template(messages, tokenize=False) for messages in chats]
    data = Dataset.from_dict({"text": rendered + ["Plain words."] * texts} if texts else {"messages": chats})
    model, args = MoEAdapter(with_a_sink(1)).add_lora().model, SFTConfig(tmp_path, bf16=False, **SETTINGS)
    args.max_steps = 1
    trainer = protect(SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer), replay_tokens=700)
    trainer.train()
    callbacks = {type(callback): callback for callback in trainer.callback_handler.callbacks}
    assert {"near", "cut"} <= set(map(kind_of, callbacks[AnchorCallback].teacher.examples))
    assert bool(callbacks[ShieldCallback].slowed) == is_slowed
