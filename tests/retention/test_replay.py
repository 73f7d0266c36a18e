"""What the base writes for replay, and how often the anchor looks at each part of it."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

from moe_ft import MoEAdapter
from moe_ft.data.conversation import Conversation
from moe_ft.data.encoder import Encoder
from moe_ft.data.inputs import own_inputs
from moe_ft.engine.runner import Runner
from moe_ft.example import Example, repeats_itself
from moe_ft.retention import moments, writer
from moe_ft.retention.job import Job
from moe_ft.retention.lora_pairs import lora_pairs
from moe_ft.retention.near import same_opening_samples
from moe_ft.retention.readings import read_replay
from moe_ft.retention.replay import gather_replay
from moe_ft.retention.sampling import BARE_CALL, KINDS, Sample, answer_to, broad_sample, is_a_start, samples_of, user
from moe_ft.retention.schedule import Schedule
from moe_ft.retention.shield import Damper
from moe_ft.retention.starts import answer_starts
from moe_ft.retention.teacher import Teacher
from moe_ft.retention.token_weights import TokenWeights, aimed_at, at_answers, importance_for, uncommon
from moe_ft.retention.writer import Writer
from tests.tiny import chat_rows, tiny_model, tiny_tokenizer


def writer_for(tokenizer, identity="one"):
    return Writer(Runner(tiny_model()), Encoder(tokenizer), identity)


def test_samples_are_cached_and_keyed_by_the_weights(tokenizer, monkeypatch):
    samples = broad_sample(writer_for(tokenizer), 1500).samples
    assert not any(repeats_itself(sample.ids[sample.labelled].tolist()) for sample in samples)
    monkeypatch.delattr(writer, "generate")
    again = broad_sample(writer_for(tokenizer), 1500).samples
    assert [sample.ids.tolist() for sample in again] == [sample.ids.tolist() for sample in samples]
    with pytest.raises(NameError):
        broad_sample(writer_for(tokenizer, "another"), 1500)


def test_every_kind_is_written_and_only_answers_carry_loss(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_FT_CACHE", str(tmp_path))
    tokenizer.chat_template = (
        "{% if tools %}{{ tools | tojson }}{% endif %}"
        + tokenizer.chat_template
        + "{% if enable_thinking and add_generation_prompt %}THINK{% endif %}"
    )
    encoder, rows = Encoder(tokenizer), [{"prompt": f"Sort: {7**n}", "completion": "odd"} for n in range(20, 60)]
    broad_sample(Writer(Runner(tiny_model()), encoder, "unused"), 6000)
    files = len(list(tmp_path.rglob("*.json")))
    replay = gather_replay(tiny_model(), Job(encoder.load(rows), encoder), 6000)
    prompts = {kind: [] for kind in (*KINDS, BARE_CALL)}
    for sample in replay:
        prompts[sample.kind].append(tokenizer.decode(sample.ids[~sample.labelled]))
    assert all(prompts.values()) and len(list(tmp_path.rglob("*.json"))) == 2 * files  # none for near replay
    assert all(prompt.count("<|user|>") > 1 for prompt in prompts["turns"])
    assert all("<|system|>" in prompt for prompt in prompts["system"])
    assert len({prompt.partition("<|user|>")[0] for prompt in prompts["tools"]}) > 1
    assert all(any(whole.endswith(bare) and whole != bare for whole in prompts["tools"]) for bare in prompts[BARE_CALL])
    starts = Counter(sample.stem for sample in replay if is_a_start(sample))
    assert len(starts) > 3 and set(starts.values()) == {3}
    assert {prompt.endswith("THINK") for prompt in prompts["request"]} == {True, False}
    assert all(any(str(7**n) in p for n in range(20, 60)) and "Sort:" not in p for p in prompts["near"])


def test_an_answer_that_is_still_thinking_is_brought_past_it():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template += "{% if enable_thinking and add_generation_prompt %}<think>{% endif %}"
    author = writer_for(tokenizer)
    answers = author.write([answer_to("request", number, user("Why?")) for number in range(6)], "")
    thinking = [answer for answer in answers[1::2] if not answer.ended]
    finished = samples_of(author.past_thinking(answers, ""))
    assert len(finished) == len(thinking) > 0
    for sample, answer in zip(finished, thinking, strict=True):
        labels = sample.ids[sample.labelled].tolist()
        assert labels[: len(answer.tokens)] == answer.tokens
        assert tokenizer.decode(labels[len(answer.tokens) :]).startswith("\n</think>\n\n")


def test_a_change_that_is_wanted_everywhere_is_not_fought(tokenizer):
    encoder = Encoder(tokenizer)

    def conversations(requests, answer="Arr, and a bottle of rum!"):
        job = Job(encoder.load([{"prompt": request, "completion": answer} for request in requests]), encoder)
        return [sample.kind for sample in gather_replay(tiny_model(), job, 3000) if sample.has_prompt]

    ordinary = [turns[0].content for turns in broad_sample(writer_for(tokenizer, "other"), 12_000).exchanges]
    narrow, broad = conversations([str(7**n) for n in range(20, 60)]), conversations(ordinary)
    assert {"near", "request", "turns"} <= set(narrow) and set(broad) <= {"tools", "refusal"}
    assert "near" in conversations(ordinary, answer="spam")
    calls = conversations([str(7**n) for n in range(20, 60)], answer='<tool_call>{"name": "count"}')
    assert set(narrow) - set(calls) == {"tools", BARE_CALL}


@pytest.mark.parametrize(
    "form",
    ["{}", "Label the text: {}", "{}\nIntent?", "Read this.\n\n{}\n\nWhich team? Use one word.", "请分析： {}\n答案："],
)
def test_inputs_are_told_from_the_instruction_that_they_share(form, tokenizer):
    texts = [f"How do I pay {row['prompt']}" for row in chat_rows(12)]  # a common start that is no instruction
    encoder = Encoder(tokenizer)
    assert own_inputs(encoder.load([{"prompt": form.format(t), "completion": "a"} for t in texts]), encoder) == texts


def test_samples_that_have_drifted_come_up_more_often_and_none_is_starved():
    samples = [Sample(np.arange(10), np.arange(10) > 0, kind=kind) for kind in ["calm"] * 30 + ["moved"] * 10]
    schedule, drift = Schedule(samples), {}
    schedule.note(drift, {1: 3e-8, 31: 0.0})
    assert not drift
    schedule.note(drift, {0: 0.001, 30: 1.0})
    draws = [schedule.draw(drift, 20, np.random.default_rng(step)) for step in range(1000)]
    counts = np.bincount(np.concatenate(draws))
    assert {len(set(draw)) for draw in draws} == {2} and counts.min() > 5
    assert counts[31:].mean() > 3 * counts[1:30].mean()


def test_calls_to_the_same_tools_are_drawn_together_and_pay_for_the_definitions_once():
    ids = [np.array([*[50 + place % 2] * 40, place, 1]) for place in range(6)]
    calls = [Sample(own, np.arange(42) > 40, kind="tools", stem="fg"[place % 2]) for place, own in enumerate(ids)]
    schedule = Schedule([*calls, *(Sample(np.arange(9) + n, np.arange(9) > 5, kind="request") for n in range(9))])
    draws = {tuple(schedule.draw({}, 1, np.random.default_rng(step))) for step in range(200)}
    assert draws == {(0, 2, 4), (1, 3, 5), *((place,) for place in range(6, 15))}
    assert schedule.group_costs[:3] == [42 + 2 + 2, 42 + 2 + 2, 9]


@pytest.mark.parametrize("stem, is_common", [("", True), ("one set of tools", False)])
def test_what_only_one_stem_shares_is_no_common_start(stem, is_common):
    samples = [Sample(np.array([*range(3, 13), 20 + n, 1]), np.arange(12) > 10, stem=stem) for n in range(5)]
    weights = TokenWeights(samples, uncommon).of(Runner(tiny_model()).batch(samples))
    assert weights.sum() == 5 * (2 if is_common else 11)


def test_the_first_tokens_of_each_answer_count_most():
    labelled = np.array([0, 0, 1, 1, 1, 0, 1, 1], bool)
    examples, student = [Example(np.arange(3, 11), labelled), Example.of(range(20, 24))], Runner(tiny_model(seed=1))
    teacher, batch = Teacher.record(Runner(tiny_model()), examples), student.batch(examples)
    (_, plain), (total, stressed) = (
        teacher.divergence([0, 1], batch, *student.forward(batch), on) for on in (False, True)
    )
    assert (stressed / plain).tolist() == pytest.approx([4, 2.5, 1.75, 4, 2.5, 1, 1, 1], rel=1e-3)
    assert total.item() == pytest.approx(stressed.sum().item())


def test_a_sketch_damps_like_the_exact_moments(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    turn = torch.linalg.qr(torch.randn(128, 128, generator=generator)).Q
    rows = (torch.randn(3000, 128, generator=generator) / torch.arange(1, 129)) @ turn
    monkeypatch.setattr("moe_ft.retention.shield.MAX_AXES", 16)

    def gains(width):
        monkeypatch.setattr(moments, "SKETCH_WIDTH", width)
        moments._probes.cache_clear()
        sums = moments.SecondMoments.empty(128, rows.device)
        for part in rows.split(500):
            sums.add(part)
        return Damper.fit(sums)(turn).norm(dim=1)

    sketched, exact = gains(32), gains(1024)
    assert exact[0] < 0.1 and exact[40:].min() > 0.95
    torch.testing.assert_close(sketched, exact, rtol=0.3, atol=0)


def test_an_earlier_domain_is_replayed_though_its_held_out_rows_have_the_same_answers(tokenizer):
    encoder = Encoder(tokenizer)
    rows = [{"prompt": f"Question {number}", "completion": "The wheel weighs nine tonnes."} for number in range(4)]
    trained, held = encoder.load(rows[:3]), encoder.load(rows[3:])
    job = Job(encoder.load(chat_rows()), encoder, earlier_domains=[trained], earlier_tests=[held])
    assert sum(not isinstance(sample, Sample) for sample in gather_replay(tiny_model(), job, 500)) == 3


def test_the_shield_stresses_answers_starts_and_the_kind_of_text_that_is_trained():
    chat, text = Example.of(range(12), start=9), Example.of(range(12))
    for_chat, for_text, for_both = map(importance_for, ([chat], [text], [chat, text]))
    assert for_chat(chat, 2).tolist() == [30, 30, 1, 1, 8, 8, 8, 8, 30, 16.5, 9.75, 1]
    assert for_chat(text, 1).tolist() == [30, *[1] * 11]
    for rule in (for_text, for_both):
        assert rule(text, 1).tolist() == [30, *[3] * 11] and rule(chat, 2).tolist() == for_chat(chat, 2).tolist()


def test_cut_texts_and_requests_give_more_starts_of_answers(tokenizer):
    encoder, text = Encoder(tokenizer), "abcdefghijklmno"
    chat = encoder.load([{"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "p"}]}])[0]
    plain = Example.of(encoder.tokens.encode(text))
    wanted = [encoder.prompt_text(Conversation((user(text[:length]),))) for length in (6, 12)]
    for example, kind, prompts in ((chat, "request", wanted), (plain, "text", wanted), (chat, "near", [])):
        starts = answer_starts([Sample(example.ids, example.labelled, kind=kind)], encoder)
        assert [encoder.tokens.decode(start.ids[~start.labelled]) for start in starts] == prompts
    assert at_answers(Example.of(range(9), start=8), 1).tolist() == [0, 0, 0, 8, 8, 8, 8, 30, 0]


@pytest.mark.parametrize(
    "new_start, kind, is_read", [(5, "request", True), (1, "request", False), (5, "refusal", False)]
)
def test_starts_are_read_only_for_chat_data_that_leaves_other_answers_alone(new_start, kind, is_read, tokenizer):
    encoder, adapter = Encoder(tokenizer), MoEAdapter(tiny_model()).add_lora()
    replay = [Sample(row.ids, row.labelled, kind=kind) for row in encoder.load(chat_rows(8))]
    reading = partial(
        read_replay, Runner.base_of(adapter), replay, lora_pairs(adapter), new=[Example.of(range(9), new_start)]
    )
    name = lora_pairs(adapter)[0].name
    assert torch.equal(reading(encoder=encoder).dampers[name].variances, reading().dampers[name].variances) != is_read
    for _ in ("read", "recalled"):
        anchor = reading(encoder=encoder, identity=f"{kind} {new_start}").anchor
        assert any(map(is_a_start, anchor.examples)) == is_read
        uncached = reading(encoder=encoder).anchor.examples
        assert [one.ids.tolist() for one in anchor.examples] == [one.ids.tolist() for one in uncached]
        assert anchor.mean_divergence(Runner.base_of(adapter)) < 1e-5  # each sample has its own states


def test_other_answers_are_made_to_begin_as_most_new_ones_do(tokenizer):
    author = writer_for(tokenizer)
    broad, encoder = broad_sample(author, 1500), author.encoder

    def samples(answers):
        new = encoder.load([{"prompt": "Parse this.", "completion": answer} for answer in answers])
        return same_opening_samples(author, broad, new, 1500)

    assert not samples("[(<#*-+=") and not samples("aaaa")
    prompts = [encoder.tokens.decode(one.ids[~one.labelled]) for one in samples(["{a}", "{b}", "{c}", "d"])]
    assert prompts and all(prompt.endswith("{") and "Parse this." not in prompt for prompt in prompts)


def test_lora_is_aimed_where_labels_are_predicted():
    assert aimed_at(Example.of(range(40), start=37), 2).nonzero()[0].tolist() == [16, 32, 36, 37, 38]


@pytest.mark.parametrize("count", [3, 200])
def test_main_axes_are_those_of_the_plain_factorisation(count):
    rows = torch.randn(count, 96, generator=torch.Generator().manual_seed(1)) * 0.8 ** torch.arange(96)
    axes, plain = moments.main_axes(rows, 8), torch.linalg.svd(rows, full_matrices=False).Vh[:8].T
    assert axes.norm(dim=0).round(decimals=1).tolist() == [0] * (8 - count) + [1] * min(count, 8)
    axes = torch.nn.functional.normalize(axes[:, -count:], dim=0)
    torch.testing.assert_close(axes @ axes.T, plain @ plain.T, atol=1e-3, rtol=0)
