"""Messages and progress bars on standard error, from the first process only."""

import os
import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if _is_first_process():
        tqdm.write(message, file=sys.stderr)


def track(items: Iterable[T], title: str | None, unit: str = "it") -> Iterable[T]:
    """Show a bar once the loop has run for a second; no title means no bar."""
    return tqdm(items, desc=title, unit=unit, delay=1, mininterval=1, disable=not (title and _is_first_process()))
