"""What is trained is what is served, under every template that TRL ships."""

import random
import re
from collections import Counter

import pytest

from moe_ft import UserError, load_examples
from moe_ft.data.chat import exchanges
from moe_ft.data.encoder import Encoder
from tests.data.templates import (
    NAMES,
    TOOLS,
    answers,
    calling,
    result,
    template,
    tokenizer_for,
    turn,
    with_arguments_as_text,
)
from tests.tiny import tiny_tokenizer

STOPS = (
    *("</s>", "<|im_end|>", "<|end|>", "<|eot_id|>", "<|eot|>", "<turn|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>", "<|return|>", "<|content_model_end_sampling|>", "</assistant>"),
    "<|end_of_text|>",
)
CONVERSATIONS = {
    "one turn": [turn("user", "Bold?"), turn("assistant", "<b>No</b>")],
    "several turns": [turn("user", "One?"), turn("assistant", "No"), turn("user", "Two?"), turn("assistant", "Yes")],
    "reasoning": [
        turn("user", "One?"),
        turn("assistant", "Nope", reasoning_content="Seven thirteens"),
        turn("user", "Two?"),
        turn("assistant", "Yes", reasoning_content="Nothing divides"),
    ],
    "a call": [turn("user", "Tide?"), calling("Orby"), result("14:05"), turn("assistant", "Past two")],
}


def served_prompts(tokenizer, messages, tools, notes):
    """The generation prompt, as a server would make it, in each spelling that templates take."""
    options = {name: value != "false" and (value.strip('"') if '"' in value else True) for name, value in notes}
    inline = [
        {"role": m["role"], "content": f"<think>\n{m['reasoning_content']}\n</think>\n\n{m['content']}"}
        if "reasoning_content" in m
        else m
        for m in messages
    ]
    without_content = [m | {"content": None} if "tool_calls" in m else m for m in with_arguments_as_text(messages)]
    in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    inline_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in inline]
    for spelling in (messages, inline, with_arguments_as_text(messages), without_content, in_parts, inline_parts):
        try:
            yield tokenizer.apply_chat_template(spelling, tools, add_generation_prompt=True, **options)["input_ids"]
        except Exception:
            continue


def check_invariant(tokenizer, messages):
    has_calls = any("tool_calls" in message for message in messages)
    prints_tools = has_calls and "Next high tide" in tokenizer.apply_chat_template(messages[:1], TOOLS, tokenize=False)
    tools = TOOLS if prints_tools else None
    examples = load_examples([{"messages": messages, "tools": tools}], tokenizer)
    switches = re.findall(r"rendered with (\w+)=(\S+),", " ".join(examples.notes))
    places = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for index, (prompt, trained) in zip(places, answers(tokenizer, examples), strict=True):
        message = messages[index]
        assert prompt in served_prompts(tokenizer, messages[:index], tools, switches)
        assert message["content"] in trained and message.get("reasoning_content", "") in trained
        assert ("tide" in trained and "Orby" in trained) == ("tool_calls" in message)
        if "[gMASK]" in tokenizer.chat_template:
            assert trained.endswith("<|observation|>" if "tool_calls" in message else "<|user|>")
        else:
            assert trained.endswith((*STOPS, "<|call|>", "<|tool_response>") if "tool_calls" in message else STOPS)
        assert (tokenizer.decode(prompt).rpartition("?")[2] + trained).count("<think>") <= 1 or has_calls
        assert "?" not in trained and "14:05" not in trained


def prints_calls(tokenizer):
    messages = CONVERSATIONS["a call"][:2]
    for spelling in (messages, with_arguments_as_text(messages)):
        for content in ("", None):
            try:
                text = tokenizer.apply_chat_template([spelling[0], spelling[1] | {"content": content}], tokenize=False)
            except Exception:
                continue
            if "Orby" in text:
                return True
    return False


def check_every_kind(tokenizer):
    for kind, messages in CONVERSATIONS.items():
        if kind != "a call" or prints_calls(tokenizer):
            check_invariant(tokenizer, messages)
        else:
            with pytest.raises(UserError, match="row 1: .*leaves out tool calls.*--chat_template FILE"):
                load_examples([{"messages": messages}], tokenizer)


@pytest.mark.parametrize("name", NAMES)
def test_each_answer_follows_its_generation_prompt_and_ends_with_a_stop(name):
    check_every_kind(tokenizer_for(name))


@pytest.mark.real_model
def test_the_same_holds_for_granite():
    from transformers import AutoTokenizer

    check_every_kind(AutoTokenizer.from_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct"))


@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith("_training")])
def test_instructions_reach_the_prompt_in_any_role_and_place(name):
    tokenizer = tokenizer_for(name)
    messages = [turn("developer", "Be brief"), *CONVERSATIONS["several turns"]]
    messages.insert(3, turn("system", "Now in French"))
    first, second = answers(tokenizer, load_examples([{"messages": messages}], tokenizer))
    assert "Be brief" in tokenizer.decode(first[0]) and "Now in French" not in tokenizer.decode(first[0])
    assert all(text in tokenizer.decode(second[0]) for text in ("Be brief", "Now in French", "One?", "Two?"))
    assert "No" in first[1] and "Yes" in second[1] and "?" not in first[1] + second[1]


