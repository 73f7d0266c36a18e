"""Loads `evaluate` metrics: the forgetting score, and the user's own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from moe_ft.errors import UserError, first_line


class Metric(Protocol):
    """What moe_ft uses of an `evaluate` module."""

    name: str

    def compute(self, **inputs: object) -> Mapping[str, object]: ...


def load_metric(name: str) -> Metric:
    import evaluate

    try:
        return evaluate.load(name, keep_in_memory=True)
    except (OSError, ImportError, ValueError) as error:
        raise UserError(f"Cannot load the metric {name}: {first_line(error)}") from error


def forgetting_metric() -> Metric:
    """Needs no network. Call `.compute(predictions=texts, model=adapter, tokenizer=tokenizer)` on the result."""
    return load_metric(str(Path(__file__).with_name("moe_forgetting")))
