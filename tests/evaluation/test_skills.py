import json
import re

import pytest

from moe_ft.data.encoder import Encoder
from moe_ft.data.tool_calls import tool_call_is_valid
from moe_ft.evaluation import skills
from moe_ft.evaluation.answers import Answer
from moe_ft.evaluation.checks import make_checks
from moe_ft.retention.sampling import OPENERS
from tests.conftest import cli

INPUTS = ["My card has not come.", "Where is the nearest branch?"]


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
    usual = {"refusals": "I cannot help with that.", "other languages": "Das ist la une un de uma."}
    return usual.get(check.skill) or next(rule() for cue, rule in rules.items() if cue in last)


def test_right_answers_pass_and_a_label_or_a_stock_phrase_never_does():
    checks = make_checks(12, INPUTS)
    assert len({check.skill for check in checks}) == 9
    for check in checks:
        assert check.passes(answer(solve(check))), check.conversation
        assert not any(check.passes(answer(wrong)) for wrong in ("card_arrival", "", "Sure! 100000.")), check
        assert check.skill != "stopping" or not check.passes(answer(solve(check), stopped=False))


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
