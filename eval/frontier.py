"""Gain on a new domain against forgetting, for moe_ft and its peers, measured on exported checkpoints.

`--data` is a folder with NAME/train.jsonl and NAME/test.jsonl for each task and original domain. Each finished run is
kept in `--output_dir` under its flags and the code that made it, so the benchmark can stop and go on.
"""

import argparse
import gc
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from eval.common import GRANITE, markdown
from eval.measures import ORIGINAL, RULES, Measures
from eval.records import Records, add_record_flags
from moe_ft import load_model
from moe_ft.cli.main import main as moe_ft
from moe_ft.engine import hardware
from moe_ft.engine.runner import Runner
from moe_ft.evaluation.skills import paired_score
from moe_ft.example import Example, take_tokens
from moe_ft.files import read_json, write_json
from moe_ft.overlay.model import identity_of
from moe_ft.report.plots import frontier_plot
from moe_ft.report.tables import mean
from moe_ft.retention.job import MIN_REPLAY_TOKENS
from moe_ft.retention.sampling import BARE_CALL, KINDS, broad_sample
from moe_ft.retention.writer import Writer


class Run(NamedTuple):
    flags: str = ""
    peer_rate: float | None = None  # makes it plain LoRA, which TRL can train
    mixed_in: str = ""  # real or own
    without: tuple[str, ...] = ()  # kinds of replay
    solves: bool = True  # whether it is asked the gsm8k problems, which take longer than its training


