"""The files of a run: its settings, what a resume must match, and its private samples."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from moe_ft.data.examples import Examples
from moe_ft.errors import UserError
from moe_ft.example import Example, take_tokens
from moe_ft.files import read_json, remove, require_unused, write_json, write_text
from moe_ft.model import ranks
from moe_ft.training.arguments import MoETrainingArguments
from moe_ft.training.settings import EvalSettings, RunSettings

_DOMAIN_SAMPLE_TOKENS = 16_384
_UNSAVED = ("resume_from_checkpoint", "overwrite", "hub_token", "local_rank")
# These change what is written or shown, not what is learned. Data is compared by content instead of by path.
_FREE_ON_RESUME = (
    *(
        "output_dir",
        "data",
        "report",
        "run_name",
        "disable_tqdm",
        "log",
        "save_",
        "hub_",
        "push_to_hub",
        "ddp_",
        "eval_",
    ),
    *("do_", "token_budget", "activation_checkpointing", "gradient_checkpointing", *EvalSettings.__annotations__),
)
_RUN_FILES = (
    "run.yaml",
    "report.*",
    "adapter_*",
    "metrics.jsonl",
    "checkpoint-*",
    "private",
    "warm_up",
    "within_budget",
    "base",
)


def _plain(settings: RunSettings, args: MoETrainingArguments) -> dict[str, Any]:
    values = asdict(settings) | args.to_dict()
    return json.loads(json.dumps({key: value for key, value in values.items() if key not in _UNSAVED}, default=str))


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.private = self.path / "private"

    def saved_settings(self) -> dict[str, Any] | None:
        file = self.path / "run.yaml"
        return yaml.safe_load(file.read_text(encoding="utf-8")) if file.exists() else None

    def require_free(self, overwrite: bool) -> None:
        if not (overwrite and self.saved_settings()):
            require_unused(
                self.path, "Choose another --output_dir, or pass --resume_from_checkpoint true or --overwrite true."
            )

    def start(
        self, settings: RunSettings, args: MoETrainingArguments, identity: dict[str, Any], resuming: bool
    ) -> None:
        """Record a new run, or check that a resumed one has the same settings, data and processes."""
        current, saved = _plain(settings, args), self.saved_settings()
        if resuming and saved:
            self.require_same(settings, args, identity)
        ranks.barrier()
        if ranks.rank() == 0:
            for pattern in _RUN_FILES if saved and not resuming else ():
                for leftover in self.path.glob(pattern):
                    remove(leftover)
            write_text(self.path / "run.yaml", yaml.safe_dump(current, sort_keys=False, allow_unicode=True))
            self.private.mkdir(mode=0o700, exist_ok=True)
        self.note(identity=identity)

    def require_same(self, settings: RunSettings, args: MoETrainingArguments, identity: dict[str, Any]) -> None:
        current, saved = _plain(settings, args), self.saved_settings() or {}
        differences = [
            f"--{key} was {saved[key]} and is now {value}"
            for key, value in current.items()
            if key in saved and saved[key] != value and (key == "data_seed" or not key.startswith(_FREE_ON_RESUME))
        ]
        earlier = self.notes().get("identity", identity)
        differences += [f"the {key} changed" for key, value in identity.items() if earlier.get(key) != value]
        if differences:
            raise UserError(f"Cannot resume {self.path}: {'; '.join(differences)}.")

    def notes(self) -> dict[str, Any]:
        file = self.private / "notes.json"
        return read_json(file) if file.exists() else {}

    def note(self, **values: Any) -> None:
        if ranks.rank() == 0:
            write_json(self.private / "notes.json", self.notes() | values)
        ranks.barrier()

    def keep_domains(self, domains: dict[str, dict[str, Examples]]) -> None:
        """Token ids from each domain's `train` and `test` parts, for later runs to replay and to measure."""
        kept = {
            name: {
                part: [e.to_row() for e in take_tokens(examples.shuffled(), _DOMAIN_SAMPLE_TOKENS)]
                for part, examples in parts.items()
            }
            for name, parts in domains.items()
        }
        if ranks.rank() == 0:
            write_json(self.private / "domains.json", kept, indent=None)

    def domains(self) -> dict[str, dict[str, Examples]]:
        file = self.private / "domains.json"
        kept = read_json(file) if file.exists() else {}
        return {
            name: {part: Examples.store(map(Example.from_row, rows)) for part, rows in parts.items()}
            for name, parts in kept.items()
        }