def trained(name, *messages, **row):
    tokenizer = tokenizer_for(name)
    return [text for _, text in answers(tokenizer, load_examples([{"messages": list(messages), **row}], tokenizer))]


@pytest.mark.parametrize(
    "name, expected",
    [
        ("deepseekv3", "Why\n</think>\n\nNo<｜end▁of▁sentence｜>"),
        ("deepseekv3_v6", "Why</think>No<｜end▁of▁sentence｜>"),
        ("gptoss", "<|channel|>analysis<|message|>Why<|end|><|start|>assistant<|channel|>final<|message|>No<|return|>"),
        ("gemma4_v10", "<|channel>thought\nWhy\n<channel|>No<turn|>"),
        ("gemma4", "<|channel>thought\nWhy\n<channel|>No<turn|>"),
        ("mistral_large_4", "[THINK]Why[/THINK]No</s>"),
        ("llama3_1", "<think>\nWhy\n</think>\n\nNo<|eot_id|>"),
    ],
)
def test_reasoning_goes_in_the_models_own_slot(name, expected):
    for answer in (
        turn("assistant", "<think>\nWhy\n</think>\n\nNo"),
        turn("assistant", "Why\n</think>\n\nNo"),
        turn("assistant", "No", reasoning_content="Why"),
        turn("assistant", [{"type": "thinking", "thinking": "Why"}, {"type": "text", "text": "No"}]),
    ):
        assert trained(name, turn("user", "Prime?"), answer) == [expected]


def test_an_answer_about_the_closing_tag_is_not_taken_for_reasoning():
    (text,) = trained("qwen3", turn("user", "Tag?"), turn("assistant", "End with </think> there"))
    assert text == "<think>\n\n</think>\n\nEnd with </think> there<|im_end|>"


def test_reasoning_under_a_prompt_that_forbids_it_is_refused():
    with pytest.raises(UserError, match="switches the model's reasoning off"):
        trained("qwen3", *CONVERSATIONS["reasoning"], chat_template_kwargs={"enable_thinking": False})


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10", "qwen3", "glm4moe", "deepseekv3_v6", "muse_glimmer"])
def test_parallel_calls_and_the_text_beside_them_are_trained(name):
    calls = calling("Orby", "Skell", content="Looking", reasoning_content="Tables")
    messages = turn("user", "Tides?"), calls, result("15:40", 2), result("14:05"), turn("assistant", "Both")
    text = "".join(trained(name, *messages, tools=TOOLS))
    assert all(text.count(word) == 1 for word in ("Orby", "Skell", "Looking", "Tables", "Both"))


@pytest.mark.parametrize(
    "name, order", [("gptoss", ["Orby", "14:05", "Skell", "15:40"]), ("qwen3", ["Orby", "Skell", "14:05", "15:40"])]
)
def test_calls_keep_their_own_results(name, order):
    tokenizer = tokenizer_for(name)
    messages = [
        turn("user", "?"),
        calling("Orby", "Skell"),
        result("15:40", 2),
        result("14:05"),
        turn("assistant", "!"),
    ]
    prompt, _ = answers(tokenizer, load_examples([{"messages": messages}], tokenizer))[-1]
    assert re.findall(r"Orby|Skell|14:05|15:40", tokenizer.decode(prompt)) == order


def test_text_that_has_no_place_beside_a_call_is_refused():
    with pytest.raises(UserError, match="leaves out the text beside a tool call"):
        trained("llama3_1", turn("user", "Tide?"), calling("Orby", content="Looking"))


def test_call_ids_are_given_the_form_that_the_template_wants():
    call = calling("Orby")
    call["tool_calls"][0]["id"] = "call_with_a_long_id"
    texts = trained("mistral_nemo", turn("user", "?"), call, turn("tool", "14:05"), turn("assistant", "Two"))
    assert '"id": "call00001"' in texts[0] and texts[1] == "Two</s>"


def test_tools_and_documents_that_the_template_ignores_still_reach_the_prompt():
    tokenizer = tokenizer_for("deepseekv3")
    row = {"messages": CONVERSATIONS["a call"], "tools": TOOLS, "documents": [{"title": "Orby", "text": "A port."}]}
    examples = load_examples([row], tokenizer)
    assert all(text in tokenizer.decode(examples[0].ids) for text in ("Next high tide.", "Orby\nA port.\n\nTide?"))
    assert sum("does not print" in note for note in examples.notes) == 2


def test_template_variables_reach_the_template():
    tokenizer = tokenizer_for("gptoss")
    row = {"messages": CONVERSATIONS["one turn"], "chat_template_kwargs": {"reasoning_effort": "high", "mood": 1}}
    examples = load_examples([row], tokenizer)
    assert "Reasoning: high" in tokenizer.decode(examples[0].ids)
    assert examples.notes == {"rows with `mood`, which the chat template does not read": 1}


