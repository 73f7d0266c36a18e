"""Learns the frontier's tasks one after another, and shows how much of each one's gain is left at the end."""

import argparse
from pathlib import Path

from eval.common import GRANITE, markdown
from eval.frontier import TASKS
from moe_ft.cli.main import main as moe_ft
from moe_ft.files import read_json


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `moe-ft train`.")
    parser.add_argument("--data", type=Path, required=True, help="As for eval.frontier.")
    parser.add_argument("--output_dir", type=Path, default=Path("results/sequence"))
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    options, flags = parser.parse_known_args(arguments)
    model, reports = options.model, {}
    for task in options.tasks:
        run = options.output_dir / task
        command = ["train", f"--model={model}", f"--data={options.data / task / 'train.jsonl'}", f"--output_dir={run}"]
        command += ["--max_steps=50", f"--per_device_train_batch_size={TASKS[task]}", "--eval_rows=100"]
        if not (run / "report.html").exists() and moe_ft([*command, "--resume_from_checkpoint=true", *flags]):
            raise SystemExit(2)
        model, reports[task] = run, read_json(run / "report.json")
    table = [["Task", "Loss before", "After its run", "At the end", "Gain kept"]]
    for task, report in reports.items():
        before, after = report["new"]["nll_before"], report["new"]["nll_after"]
        end = reports[options.tasks[-1]]["original"].get(f"earlier: {task}", report["new"])["nll_after"]
        table.append(
            [task, *(f"{loss:.3f}" for loss in (before, after, end)), f"{(before - end) / (before - after):.1%}"]
        )
    print(markdown(table))


if __name__ == "__main__":
    main()
