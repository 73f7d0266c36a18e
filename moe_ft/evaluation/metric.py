"""Loads `evaluate` metrics: the forgetting score, and the user's own."""

from pathlib import Path
from typing import Any

from moe_ft.errors import UserError, first_line


def load_metric(name: str) -> Any:
    import evaluate

    try:
        return evaluate.load(name, keep_in_memory=True)
    except (OSError, ImportError, ValueError) as error:
        raise UserError(f"Cannot load the metric {name}: {first_line(error)}") from error


def forgetting_metric() -> Any:
    """Needs no network. Call `.compute(predictions=texts, model=adapter, tokenizer=tokenizer)` on the result."""
    return load_metric(str(Path(__file__).with_name("moe_forgetting")))
