"""moe-ft demo"""

from importlib.resources import files
from pathlib import Path

from moe_ft.cli import train
from moe_ft.cli.parsing import Parser
from moe_ft.files import read_json
from moe_ft.progress import printable, say

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PAGES = Path(str(files("moe_ft.data") / "demo_pages"))
# Everything is small, for the sake of two cores without bfloat16.
_FLAGS = {
    "study_questions": 60,
    "replay_tokens": 2000,
    "learning_rate": 1.2e-3,  # so little replay cannot hold the higher rate of a short run
    "num_train_epochs": 4,
    "logging_steps": 4,
    "save_strategy": "no",
    "eval_tokens": 150,
    "sample_answers": 0,
    "skill_requests": 0,
}


def main(argv: list[str]) -> None:
    parser = Parser("demo", epilog="Other flags go to `moe-ft train`.")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--output_dir", default="moe-ft-demo")
    parsed, rest = parser.parse_known_args(argv)
    say(f"Teaching the model the made-up pages in {PAGES}.")
    flags = _FLAGS | {"model": parsed.model, "data": PAGES, "output_dir": parsed.output_dir}
    train.main([*(f"--{name}={value}" for name, value in flags.items()), *rest], preset=frozenset(_FLAGS))
    for row in read_json(Path(parsed.output_dir, "report.json")).get("study", {}).get("answers", ()):
        print(printable(f"\n{row['question']}\n  before: {row['before']!r}\n  after:  {row['after']!r}"))
    print(f"\nAsk it more with: moe-ft chat {parsed.output_dir} --compare")
