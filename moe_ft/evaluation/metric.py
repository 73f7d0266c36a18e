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


def load_answer_metric(name: str) -> Metric:
    """Tried at once, since many metrics take labels or need more than two texts."""
    metric = load_metric(name)
    try:
        metric.compute(predictions=["the first answer"], references=["the first reference"])
    except Exception as error:  # a metric runs code of its own
        raise UserError(f"The metric {name} cannot score a text against its reference: {first_line(error)}") from error
    return metric


def forgetting_metric() -> Metric:
    """Needs no network. Call `.compute(predictions=texts, model=adapter, tokenizer=tokenizer)` on the result."""
    return load_metric(str(Path(__file__).with_name("moe_forgetting")))
