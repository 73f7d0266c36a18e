"""Asks both models the checkable requests, and scores their answers in pairs."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from moe_ft.data.encoder import Encoder
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.evaluation.answers import Answer, generate_answers
from moe_ft.evaluation.checks import Check, make_checks
from moe_ft.example import places_by_turns
from moe_ft.progress import DECODING_WORK
from moe_ft.report.schema import Skill, WorseAnswer

USUAL_REQUESTS = 12  # for each skill, where there is no run to take a share of
_FEWEST_REQUESTS, _MOST_REQUESTS = 4, 48
_SHARE_OF_RUN = 0.2
_WORK_OF_A_ROUND = 2 * (700 + 250 * DECODING_WORK)  # one request of each skill, to both models
_THINKING_TOKENS = 512  # more for a model that cannot switch its thinking off
_SHOWN_ANSWERS = 24
_UNFINISHED = "[unfinished thinking]"


def requests_within(run_work: float) -> int:
    """For each skill, so that they take a share of the work that the run has done."""
    return int(np.clip(_SHARE_OF_RUN * run_work / _WORK_OF_A_ROUND, _FEWEST_REQUESTS, _MOST_REQUESTS))


def work_of(requests: int) -> float:
    return requests * _WORK_OF_A_ROUND


def measure_skills(
    base: Runner,
    tuned: Runner,
    encoder: Encoder,
    requests: int,
    new_inputs: Sequence[str] = (),
    more: Sequence[Check] = (),
) -> tuple[dict[str, Skill], list[WorseAnswer]]:
    """The scores, and answers that were right before and are wrong now."""
    checks = [*make_checks(requests, new_inputs), *more]
    before, after = (answers_to(runner, encoder, checks) for runner in (base, tuned))
    outcomes: dict[str, list[tuple[bool, bool]]] = {}
    worse: list[WorseAnswer] = []
    for (check, old), (_, new) in zip(before, after, strict=True):
        outcome = check.passes(old), check.passes(new)
        outcomes.setdefault(check.skill, []).append(outcome)
        if outcome == (True, False):
            request = "\n".join(turn.content for turn in check.conversation.turns)
            worse.append({"skill": check.skill, "request": request, "before": old.text, "after": new.text})
    return {skill: paired_score(pairs) for skill, pairs in outcomes.items()}, _some_of_each_skill(worse)


def paired_score(outcomes: Sequence[tuple[bool, bool]]) -> Skill:
    before, after = np.array(outcomes, float).T
    change = after - before
    return {
        "before": float(before.mean()),
        "after": float(after.mean()),
        "count": len(outcomes),
        "lost": int((change < 0).sum()),
        "gained": int((change > 0).sum()),
        "error": float(change.std() / len(outcomes) ** 0.5),
    }


def _some_of_each_skill(worse: list[WorseAnswer]) -> list[WorseAnswer]:
    places = places_by_turns(row["skill"] for row in worse)
    return [worse[place] for place in places[:_SHOWN_ANSWERS]]


def _prompt(check: Check, encoder: Encoder) -> list[int] | None:
    """None for what this model cannot be asked."""
    try:
        prompt = encoder.tokens.encode(encoder.prompt_text(check.conversation)).tolist()
    except UserError:
        return None
    return None if encoder.limit and encoder.max_length is None and len(prompt) >= encoder.limit.tokens else prompt


def answer_checks(
    runner: Runner, encoder: Encoder, requests: int, new_inputs: Sequence[str] = ()
) -> list[tuple[Check, Answer]]:
    return answers_to(runner, encoder, make_checks(requests, new_inputs))


def answers_to(runner: Runner, encoder: Encoder, wanted: Sequence[Check]) -> list[tuple[Check, Answer]]:
    """Each request that this model can be asked, and its answer without any thinking."""
    asked = [(check, prompt) for check in wanted if (prompt := _prompt(check, encoder))]
    checks, prompts = [check for check, _ in asked], [prompt for _, prompt in asked]
    chat = encoder.chat
    closers = chat.reasoning_tags[1].strip(), "<|channel|>final<|message|>"
    always_thinks = not chat.mentions("enable_thinking") and any(closer in chat.source() for closer in closers)
    limits = [check.limit + _THINKING_TOKENS * always_thinks for check in checks]
    answers = generate_answers(runner, encoder, prompts, limits)

    def without_thinking(answer: Answer) -> Answer:
        if always_thinks and not answer.stopped and not any(closer in answer.text for closer in closers):
            return replace(answer, text=_UNFINISHED)
        return replace(answer, text=re.split("|".join(map(re.escape, closers)), answer.text)[-1].strip())

    return list(zip(checks, map(without_thinking, answers), strict=True))
