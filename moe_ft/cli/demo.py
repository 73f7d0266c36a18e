"""moe-ft demo"""

import json
import tempfile
from pathlib import Path

from moe_ft.cli import train
from moe_ft.cli.parsing import Parser
from moe_ft.data.demo_domain import beacon_rows
from moe_ft.files import read_json
from moe_ft.progress import say

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Everything is small, so that two cores without bfloat16 finish in under ten minutes.
_FLAGS = {
    "method": "plugin",
    "layers": "last:12",
    "replay_tokens": 3000,
    "warm_up_tokens": 800,
    "max_steps": 24,
    "per_device_train_batch_size": 12,
    "logging_steps": 4,
    "save_strategy": "no",
    "eval_rows": 24,
    "eval_tokens": 300,
    "sample_answers": 3,
    "skill_requests": 0,
}


def main(argv: list[str]) -> None:
    parser = Parser("demo", epilog="Other flags go to `moe-ft train`.")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--output_dir", default="moe-ft-demo")
    parsed, rest = parser.parse_known_args(argv)
    say("Teaching the model to read harbour beacon signals, a code that it has never seen.")
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "beacons.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in beacon_rows(400)), encoding="utf-8")
        flags = _FLAGS | {"model": parsed.model, "data": data, "output_dir": parsed.output_dir}
        train.main([*(f"--{name}={value}" for name, value in flags.items()), *rest], preset=frozenset(_FLAGS))
    for row in read_json(Path(parsed.output_dir, "report.json")).get("answers", {}).get("rows", ()):
        print(
            f"\n{row['prompt']}",
            *(f"  {key + ':':<11}{row[key]!r}" for key in ("reference", "before", "after")),
            sep="\n",
        )
