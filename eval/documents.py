"""Answers about documents after training on them, for study and its rivals, and after three sets in a row.

Each run is kept in `--output_dir` under the code that made it, so the benchmark can stop and go on.
"""

import argparse
import gc
import hashlib
import re
from functools import partial
from pathlib import Path

from eval.common import GRANITE, code_digest, markdown
from eval.corpora import Corpus, Question
from eval.corpora.generated import generated
from eval.corpora.manual import manual
from moe_ft.cli.main import main as moe_ft
from moe_ft.data.conversation import Conversation, Turn
from moe_ft.evaluation.answers import generate_answers
from moe_ft.files import read_json, write_json, write_text
from moe_ft.settings import DataSettings, LoadSettings
from moe_ft.workflows.tuned import Tuned

RUNS = {
    "raw text": "--study false --method lora --replay none --num_train_epochs 12 --report false",
    "study, plain LoRA": "--method lora --replay none",
    "default": "",
    "plugin": "--method plugin",
}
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


def score(model: str, corpus: Corpus, file: Path, is_open_book: bool = False) -> list[str]:
    """The shares of right answers and of invented ones. The answers are kept in `file`."""
    if not file.exists():
        tuned = Tuned(LoadSettings(model), needs_base=False)
        encoder = tuned.encoder(DataSettings())
        requests = [_with_its_section(one, corpus) if is_open_book else one.text for one in corpus.questions]
        prompts = [encoder.tokens.encode(encoder.prompt_text(Conversation((Turn("user", text),)))) for text in requests]
        write_json(file, [answer.text for answer in generate_answers(tuned.runner, encoder, prompts, _ANSWER_TOKENS)])
        del tuned
        gc.collect()
    judged = [
        (one.key, is_right(one, text, corpus)) for one, text in zip(corpus.questions, read_json(file), strict=True)
    ]
    right, invented = [good for key, good in judged if key], [not good for key, good in judged if not key]
    return [f"{sum(part)}/{len(part)}" for part in (right, invented)]


def train(model: str, corpus: Corpus, run: Path, flags: list[str]) -> list[str]:
    """Returns the worst domain's KL, and the checkable requests that are right before and after."""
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
        return ["", ""]
    kl = max(domain["kl"] for name, domain in report["original"].items() if not name.startswith("earlier"))
    before, after = (round(sum(s[at] * s["count"] for s in report["skills"].values())) for at in ("before", "after"))
    return [f"{kl:.4f}", f"{before} to {after}"]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `moe-ft train`.")
    parser.add_argument("--output_dir", type=Path, default=Path("results/documents"))
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--corpora", nargs="+", choices=("generated", "manual"), default=["generated", "manual"])
    parser.add_argument("--runs", nargs="+", choices=(*RUNS, "sequence"), default=[*RUNS, "sequence"])
    parser.add_argument("--pages", type=int, default=64, help="Of each generated set.")
    options, flags = parser.parse_known_args(arguments)
    key = hashlib.sha256(repr((code_digest(), options.model, options.pages, flags)).encode()).hexdigest()[:12]
    table = [["Corpus", "Run", "Right", "Invented", "Worst KL", "Checkable requests"]]
    for name in options.corpora:
        corpus, folder = (
            generated(0, options.pages) if name == "generated" else manual(),
            options.output_dir / key / name,
        )
        base = partial(score, options.model, corpus)
        table.append([name, "base", *base(folder / "base.json"), "", ""])
        table.append([name, "base, open book", *base(folder / "open.json", is_open_book=True), "", ""])
        for run in [run for run in options.runs if run in RUNS]:
            kept = train(options.model, corpus, folder / run, [*RUNS[run].split(), *flags])
            table.append([name, run, *score(str(folder / run), corpus, folder / f"{run}.json"), *kept])
    model, folder = options.model, options.output_dir / key / "generated"
    for seed, run in enumerate(["default", "second", "third"] * ("sequence" in options.runs)):
        kept, model = train(model, generated(seed, options.pages), folder / run, flags), str(folder / run)
        first = score(model, generated(0, options.pages), folder / f"{run}.json")
        table.append(["generated", f"first set, after set {seed + 1}", *first, *kept])
    print(markdown(table))


if __name__ == "__main__":
    main()
