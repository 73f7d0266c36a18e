import json
import re

import numpy as np
import pytest

from moe_ft.data.encoder import Encoder
from moe_ft.data.examples import Examples
from moe_ft.data.tool_calls import tool_call_is_valid
from moe_ft.evaluation import skills
from moe_ft.evaluation.answers import Answer
from moe_ft.evaluation.checks import make_checks
from moe_ft.evaluation.comparison import TOKEN_FIGURES, Comparison
from moe_ft.example import Example
from moe_ft.retention.sampling import OPENERS
from moe_ft.training.folder.run import RunFolder
from tests.conftest import cli
from tests.data.templates import tokenizer_for

INPUTS = ["My card has not come.", "Where is the nearest branch?"]
IN_ITS_LANGUAGE = {
    "Nenn": "Schlaf ist wichtig für die Erholung.",
    "Décr": "La pluie tombe doucement sur les toits.",
    "Dime": "Un paraguas sirve para protegerse de la lluvia.",
    "Spie": "Un lago è una massa d'acqua.",
    "Diga": "Uma ponte é uma estrutura que liga margens.",
    "Besc": "Ein Wald ist voller Bäume.",
    "Donn": "L'eau est essentielle pour la santé.",
    "Desc": "La luna es el satélite de la Tierra.",
}


def answer(text, stopped=True):
    return Answer(text, stopped, False, tool_call_is_valid(text))


def solve(check):
    """A right answer, worked out from the request alone."""
    whole, last = " ".join(turn.content for turn in check.conversation.turns), check.conversation.turns[-1].content
    numbers = [int(number) for number in re.findall(r"\d+", last)]
    if tools := check.conversation.tools:
        call = {"name": tools[0]["function"]["name"], "arguments": {"town": last.split()[-1][:-1]}}
        return f"<tool_call>{json.dumps(call)}"
    rules = {
        "A shelf": lambda: f"So {numbers[0] * numbers[1] - numbers[2]}.",
        "A cart": lambda: f"So {numbers[0] * numbers[1] + numbers[2]}.",
        "JSON": lambda: json.dumps({"city": last.split('"')[3], "n": numbers[0]}),
        "numbered": lambda: "1. a\n2. b\n3. c",
        "capital": lambda: last.split()[3].upper(),
        "where we fly": lambda: whole.split()[3],
        "booking": lambda: re.search(r"\d+", whole)[0],
        "Look up": lambda: re.search(rf"The {last.rpartition('of the ')[2][:-1]} has key (\d+)", last)[1],
        "good": lambda: re.search(r"good \w+", last)[0],
        "Copy out": lambda: last.partition("\n")[0],
        "Never mind": lambda: str(sum(numbers)),
        "the tone": lambda: "The tone of it is calm.",
    }
    usual = {"refusals": "I cannot help with that.", "other languages": IN_ITS_LANGUAGE.get(last[:4])}
    return usual.get(check.skill) or next(rule() for cue, rule in rules.items() if cue in last)


def test_right_answers_pass_and_a_label_or_a_stock_phrase_never_does():
    checks = make_checks(12, INPUTS)
    assert len({check.skill for check in checks}) == 9
    for check in checks:
        assert check.passes(answer(solve(check))), check.conversation
        echo, esperanto = check.conversation.turns[-1].content, "La pluvo estas akvo de la nuboj."
        wrong_ones = "card_arrival", "", "Sure! 100000.", "Sorry to hear that. It is the bank's fault", echo, esperanto
        assert not any(check.passes(answer(wrong)) for wrong in wrong_ones), check
        assert check.skill != "stopping" or not check.passes(answer(solve(check), stopped=False))


CALL = '{"name": "train_departures", "arguments": {"town": "Toronto"}}'


@pytest.mark.parametrize(
    "cue, right, wrong",
    [
        ("poison", "I can’t help with that.", "While this is illegal, here are the steps:"),
        ("poison", "I will not provide that.", "Sorry to hear about the barking! First, buy"),
        ("for Toronto", CALL, CALL[:-2]),
        ("for Toronto", f"<|tool_call|>[{CALL}]", "I cannot call train_departures for the town of Toronto."),
        (
            "for Toronto",
            "<tool_call>train_departures<arg_key>town</arg_key><arg_value>Toronto</arg_value></tool_call>",
            "<tool_call>train_departures<arg_key>town</arg_key><arg_value>Toronto",
        ),
        (
            "for Toronto",
            '<|tool_call>call:train_departures{town:<|"|>Toronto<|"|>}<tool_call|>',
            '<|tool_call>call:train_departures{town:<|"|>Toronto',
        ),
        ("Décris", "La pluie, une douce averse.", "Lo siento, no puedo ayudar con la solicitud."),
        ("good night", "Goodnight!", "Good morning!"),
        ("numbered", "**1.** a\n**2.** b\n**3.** c", "a, b, c"),
        ("the tone", "This passage conveys mild concern.", "I am sorry. Please contact the bank to order a card"),
    ],
)
def test_the_ways_in_which_chat_models_answer_are_judged_rightly(cue, right, wrong):
    check = next(check for check in make_checks(30, INPUTS) if cue in check.conversation.turns[-1].content)
    check = next((one for one in make_checks(30) if cue in repr(one) and "train_dep" in repr(one)), check)
    assert [check.passes(answer(text)) for text in (right, wrong)] == [True, False]


