"""Standard benchmarks through lm-evaluation-harness."""

from collections.abc import Sequence
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError, first_line


class Tasks:
    """Made before training, so that a missing package or an unknown task is reported at once."""

    def __init__(self, names: Sequence[str], limit: int | None = None) -> None:
        try:
            from lm_eval.tasks import TaskManager
        except ImportError as error:
            raise UserError("--tasks needs lm-eval. Install moe_ft with its `lm-eval` extra.") from error
        # Indexing the built-in tasks takes many seconds, and task files do not need it.
        self.manager = TaskManager(include_defaults=not all(Path(name).is_file() for name in names))
        self.names, self.limit = list(names), limit
        try:
            self.manager.load(self.names)
        except (KeyError, OSError, ValueError) as error:
            raise UserError(f"Cannot load the tasks {', '.join(names)}: {first_line(error)}") from error

    def scores(self, runner: Runner, tokenizer: PreTrainedTokenizerBase) -> dict[str, float]:
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        with runner.inference():
            model = HFLM(pretrained=runner.model, tokenizer=tokenizer, batch_size=8)
            output = simple_evaluate(
                model, tasks=self.names, limit=self.limit, task_manager=self.manager, bootstrap_iters=0
            )
        return {
            f"{task}: {key.removesuffix(',none')}": float(value)
            for task, results in (output or {}).get("results", {}).items()
            for key, value in results.items()
            if "," in key and "stderr" not in key
        }
