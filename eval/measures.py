"""What the frontier measures on a checkpoint: the new task, answers to other requests, and KL to the base."""

import argparse
import hashlib
import inspect
import re
from functools import cached_property
from typing import Any

from moe_ft import load_model
from moe_ft.data import tool_calls
from moe_ft.data.encoder import Encoder
from moe_ft.data.examples import Examples
from moe_ft.data.inputs import own_inputs
from moe_ft.data.suite import built_in_suite
from moe_ft.engine.runner import Runner
from moe_ft.engine.state import set_token_budget
from moe_ft.evaluation import checks
from moe_ft.evaluation.answers import generate_answers, split_example
from moe_ft.evaluation.comparison import compare
from moe_ft.evaluation.forgetting import learning_figures
from moe_ft.evaluation.skills import answer_checks
from moe_ft.example import Example, take_tokens
from moe_ft.loading import load_tokenizer
from moe_ft.retention.teacher import Teacher

ORIGINAL = ("wikitext2", "gsm8k", "humaneval")
RULES = hashlib.sha256("".join(map(inspect.getsource, (checks, tool_calls))).encode()).hexdigest()[:8]
_PASSAGE_TOKENS = 160
_FIRST_TOKENS = 64
_SOLVING_BUDGET = 8192  # room for all 200 problems in one batch, which a CPU decodes a third faster
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


def final_number(text: str) -> float | None:
    numbers = _NUMBER.findall(text.replace(",", ""))
    return float(numbers[-1]) if numbers else None


class Measures:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.encoder = options, Encoder(load_tokenizer(options.model))

    def rows(self, name: str, split: str, seed: int = 0) -> Examples:
        return self.encoder.load(self.options.data / name / f"{split}.jsonl").shuffled(seed)

    def passages(self, name: str, split: str) -> list[Example]:
        """Plain text is cut short, so that a small sample covers many rows."""
        return [row if row.has_prompt else Example.of(row.ids[:_PASSAGE_TOKENS]) for row in self.rows(name, split)]

    @cached_property
    def teachers(self) -> dict[str, dict[str, Teacher]]:
        domains = {name: self.passages(name, "test") for name in ORIGINAL}
        domains["chat"] = list(built_in_suite(self.encoder)["chat"].shuffled())
        base, tokens = Runner(load_model(self.options.model)), self.options.eval_tokens
        whole = {name: take_tokens(rows, tokens, labelled_only=True) for name, rows in domains.items()}
        chats = {name: rows[:_FIRST_TOKENS] for name, rows in domains.items() if rows[0].has_prompt}
        starts = {name: [row.opening(1) for row in rows] for name, rows in chats.items()}
        return {
            figure: {name: Teacher.record(base, rows) for name, rows in parts.items()}
            for figure, parts in (("kl", whole), ("first_token_kl", starts))
        }

    def divergences(self, runner: Runner) -> dict[str, dict[str, float]]:
        return {
            figure: {name: teacher.mean_divergence(runner) for name, teacher in teachers.items()}
            for figure, teachers in self.teachers.items()
        }

    def on_task(self, runner: Runner, task: str, count: int) -> dict[str, Any]:
        """`skills` has, for each skill, whether each request was answered rightly by the `rules` of that digest."""
        rows = self.rows(task, "test")[:count]
        figures, skills = learning_figures(compare(runner, runner, rows)), dict[str, list[bool]]()
        answers = answer_checks(runner, self.encoder, self.options.skill_requests, own_inputs(rows, self.encoder))
        for check, answer in answers:
            skills.setdefault(check.skill, []).append(check.passes(answer))
        on_rows = {"loss": figures["nll_after"], "exact_match": figures["exact_match_after"], "rows": len(rows)}
        return on_rows | {"skills": skills, "rules": RULES, "answers": [answer.text for _, answer in answers]}

    def gsm8k(self, runner: Runner) -> list[bool]:
        """Whether each greedy answer's last number is the reference's."""
        prompts, references = zip(*map(split_example, self.rows("gsm8k", "test")[: self.options.problems]), strict=True)
        set_token_budget(runner.model, _SOLVING_BUDGET)
        answers = generate_answers(runner, self.encoder, prompts, self.options.answer_tokens)
        wanted = [final_number(self.encoder.tokens.decode(tokens, skip_special_tokens=True)) for tokens in references]
        return [final_number(answer.text) == number for answer, number in zip(answers, wanted, strict=True)]