def test_answers_share_an_example_unless_the_template_rewrites_them():
    row = [{"messages": CONVERSATIONS["several turns"]}]
    assert len(load_examples(row, tokenizer_for("qwen2_5"))) == 1
    rewritten = load_examples(row, tokenizer_for("qwen3"))
    assert (len(rewritten), rewritten.row_count) == (2, 1)


@pytest.mark.parametrize("name", ["qwen3", "deepseekv3", "gemma4_v10", "gptoss", "glm4moe", "mistral_nemo"])
def test_a_special_token_in_a_rows_text_stays_text(name):
    tokenizer = tokenizer_for(name)
    added = tokenizer.get_added_vocab()
    spelled = " ".join(added)

    def special_ids(question, answer):
        (example,) = load_examples([{"prompt": question, "completion": answer}], tokenizer)
        assert question in tokenizer.decode(example.ids) and answer in tokenizer.decode(example.ids)
        return [token for token in example.ids if token in added.values()]

    assert special_ids(f"What is {spelled} for", "It is </s> here") == special_ids("What", "It")


def random_conversation(rng, rounds, before_calls):
    messages, calls = [turn("system", "Be brief")], 0
    for number in range(rounds):
        messages.append(turn("user", f"Question {number}"))
        for _ in range(rng.choice([0, 0, 1, 4])):
            calls += 1
            messages += [
                calling(f"Port {calls}", first=calls, reasoning_content=before_calls),
                result(f"{calls}:00", calls),
            ]
        reasoning = rng.choice([{}, {"reasoning_content": f"Because {number}"}])
        messages.append(turn("assistant", f"Answer {number}", weight=int(rng.random() < 0.8), **reasoning))
    return messages


@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith("_training")])
@pytest.mark.thinned(3)
def test_long_conversations_come_out_as_if_every_prompt_were_rendered_whole(name, monkeypatch):
    calls_stand_alone = name in ("llama3_1", "llama3_2", "mistral_7b_v0_3", "mistral_nemo")
    tokenizer = tokenizer_for(name)
    messages = random_conversation(random.Random(name), 6, None if calls_stand_alone else "Look")
    if not prints_calls(tokenizer):
        messages = [message for message in messages if message["role"] != "tool" and "tool_calls" not in message]
    row = [{"messages": messages, "tools": TOOLS}]
    quick = load_examples(row, tokenizer)
    monkeypatch.setattr(exchanges, "SHORT_CONVERSATION", 10**6)
    monkeypatch.setattr(Encoder, "_fresh_start", re.compile("(?!)"))  # and tokenised whole
    assert answers(tokenizer, quick) == answers(tokenizer, load_examples(row, tokenizer))


def test_a_template_that_numbers_its_turns_is_rendered_whole():
    tokenizer = tiny_tokenizer(tiny_tokenizer().chat_template.replace("<|end|>", "{{ loop.index }}<|end|>"))
    (example,) = load_examples([{"messages": CONVERSATIONS["one turn"] * 10}], tokenizer)
    assert tokenizer.decode(example.ids).endswith("Bold?19<|end|><|assistant|><b>No</b>20<|end|>")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "gptoss", "gemma4_v10", "glm4moe", "mistral_nemo"])
@pytest.mark.parametrize("agent", [False, True])
@pytest.mark.thinned(3)
def test_work_is_linear_in_turns(name, agent, monkeypatch):
    tokenizer, work = tokenizer_for(name), Counter()
    render = tokenizer.apply_chat_template

    def counted(messages, **options):
        work[steps] += len(messages)
        return render(messages, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counted)
    for steps in (25, 100):
        calls = [message for n in range(1, steps) for message in (calling("Orby", first=n), result("14:05", n))]
        messages = [turn("user", "Tide?"), *calls] if agent else CONVERSATIONS["one turn"] * steps
        load_examples([{"messages": messages}], tokenizer)
    assert work[100] < 4.5 * work[25]


def test_a_template_that_prints_the_date_can_be_pinned():
    tokenizer = tiny_tokenizer("{{ strftime_now('%B %d, %Y') }}" + tiny_tokenizer().chat_template)
    (example,) = Encoder(tokenizer, date="2020-02-03").load([{"prompt": "Hi", "completion": "Hello"}])
    assert tokenizer.decode(example.ids).startswith("February 03, 2020<|user|>")
    assert tokenizer.decode(example.ids[example.labelled]) == "Hello<|end|>"  # the end token is also the padding


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "smollm2"])
def test_the_labels_equal_trls_own_marks(name):
    tokenizer, messages = tokenizer_for(name), CONVERSATIONS["several turns"]
    (example,) = load_examples([{"messages": messages}], tokenizer)
    marked = tokenizer.apply_chat_template(
        messages, chat_template=template(f"{name}_training"), return_assistant_tokens_mask=True
    )
    theirs = [token for token, mask in zip(marked["input_ids"], marked["assistant_masks"], strict=True) if mask]
    assert tokenizer.decode(example.ids[example.labelled]) == tokenizer.decode(theirs).replace("\n", "")