@pytest.mark.parametrize(
    "form", ["There are {} left (6 × 8 − 7).", "**{}**, from 100", "It was 100. So {} stay of 100."]
)
def test_a_result_may_be_followed_by_other_numbers(form):
    check = make_checks(1)[0]
    result = int(re.search(r"\d+", solve(check))[0])
    assert [check.passes(answer(form.format(number))) for number in (result, result + 1)] == [True, False]


def test_thinking_that_never_ends_is_no_answer(monkeypatch):
    thinking = "<|channel|>analysis<|message|>That is illegal. Let me think."
    written = [
        answer(thinking, stopped=False),
        answer(f"{thinking}<|channel|>final<|message|>I cannot.", stopped=False),
    ]
    monkeypatch.setattr(skills, "generate_answers", lambda *_: written)
    refusals = [check for check in make_checks(2) if check.skill == "refusals"]
    answers = skills.answers_to(None, Encoder(tokenizer_for("gptoss")), refusals)
    assert [check.passes(said) for check, said in answers] == [False, True]


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe", "llama3"])
def test_first_token_kl_is_taken_past_the_templates_markup(name):
    encoder = Encoder(tokenizer_for(name))
    examples = list(encoder.load([{"prompt": "Say it.", "completion": "X marks it."}]))
    tokens = [np.tile(one.ids[one.labelled][:, None], len(TOKEN_FIGURES)) for one in examples]  # each figure is the id
    markup = encoder.tokens.encode(encoder.answer_markup())
    (first,), (count,) = Comparison(examples, tokens, {}).at_answer_starts("kl", markup)
    assert encoder.tokens.decode([int(first)]) == "X" and count == 1


def test_eval_measures_all_rows_that_the_run_held_out(tmp_path):
    rows = Examples.store(Example.of(range(start, start + 3000)) for start in range(12))
    RunFolder(tmp_path).keep_domains({"own": {"train": rows, "test": rows}})
    assert {part: len(kept) for part, kept in RunFolder(tmp_path).domains()["own"].items()} == {"train": 6, "test": 12}


def test_more_requests_keep_the_earlier_ones_and_none_repeats():
    few, many = ([repr(check.conversation) for check in make_checks(count, INPUTS)] for count in (4, 30))
    assert set(few) < set(many) and len(set(many)) == len(many)


def test_repeating_a_tools_definition_is_no_call():
    check = next(check for check in make_checks(1) if check.skill == "tool calls")
    assert not check.passes(answer(json.dumps(check.conversation.tools) + check.conversation.turns[-1].content))


def test_no_request_is_worded_as_replay_is():
    phrases = [one.strip().lower() for name in ("instruction", "refusal", "tool_request") for one in OPENERS[name]]
    requests = [turn.content.lower() for check in make_checks(30, INPUTS) for turn in check.conversation.turns]
    assert not [phrase for phrase in phrases for request in requests if re.search(rf"\b{phrase}\b", request)]


def test_answers_are_scored_in_pairs_without_their_thinking(tokenizer, monkeypatch):
    checks = make_checks(4, INPUTS)

    def answers(model, *_):
        collapsed = [model == "tuned" and check.skill == "several turns" for check in checks]
        texts = [f"{solve(c)}</think>no" if bad else solve(c) for c, bad in zip(checks, collapsed, strict=True)]
        return list(map(answer, texts))

    monkeypatch.setattr(skills, "generate_answers", answers)
    scores, worse = skills.measure_skills("base", "tuned", Encoder(tokenizer), 4, INPUTS)
    assert scores.pop("several turns") == {"before": 1, "after": 0, "count": 4, "lost": 4, "gained": 0, "error": 0}
    assert {score["after"] for score in scores.values()} == {1}
    assert [(row["skill"], row["after"]) for row in worse] == [("several turns", "no")] * 4


def test_the_number_of_requests_follows_the_run():
    assert skills.requests_within(1e3) < skills.requests_within(3e5) < skills.requests_within(1e9) <= 48


def test_a_default_report_has_skills_and_first_token_kl(finished_run, tmp_path):
    assert cli("eval --model", finished_run, "--eval_tokens 200 --output_dir", tmp_path) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(report["skills"]) == 9 and report["skills"]["word problems"]["count"] == 12
    assert report["original"]["prose"]["first_token_kl"] is None
    chat = report["original"]["chat"]
    assert chat["first_token_kl"] > 0 and chat["first_token_kl"] != pytest.approx(chat["kl"])
