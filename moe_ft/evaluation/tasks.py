"""Standard benchmarks through lm-evaluation-harness."""

import os
from collections.abc import Sequence
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError, first_line

_CODE_SWITCH = "HF_ALLOW_CODE_EVAL"
_CODE_ADVICE = "Pass --run_task_code true, on a machine where that is safe."


class Tasks:
    """Made before training, so that whatever would stop a task is reported at once."""

    def __init__(self, names: Sequence[str], limit: int | None = None, may_run_code: bool = False) -> None:
        try:
            from lm_eval.tasks import TaskManager
        except ImportError as error:
            raise UserError("--tasks needs lm-eval. Install moe_ft with its `lm-eval` extra.") from error
        if may_run_code:
            os.environ[_CODE_SWITCH] = "1"
        # Indexing the built-in tasks takes many seconds, and task files do not need it.
        self.manager = TaskManager(include_defaults=not all(Path(name).is_file() for name in names))
        self.names, self.limit, self.may_run_code = list(names), limit, may_run_code
        try:
            tasks = self.manager.load(self.names)["tasks"]
            for task in tasks.values():
                task.build_all_requests(limit=1)
        except Exception as error:  # a task runs code and templates of its own
            advice = f" {_CODE_ADVICE}" if _CODE_SWITCH in str(error) else ""
            raise UserError(f"Cannot load the tasks {', '.join(names)}: {first_line(error)}{advice}") from error
        for name, task in tasks.items():
            if getattr(task, "UNSAFE_CODE", False) and not may_run_code:
                raise UserError(f"The task {name} runs code that the model writes. {_CODE_ADVICE}")

    def scores(self, name: str, tokenizer: PreTrainedTokenizerBase, runner: Runner) -> dict[str, float]:
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        with runner.inference():
            output = simple_evaluate(
                HFLM(pretrained=runner.model, tokenizer=tokenizer, backend="causal", batch_size=8),
                tasks=[name],
                limit=self.limit,
                task_manager=self.manager,
                bootstrap_iters=0,
                confirm_run_unsafe_code=self.may_run_code,
            )
        return {
            f"{task}: {key.removesuffix(',none')}": float(value)
            for task, results in (output or {}).get("results", {}).items()
            for key, value in results.items()
            if "," in key and "stderr" not in key
        }
