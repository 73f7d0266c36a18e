"""Fine-tune Mixture-of-Experts models, keep what they knew, and export a stock checkpoint."""

from importlib import import_module
from typing import Any

# Imported on first use, so that `moe-ft --help` needs no torch.
_HOMES = {
    "MoEAdapter": "adapter",
    "MoETrainer": "training.trainer",
    "MoETrainingArguments": "training.arguments",
    "UserError": "errors",
    "forgetting_metric": "evaluation.metric",
    "load_examples": "data.encoder",
    "load_model": "loading",
    "protect": "training.protect",
    "measure_forgetting": "evaluation.forgetting",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'moe_ft' has no attribute {name!r}")
    return getattr(import_module(f"moe_ft.{_HOMES[name]}"), name)
