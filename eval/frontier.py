"""Gain on a new domain against forgetting, for moe_ft and its peers, measured on exported checkpoints.

`--data` is a folder with NAME/train.jsonl and NAME/test.jsonl for each task and original domain. Each finished run is
kept in `--output_dir`, so the benchmark can stop and go on.
"""

import argparse
import gc
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from eval.common import GRANITE, markdown
from moe_ft import load_model
from moe_ft.cli.main import main as moe_ft
from moe_ft.data.encoder import Encoder
from moe_ft.data.suite import built_in_suite
from moe_ft.engine import hardware
from moe_ft.engine.runner import Runner
from moe_ft.evaluation.comparison import compare
from moe_ft.evaluation.forgetting import learning_figures
from moe_ft.example import Example, take_tokens
from moe_ft.files import read_json, write_json
from moe_ft.loading import load_tokenizer
from moe_ft.report.plots import frontier_plot
from moe_ft.report.tables import mean
from moe_ft.retention.teacher import Teacher

# Rows in a step, which make about equally many new tokens, and the rate at which plain LoRA learns the task best.
TASKS = {"banking77": (16, 2e-3), "intent_zh": (8, 2e-3), "esperanto": (20, 1e-3)}
ORIGINAL = ("wikitext2", "gsm8k", "humaneval")
PEERS = ("LoRA", "LoRA + real replay")
_FULL = "--method full --replay none --optim adafactor --learning_rate 1e-4"
_LAST = "--method last --replay none --learning_rate 3e-4"
RUNS = {
    **dict.fromkeys(PEERS, "--method lora --replay none"),
    "ESFT": "--method experts --replay none --learning_rate 3e-4",
    "moe_ft auto": "",
    "moe_ft plugin": "--method plugin",
    "last": _LAST,
    "last + routers": f"{_LAST} --router train",
    "full": _FULL,
    "full + routers": f"{_FULL} --router train",
    **{f"warm-up: {steps}": f"--method plugin --warm_up {steps}" for steps in ("none", "rows", "rows+imitate")},
}
DEFAULT_RUNS = [
    *(f"{task}:{run}" for task in TASKS for run in list(RUNS)[:4]),
    *(f"banking77:{run}" for run in RUNS if run.startswith(("last", "full"))),
    *(f"esperanto:{run}" for run in RUNS if "--method plugin" in RUNS[run]),
]
_REAL_REPLAY_SHARE = 0.2
_PASSAGE_TOKENS = 160


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.encoder = options, Encoder(load_tokenizer(options.model))
        self.teachers = cache(self._teachers)

    def rows(self, name: str, split: str) -> Any:
        return self.encoder.load(self.options.data / name / f"{split}.jsonl").shuffled()

    def passages(self, name: str, split: str) -> list[Example]:
        """Plain text is cut short, so that a small sample covers many rows."""
        return [row if row.has_prompt else Example.of(row.ids[:_PASSAGE_TOKENS]) for row in self.rows(name, split)]

    def _teachers(self) -> dict[str, Teacher]:
        domains = {name: self.passages(name, "test") for name in ORIGINAL}
        domains["chat"] = list(built_in_suite(self.encoder)["chat"].shuffled())
        base, tokens = Runner(load_model(self.options.model)), self.options.eval_tokens
        return {
            name: Teacher.record(base, take_tokens(rows, tokens, labelled_only=True)) for name, rows in domains.items()
        }

    def learning(self, runner: Runner, task: str) -> dict[str, Any]:
        rows = self.rows(task, "test")[: self.options.test_steps * TASKS[task][0]]
        figures = learning_figures(compare(runner, runner, rows))
        return {"loss": figures["nll_after"], "exact_match": figures["exact_match_after"], "rows": len(rows)}

    def cached(self, name: str, compute: Any) -> dict[str, Any]:
        options = self.options
        settings = Path(options.model).name, options.steps, options.test_steps, options.eval_tokens, options.peer_engine
        protocol = "-".join(map(str, settings))
        path = options.output_dir / protocol / f"{name.replace(':', '')}.json"
        if not path.exists():
            write_json(path, compute())
            gc.collect()
        return read_json(path)

    def result(self, task: str, run: str) -> dict[str, Any]:
        before = self.cached(f"{task} base", lambda: self.learning(Runner(load_model(self.options.model)), task))
        after = self.cached(f"{task} {run}", lambda: self._measure(task, run))
        by_loss = after["exact_match"] is None
        gain = before["loss"] - after["loss"] if by_loss else after["exact_match"] - before["exact_match"]
        return after | {"gain": gain, "gain_name": "fall in loss" if by_loss else "rise in exact match"}

    def _measure(self, task: str, run: str) -> dict[str, Any]:
        teachers = self.teachers()
        with tempfile.TemporaryDirectory(dir=self.options.output_dir) as folder:
            training = self._train(task, run, Path(folder))
            gc.collect()
            tuned = Runner(load_model(Path(folder, "export")))
            kl = {name: teacher.mean_divergence(tuned) for name, teacher in teachers.items()}
            return self.learning(tuned, task) | {"kl": kl, "training": training}

    def _train(self, task: str, run: str, folder: Path) -> dict[str, Any]:
        options, (batch, rate) = self.options, TASKS[task]
        rows = list(self.rows(task, "train")[: batch * options.steps])
        steps = options.steps
        if run == PEERS[1]:
            tokens = int(_REAL_REPLAY_SHARE * sum(map(len, rows)) / 2)
            rows += [row for name in ORIGINAL[:2] for row in take_tokens(self.passages(name, "train"), tokens)]
            steps = -(-len(rows) // batch)
        settings: dict[str, Any] = {
            "output_dir": str(folder / "run"),
            "max_steps": steps,
            "per_device_train_batch_size": batch,
            "save_strategy": "no",
        }
        settings |= {"learning_rate": rate} if run in PEERS else {}
        if run in PEERS and options.peer_engine == "trl":
            return self._train_with_trl(rows, settings, folder / "export")
        write_json(folder / "rows.json", [row.to_row() for row in rows])
        flags = [f"--{key}={value}" for key, value in settings.items()] + RUNS[run].split()
        if moe_ft(["train", f"--model={options.model}", f"--data={folder / 'rows.json'}", "--report=false", *flags]):
            raise SystemExit(2)
        gc.collect()
        moe_ft(["export", str(folder / "run"), f"--to={folder / 'export'}"])
        if options.keep:
            shutil.copytree(folder / "run", options.output_dir / "runs" / f"{task} {run}", dirs_exist_ok=True)
        return read_json(folder / "run/report.json")["training"]

    def _train_with_trl(self, rows: list[Example], settings: dict[str, Any], to: Path) -> dict[str, Any]:
        from eval.peer import peer_trainer

        model = AutoModelForCausalLM.from_pretrained(
            self.options.model, dtype=hardware.default_dtype(hardware.default_device())
        )
        trainer = peer_trainer(model, self.encoder.tokenizer, rows, **settings)
        seconds = trainer.train().metrics["train_runtime"]
        trainer.model.to(torch.float32).merge_and_unload().to(torch.bfloat16).save_pretrained(to)
        return {"seconds": seconds, "tokens": sum(map(len, rows)), "method": "lora"}


def summarise(results: dict[tuple[str, str], dict[str, Any]], folder: Path) -> None:
    domains = [*ORIGINAL, "chat"]
    table = [["Task", "Run", "Gain", "Test loss", "Forgetting", *domains]]
    panels: dict[str, Any] = {}
    for (task, run), result in results.items():
        forgetting = mean(list(result["kl"].values()))
        error = (
            np.sqrt(result["exact_match"] * (1 - result["exact_match"]) / result["rows"])
            if result["exact_match"]
            else None
        )
        gain = f"{result['gain']:.3f}" + (f" ± {error:.3f}" if error else "")
        table.append(
            [task, run, gain, f"{result['loss']:.3f}", *(f"{kl:.4f}" for kl in (forgetting, *result["kl"].values()))]
        )
        if not run.startswith("warm-up"):
            panels.setdefault(task, (result["gain_name"], {}))[1][run] = forgetting, result["gain"]
    (folder / "frontier.md").write_text(markdown(table), encoding="utf-8")
    if panels:
        (folder / "frontier.png").write_bytes(frontier_plot(panels))
    print(markdown(table))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, default=Path("results"))
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--runs", nargs="+", default=DEFAULT_RUNS, metavar="TASK:RUN", help=f"Runs: {', '.join(RUNS)}.")
    parser.add_argument("--steps", type=int, default=50, help="50 steps are about 50,000 tokens of the chat tasks.")
    parser.add_argument("--test_steps", type=int, default=16, help="The test set's size, in steps' worth of rows.")
    parser.add_argument("--eval_tokens", type=int, default=3000, help="Of each original domain.")
    parser.add_argument(
        "--peer_engine", choices=("trl", "moe_ft"), default="trl", help="moe_ft trains the same LoRA sooner."
    )
    parser.add_argument("--keep", action="store_true", help="Keep the run folders.")
    options = parser.parse_args(arguments)
    hardware.prepare_process()
    options.output_dir.mkdir(parents=True, exist_ok=True)
    benchmark, pairs = Benchmark(options), [entry.split(":", 1) for entry in options.runs]
    summarise({(task, run): benchmark.result(task, run) for task, run in pairs}, options.output_dir)


if __name__ == "__main__":
    main()
