"""Keeps a benchmark's finished measurements, each under its settings and the code that made it."""

import argparse
import gc
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from eval.common import code_digest
from moe_ft.engine import hardware
from moe_ft.files import read_json, write_json

_DIGITS = 8


def add_record_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--any_code", action="store_true", help="Also take records that other code made.")
    parser.add_argument("--finished", action="store_true", help="Run nothing, and summarise what has been run.")


class Records:
    def __init__(self, folder: Path, any_code: bool = False, may_measure: bool = True) -> None:
        """With `any_code`, a record that other code made stands in where this code has made none."""
        self.folder, self.any_code, self.may_measure = folder, any_code, may_measure
        self.code = code_digest()[:_DIGITS]

    def path(self, name: str, settings: object, code: str) -> Path:
        key = hashlib.sha256(repr(settings).encode()).hexdigest()[:_DIGITS]
        return self.folder / f"{re.sub(r'[^\w.]+', '-', name)}-{key}-{code}.json"

    def get(self, name: str, settings: object, measure: Callable[[], dict[str, Any]]) -> dict[str, Any] | None:
        """The figures, with the `code` and `dtype` that made them. None if they are missing and may not be measured."""
        path = self.path(name, settings, self.code)
        if self.any_code and not path.exists():
            others = self.folder.glob(self.path(name, settings, "*").name)
            path = max(others, key=lambda other: other.stat().st_mtime, default=path)
        if self.may_measure and not path.exists():
            with FileLock(path.with_suffix(".lock")):  # several processes can share the work
                if not path.exists():
                    dtype = str(hardware.default_dtype(hardware.default_device())).removeprefix("torch.")
                    write_json(path, measure() | {"code": self.code, "dtype": dtype}, indent=None)
                    gc.collect()
        return read_json(path) if path.exists() else None
