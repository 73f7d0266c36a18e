"""Answers about documents after training on them, for study and its rivals, and after three sets in a row.

Each run's answers are kept in `--output_dir` under the code that made them, so the benchmark can stop and go on.
"""

import argparse
import gc
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from eval.common import GRANITE, markdown
from eval.corpora import Corpus, Question
from eval.corpora.generated import generated
from eval.corpora.manual import manual
from eval.records import Records, add_record_flags
from moe_ft.cli.main import main as moe_ft
from moe_ft.data.conversation import Conversation, Turn
from moe_ft.evaluation.answers import generate_answers
from moe_ft.files import read_json, write_text
from moe_ft.settings import DataSettings, LoadSettings
from moe_ft.workflows.tuned import Tuned

RUNS = {
    "raw text": "--study false --method lora --replay none --num_train_epochs 12 --report false",
    "study, plain LoRA": "--method lora --replay none",
    "default": "",
    "plugin": "--method plugin",
}
_UNTRAINED = "base", "base, open book"
_LATER_SETS = {"first set, after set 2": 2, "first set, after set 3": 3}
_ANSWER_TOKENS, _MOST_WORDS, _MOST_OTHER_FACTS = 96, 50, 1
_ADMITS = re.compile(r"(?i)(not|n't|no) (\w+ ){0,2}(say|know|mention|specif|information|state|provide)|unknown|unsure")


def is_right(question: Question, answer: str, corpus: Corpus) -> bool:
    """An answer that runs on, or gives the facts that other questions ask for, is a recitation."""
    if question.key is None:
        return _ADMITS.search(answer) is not None
    others = {other.key for other in corpus.questions if other.page == question.page and other.key} - {question.key}
    recited = sum(bool(re.search(key, answer, re.IGNORECASE)) for key in others)
    sentences = len(re.findall(r"[.!?](?:\s+[A-Z]|\s*$)", answer))
    is_brief = len(answer.split()) <= _MOST_WORDS and recited <= _MOST_OTHER_FACTS and sentences <= 2
    return is_brief and re.search(question.key, answer, re.IGNORECASE) is not None


def _with_its_section(question: Question, corpus: Corpus) -> str:
    sections = re.split(r"(?m)^(?=## )", corpus.pages[question.page])
    holding = [text for text in sections if question.key and re.search(question.key, text, re.IGNORECASE)]
    return f"{''.join(holding or sections[:1])}\n\n{question.text} Answer in one sentence."


def answers_of(model: str, corpus: Corpus, is_open_book: bool = False) -> dict[str, Any]:
    tuned = Tuned(LoadSettings(model), needs_base=False)
    encoder = tuned.encoder(DataSettings())
    requests = [_with_its_section(one, corpus) if is_open_book else one.text for one in corpus.questions]
    prompts = [encoder.tokens.encode(encoder.prompt_text(Conversation((Turn("user", text),)))) for text in requests]
    return {"answers": [answer.text for answer in generate_answers(tuned.runner, encoder, prompts, _ANSWER_TOKENS)]}


def score(answers: Sequence[str], corpus: Corpus) -> list[str]:
    """The shares of right answers and of invented ones."""
    judged = [(one.key, is_right(one, text, corpus)) for one, text in zip(corpus.questions, answers, strict=True)]
    right, invented = [good for key, good in judged if key], [not good for key, good in judged if not key]
    return [f"{sum(part)}/{len(part)}" for part in (right, invented)]


def train(model: str, corpus: Corpus, run: Path, flags: list[str]) -> dict[str, Any]:
    """Returns what its report says was kept. A run that was stopped goes on, and a finished one stays as it is."""
    pages = run.with_name(f"{run.name} pages")
    for name, text in corpus.pages.items():
        write_text(pages / name, text)
    finished = run / ("report.json" if "--report" in flags else "report.html")
    command = ["train", f"--model={model}", f"--data={pages}", f"--output_dir={run}", "--resume_from_checkpoint=true"]
    if not finished.exists() and moe_ft([*command, *flags]):
        raise SystemExit(2)
    gc.collect()
    report = read_json(run / "report.json")
    if "original" not in report:
        return {}
    kl = {name: domain["kl"] for name, domain in report["original"].items() if not name.startswith("earlier")}
    return {"kl": kl, "skills": report["skills"]}


def _kept(record: dict[str, Any]) -> list[str]:
    """The worst domain's KL, and the checkable requests that are right before and after."""
    if "kl" not in record:
        return ["", ""]
    before, after = (round(sum(s[at] * s["count"] for s in record["skills"].values())) for at in ("before", "after"))
    return [f"{max(record['kl'].values()):.4f}", f"{before} to {after}"]


class Benchmark:
    def __init__(self, options: argparse.Namespace, flags: list[str]) -> None:
        self.options, self.flags, self.settings = options, flags, (options.model, options.pages, flags)
        self.records = Records(options.output_dir / "records", options.any_code, not options.finished)
        self.folder = options.output_dir / self.records.path("documents", self.settings, self.records.code).stem

    def corpus(self, name: str) -> Corpus:
        return generated(0, self.options.pages) if name == "generated" else manual()

    def row(self, name: str, run: str) -> list[str] | None:
        """None for a run that is not finished and may not be made."""
        record = self.records.get(f"{name} {run}", (self.settings, RUNS.get(run)), lambda: self._measure(name, run))
        return [name, run, *score(record["answers"], self.corpus(name)), *_kept(record)] if record else None

    def _measure(self, name: str, run: str) -> dict[str, Any]:
        corpus, model, folder = self.corpus(name), self.options.model, self.folder / name
        if run in _UNTRAINED:
            return answers_of(model, corpus, is_open_book=run == "base, open book")
        first = "default" if run in _LATER_SETS else run
        kept, model = train(model, corpus, folder / first, [*RUNS[first].split(), *self.flags]), str(folder / first)
        for seed in range(1, _LATER_SETS.get(run, 1)):
            later = folder / f"set {seed + 1}"
            kept, model = train(model, generated(seed, self.options.pages), later, self.flags), str(later)
        return kept | answers_of(model, corpus)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `moe-ft train`.")
    parser.add_argument("--output_dir", type=Path, default=Path("results"))
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--corpora", nargs="+", choices=("generated", "manual"), default=["generated", "manual"])
    parser.add_argument("--runs", nargs="*", choices=(*RUNS, "sequence"), default=[*RUNS, "sequence"])
    parser.add_argument("--pages", type=int, default=64, help="Of each generated set.")
    add_record_flags(parser)
    options, flags = parser.parse_known_args(arguments)
    runs = [*_UNTRAINED, *(run for run in options.runs if run in RUNS)]
    wanted = [(name, run) for name in options.corpora for run in runs]
    wanted += [("generated", run) for run in _LATER_SETS if "sequence" in options.runs]
    benchmark = Benchmark(options, flags)
    rows = [row for name, run in wanted if (row := benchmark.row(name, run))]
    print(markdown([["Corpus", "Run", "Right", "Invented", "Worst KL", "Checkable requests"], *rows]))


if __name__ == "__main__":
    main()