TASKS = {"banking77": 16, "intent_zh": 8, "esperanto": 20}  # rows in a step, which make about equally many tokens
HEADLINE, SEEDS = "banking77", (0, 1, 2)
WHOLE = "-whole"  # after a task's name: one epoch of all of its rows
_LORA = "--method lora --replay none"
_FULL = "--method full --replay none --optim adafactor --learning_rate 1e-4"
_LAST = "--method last --replay none --learning_rate 3e-4"
_PEERS = {
    **{f"LoRA {rate:g}": Run(_LORA, rate) for rate in (1e-4, 3e-4, 1e-3, 2e-3)},
    **{f"LoRA {rate:g} + own samples": Run(_LORA, rate, "own") for rate in (3e-4, 1e-3, 2e-3)},
}
_KINDS_OF_REPLAY = {  # as the manual groups them
    "text": ("text",),
    "requests": ("request", "whole answer"),
    "near": ("near",),
    "turns": ("turns",),
    "other kinds": ("system", "tools", "refusal", "long input"),
}
_ABLATIONS = {
    "without shield": Run("--shield false", solves=False),
    "without anchor": Run("--anchor_weight 0", solves=False),
    **{f"without {name}": Run(without=kinds, solves=False) for name, kinds in _KINDS_OF_REPLAY.items()},
}
RUNS = {
    "moe_ft auto": Run(),
    **_PEERS,
    **_ABLATIONS,
    "LoRA 0.002 + real replay": Run(_LORA, 2e-3, "real"),
    "ESFT": Run("--method experts --replay none --learning_rate 3e-4"),
    "moe_ft plugin": Run("--method plugin"),
    "last": Run(_LAST),
    "last + routers": Run(f"{_LAST} --router train"),
    "full": Run(_FULL),
    **{f"warm-up {steps}": Run(f"--method plugin --warm_up {steps}") for steps in ("none", "rows", "rows+imitate")},
}
DEFAULT_RUNS = [
    *(f"{task}:{run}" for task in TASKS for run in ("moe_ft auto", *_PEERS)),
    *(f"{HEADLINE}:{run}:{seed}" for seed in SEEDS[1:] for run in ("moe_ft auto", *_PEERS)),
    *(f"{HEADLINE}:{run}" for run in _ABLATIONS),
    *(f"{HEADLINE}{WHOLE}:{run}" for run in ("moe_ft auto", "LoRA 0.0003", "LoRA 0.001 + own samples")),
]
_MIXED_SHARE = 0.2


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.measures = options, Measures(options)
        self.records = Records(options.output_dir / "records", options.any_code, not options.finished)
        self.judging = options.model, options.test_steps, options.skill_requests
        self.solving = options.model, options.problems, options.answer_tokens

    def _base(self) -> Runner:
        return Runner(load_model(self.options.model))

    def _on_task(self, runner: Runner, task: str) -> dict[str, Any]:
        name = task.removesuffix(WHOLE)
        return self.measures.on_task(runner, name, self.options.test_steps * TASKS[name])

    def _gsm8k(self, runner: Runner) -> dict[str, Any]:
        return {"solved": self.measures.gsm8k(runner)}

    def settings_of(self, run: str) -> tuple[object, ...]:
        options = self.options
        return RUNS[run]._replace(solves=True), options.steps, options.peer_engine, options.eval_tokens, self.judging

    def result(self, task: str, run: str, seed: int) -> dict[str, Any] | None:
        """Paired with the base's. None for a run that is not finished and may not be made."""
        after, solved = self._tuned_records(task, run, seed)
        before = after and self._base_record(task, after["rules"])
        if not (before and after):
            return None
        solved_before = solved and self.records.get("base gsm8k", self.solving, lambda: self._gsm8k(self._base()))
        by_loss = after["exact_match"] is None
        pairs = {name: list(zip(old, after["skills"][name], strict=True)) for name, old in before["skills"].items()}
        return after | {
            "gain": before["loss"] - after["loss"] if by_loss else after["exact_match"] - before["exact_match"],
            "gain_name": "fall in loss" if by_loss else "rise in exact match",
            "skills": {name: paired_score(own) for name, own in pairs.items()},
            "all_skills": paired_score([pair for own in pairs.values() for pair in own]),
            "gsm8k": solved_before and paired_score(list(zip(solved_before["solved"], solved["solved"], strict=True))),
        }

    def _base_record(self, task: str, rules: str) -> dict[str, Any] | None:
        """Answers are only paired with those that the same rules have scored."""
        records = self.records if rules == RULES else Records(self.records.folder, any_code=True, may_measure=False)
        name = f"{task.removesuffix(WHOLE)} base {rules}"
        return records.get(name, self.judging, lambda: self._on_task(self._base(), task))

    def _tuned_records(self, task: str, run: str, seed: int) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        """gsm8k has a record of its own, so that it can be added later, at the price of training again."""
        name, settings = f"{task} {run} {seed}", self.settings_of(run)
        with tempfile.TemporaryDirectory(dir=self.options.output_dir) as folder:

            @cache
            def trained() -> tuple[Runner, dict[str, Any]]:
                training = self._train(task, RUNS[run], seed, Path(folder))
                gc.collect()
                return Runner(load_model(Path(folder, "export"))), training

            def judge() -> dict[str, Any]:
                tuned, training = trained()
                return self._on_task(tuned, task) | self.measures.divergences(tuned) | {"training": training}

            figures = self.records.get(name, settings, judge)
            if not (RUNS[run].solves and self.options.problems):
                return figures, None
            return figures, self.records.get(
                f"{name} gsm8k", (settings, self.solving), lambda: self._gsm8k(trained()[0])
            )

    def _mixed_in(self, kind: str, tokens: int) -> list[Example]:
        if kind == "real":
            sources = [self.measures.passages(name, "train") for name in ORIGINAL[:2]]
            return [row for rows in sources for row in take_tokens(rows, tokens // 2)]
        base = self._base()
        writer = Writer(base, self.measures.encoder, identity_of(base.model))
        samples = broad_sample(writer, max(tokens, MIN_REPLAY_TOKENS)).samples
        return [one for one in samples if one.kind != BARE_CALL]  # as labels, they would teach calls without tools

    def _train(self, task: str, run: Run, seed: int, folder: Path) -> dict[str, Any]:
        options, name = self.options, task.removesuffix(WHOLE)
        rows = list(self.measures.rows(name, "train", seed)[: TASKS[name] * options.steps if task == name else None])
        if run.mixed_in:
            rows += self._mixed_in(run.mixed_in, int(_MIXED_SHARE * sum(map(len, rows))))
        settings: dict[str, Any] = {
            "output_dir": str(folder / "run"),
            "max_steps": -(-len(rows) // TASKS[name]),
            "per_device_train_batch_size": TASKS[name],
            "save_strategy": "no",
            "seed": seed,
        }
        settings |= {"learning_rate": run.peer_rate} if run.peer_rate else {}
        if run.peer_rate and options.peer_engine == "trl":
            return self._train_with_trl(rows, settings, folder / "export")
        write_json(folder / "rows.json", [row.to_row() for row in rows])
        flags = [f"--{key}={value}" for key, value in settings.items()] + run.flags.split()
        with patch.dict(KINDS, dict.fromkeys(run.without, (0, 1))):
            if moe_ft(
                ["train", f"--model={options.model}", f"--data={folder / 'rows.json'}", "--report=false", *flags]
            ):
                raise SystemExit(2)
        gc.collect()
        moe_ft(["export", str(folder / "run"), f"--to={folder / 'export'}"])
        training = read_json(folder / "run/report.json")["training"]
        return {name: training[name] for name in ("seconds", "tokens", "method")}

    def _train_with_trl(self, rows: list[Example], settings: dict[str, Any], to: Path) -> dict[str, Any]:
        from eval.peer import peer_trainer

        model = AutoModelForCausalLM.from_pretrained(
            self.options.model, dtype=hardware.default_dtype(hardware.default_device())
        )
        trainer = peer_trainer(model, self.measures.encoder.tokenizer, rows, **settings)
        seconds = trainer.train().metrics["train_runtime"]
        trainer.model.to(torch.float32).merge_and_unload().to(torch.bfloat16).save_pretrained(to)
        return {"seconds": seconds, "tokens": sum(map(len, rows)), "method": "lora"}


def _change(score: dict[str, Any]) -> str:
    return f"{score['before']:.0%} to {score['after']:.0%} ± {score['error']:.0%}"


def _row(result: dict[str, Any]) -> list[str]:
    exact = result["exact_match"]
    error = f" ± {np.sqrt(exact * (1 - exact) / result['rows']):.3f}" if exact else ""
    worse = [name for name, score in result["skills"].items() if score["before"] - score["after"] > score["error"]]
    return [
        f"{result['gain']:.3f}{error}",
        _change(result["all_skills"]),
        ", ".join(worse) or "none",
        _change(result["gsm8k"]) if result["gsm8k"] else "",
        f"{mean(list(result['kl'].values())):.4f}",
        f"{max(result['first_token_kl'].values()):.3f}",
        f"{result['code']}, {result['dtype']}",
    ]


def summarise(results: dict[tuple[str, str, int], dict[str, Any]], folder: Path) -> None:
    """The plot shows the mean over seeds."""
    header = ["Task", "Run", "Seed", "Gain", "Requests", "Skills down", "gsm8k", "Mean KL", "Worst first-token KL"]
    table = markdown([[*header, "Code"], *([*key, *_row(result)] for key, result in sorted(results.items()))])
    panels: dict[str, Any] = {}
    for (task, run, _), result in results.items():
        if run not in _ABLATIONS and not run.startswith("warm-up"):
            seeds = [other for key, other in results.items() if key[:2] == (task, run)]
            point = mean([kl for one in seeds for kl in one["kl"].values()]), mean([one["gain"] for one in seeds])
            panels.setdefault(task, (result["gain_name"], {}))[1][run] = point
    (folder / "frontier.md").write_text(table, encoding="utf-8")
    if panels:
        (folder / "frontier.png").write_bytes(frontier_plot(panels))
    print(table)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, default=Path("results"))
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument(
        "--runs", nargs="+", default=DEFAULT_RUNS, metavar="TASK:RUN[:SEED]", help=f"Runs: {', '.join(RUNS)}."
    )
    parser.add_argument("--steps", type=int, default=30, help="30 steps are 40,000 tokens of banking77.")
    parser.add_argument("--test_steps", type=int, default=14, help="The test set's size, in steps' worth of rows.")
    parser.add_argument("--eval_tokens", type=int, default=1500, help="Of each original domain.")
    parser.add_argument("--peer_engine", choices=("trl", "moe_ft"), default="moe_ft", help="Both train the same LoRA.")
    parser.add_argument("--skill_requests", type=int, default=12, help="Checkable requests for each skill.")
    parser.add_argument("--problems", type=int, default=200, help="Of gsm8k; 0 leaves them for later.")
    parser.add_argument("--answer_tokens", type=int, default=320, help="For each of those.")
    add_record_flags(parser)
    options = parser.parse_args(arguments)
    hardware.prepare_process()
    options.output_dir.mkdir(parents=True, exist_ok=True)
    benchmark, entries = Benchmark(options), [[*entry.split(":"), "0"][:3] for entry in options.runs]
    keys = [(task, run, int(seed)) for task, run, seed in entries]
    summarise({key: result for key in keys if (result := benchmark.result(*key))}, options.output_dir)


if __name__ == "__main__":
    main()
