"""Everything that a report says about a base and a tuned model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np
from torch import Tensor

from moe_ft.anatomy.layers import find_layers
from moe_ft.data.documents.material import Item
from moe_ft.data.encoder import Encoder
from moe_ft.data.examples import Examples
from moe_ft.data.inputs import own_inputs
from moe_ft.engine import hardware
from moe_ft.engine.runner import Runner
from moe_ft.errors import first_line
from moe_ft.evaluation.answers import decode, generate_answers, habits, split_example
from moe_ft.evaluation.comparison import Comparison, compare
from moe_ft.evaluation.difficulty import difficulty_buckets
from moe_ft.evaluation.forgetting import forgetting_figures, learning_figures, measured_part
from moe_ft.evaluation.metric import Metric
from moe_ft.evaluation.preferences import preference_figures
from moe_ft.evaluation.quiz import WORK_OF_A_QUESTION, earlier_checks, take_quiz
from moe_ft.evaluation.skills import measure_skills, work_of
from moe_ft.evaluation.tasks import Tasks
from moe_ft.example import Example, places_by_turns
from moe_ft.progress import DECODING_WORK
from moe_ft.report.schema import AnswerRow, Answers, HitRates, Learning, Report, Routing, WorstExample
from moe_ft.routing.usage import shares

NEW_DOMAIN = "new domain"
_WORST_EXAMPLES = 8
_SHOWN_CHARACTERS = 600


def hit_rates(counts: Tensor) -> HitRates:
    return shares(counts).cpu().double().round(decimals=5).tolist()


@dataclass
class Harness:
    encoder: Encoder
    new: Examples | None
    original: dict[str, Examples]
    tokens: int
    sample_answers: int = 0
    metrics: dict[str, Metric] = field(default_factory=dict)
    tasks: Tasks | None = None
    skill_requests: int = 0  # for each skill
    source_names: list[str] = field(default_factory=list)  # of `new.sources`, if there are several
    quiz: list[Item] = field(default_factory=list)  # questions on documents
    earlier_quiz: list[Item] = field(default_factory=list)  # and on those of earlier runs

    @property
    def preferred(self) -> Examples | None:
        return self.new and self.new.preferred()

    @property
    def expected_work(self) -> float:
        """For `progress.phases`. Both models run everything."""
        measured = [example for examples in self.original.values() for example in measured_part(examples, self.tokens)]
        tokens = sum(map(len, measured)) + (int(self.new.lengths.sum()) if self.new else 0)
        answers = 2 * self.sample_answers * hardware.HOST.sample_answer_tokens * DECODING_WORK
        questions = len(self.quiz) + len(self.earlier_quiz) * bool(self.skill_requests)
        return 2 * (tokens + answers) + work_of(self.skill_requests) + questions * WORK_OF_A_QUESTION

    def run(self, base: Runner, tuned: Runner) -> Report:
        report: Report = {"new": None, "original": {}, "skills": {}}
        comparisons: dict[str, Comparison] = {}
        if self.new:
            whole = compare(base, tuned, self.new, "Measuring the new domain")
            if not self.new.desirable.all():
                report["preference"] = preference_figures(whole, self.new)
            if self.preferred:
                desirable = whole.part(np.flatnonzero(self.new.desirable).tolist())
                comparisons[NEW_DOMAIN] = replace(desirable, routing=whole.routing)
                report["new"] = learning_figures(desirable)
                report["new_by_source"] = self._by_source(desirable, self.preferred.sources)
        for name, examples in self.original.items():
            comparisons[name] = compare(base, tuned, measured_part(examples, self.tokens), f"Measuring {name}")
            report["original"][name] = forgetting_figures(comparisons[name], base, self.encoder)
        report["routing"] = {name: _routing(c) for name, c in comparisons.items()}
        report["layers"] = [layer.index for layer in find_layers(tuned.model)]
        report["difficulty"] = difficulty_buckets(list(comparisons.values()))
        report["worst_examples"] = self._worst(comparisons)
        if self.quiz:
            report["study"] = take_quiz(base, tuned, self.encoder, self.quiz)
        if self.sample_answers:
            report["answers"] = self._samples(base, tuned)
        if self.skill_requests:
            inputs = own_inputs(self.preferred or (), self.encoder)
            report["skills"], report["worse_answers"] = measure_skills(
                base, tuned, self.encoder, self.skill_requests, inputs, earlier_checks(self.earlier_quiz, self.encoder)
            )
        self._add_scores(report, base, tuned)
        return report

    def _by_source(self, comparison: Comparison, sources: np.ndarray) -> dict[str, Learning]:
        figures = {}
        for number, name in enumerate(self.source_names):
            if places := np.flatnonzero(sources == number).tolist():
                figures[name] = learning_figures(comparison.part(places))
        return figures

    def _text(self, tokens: list[int] | np.ndarray) -> str:
        text = decode(self.encoder, tokens)
        if self.encoder.tokenizer.chat_template:
            before, after = self.encoder.chat.frame
            text = text.removeprefix(before).removesuffix(after).removesuffix(self.encoder.chat.terminator or "")
        return text if len(text) <= _SHOWN_CHARACTERS else "…" + text[-_SHOWN_CHARACTERS:]

    def _worst(self, comparisons: dict[str, Comparison]) -> list[WorstExample]:
        rows: list[WorstExample] = []
        for name, comparison in comparisons.items():
            before, after = (comparison.per_example(key) / comparison.counts for key in ("nll_before", "nll_after"))
            for place in np.argsort(before - after)[:_WORST_EXAMPLES]:
                if after[place] > before[place]:
                    text = self._text(comparison.examples[place].ids)
                    rows.append({"domain": name, "text": text, "nll_before": before[place], "nll_after": after[place]})
        return sorted(rows, key=lambda row: row["nll_before"] - row["nll_after"])[:_WORST_EXAMPLES]

    def _from_every_source(self, count: int) -> list[Example]:
        if not self.preferred:
            return []
        return [self.preferred[place] for place in places_by_turns(self.preferred.sources)[:count]]

    def _samples(self, base: Runner, tuned: Runner) -> Answers:
        chosen = [(NEW_DOMAIN, example) for example in self._from_every_source(self.sample_answers)]
        chats = [(name, e) for name, examples in self.original.items() for e in examples[:100] if e.has_prompt]
        # Short references, so that an answer has the room to stop.
        chosen += sorted(chats, key=lambda item: item[1].label_count)[: self.sample_answers]
        if not chosen:
            return {}
        prompts, references = zip(*(split_example(example) for _, example in chosen), strict=True)
        limit = min(2 * max(map(len, references)), hardware.profile_of(tuned.device).sample_answer_tokens)
        before, after = (generate_answers(runner, self.encoder, prompts, limit) for runner in (base, tuned))
        rows: list[AnswerRow] = [
            {
                "domain": name,
                "prompt": self._text(prompt),
                "reference": self._text(reference),
                "before": old.text,
                "after": new.text,
            }
            for (name, _), prompt, reference, old, new in zip(chosen, prompts, references, before, after, strict=True)
        ]
        return {"limit": limit, "before": habits(before), "after": habits(after), "rows": rows}

    def _add_scores(self, report: Report, base: Runner, tuned: Runner) -> None:
        """Tasks and metrics are other people's code. One that fails must not cost the report."""
        scorers: dict[str, Callable[[Runner], dict[str, float]]] = {}
        if self.tasks:
            tasks = self.tasks
            scorers |= {name: partial(tasks.scores, name, self.encoder.tokenizer) for name in tasks.names}
        if self.metrics and self.preferred:
            answers = cache(partial(self._answers_and_references, self.preferred))
            scorers |= {metric.name: partial(_metric_scores, metric, answers) for metric in self.metrics.values()}
        report["scores"], report["failed_scores"] = {}, {}
        for name, score in scorers.items():
            try:
                before, after = score(base), score(tuned)
                report["scores"] |= {key: {"before": before[key], "after": after[key]} for key in before}
            except Exception as error:
                report["failed_scores"][name] = first_line(error)

    def _answers_and_references(self, examples: Examples, runner: Runner) -> dict[str, list[str]]:
        prompts, references = zip(*map(split_example, examples), strict=True)
        answers = generate_answers(runner, self.encoder, prompts, 2 * max(map(len, references)))
        return {
            "predictions": [answer.text.strip() for answer in answers],
            "references": [decode(self.encoder, reference, plain=True).strip() for reference in references],
        }


def _metric_scores(
    metric: Metric, answers: Callable[[Runner], dict[str, list[str]]], runner: Runner
) -> dict[str, float]:
    values = metric.compute(**answers(runner))
    return {f"{metric.name}: {key}": float(value) for key, value in values.items() if isinstance(value, int | float)}


def _routing(comparison: Comparison) -> Routing:
    totals, tokens = comparison.routing, sum(map(len, comparison.examples))
    figures: Routing = {}
    if "usage_before" in totals:
        figures["before"] = hit_rates(totals["usage_before"])
    if "usage_after" in totals:
        figures["after"] = hit_rates(totals["usage_after"])
    if "kept" in totals:
        figures["drift"] = (1 - totals["kept"] / tokens).tolist()
    if "plugin_tokens" in totals:
        figures["plugin_firing"] = (totals["plugin_tokens"] / tokens).tolist()
    return figures
