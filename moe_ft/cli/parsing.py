"""Flags from dataclasses and YAML files."""

import argparse
import json
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, TypeVar, get_args, get_origin

import yaml

from moe_ft.cli.main import COMMANDS
from moe_ft.errors import UserError

T = TypeVar("T")


class Parser(argparse.ArgumentParser):
    """Reads torch-free dataclasses, so that help and mistakes come back at once."""

    def __init__(self, command: str, *kinds: Any, **options: Any) -> None:
        super().__init__(f"moe-ft {command}", description=COMMANDS.get(command), allow_abbrev=False, **options)
        for item in (item for kind in kinds for item in fields(kind)):
            value_type = next(iter(get_args(item.type)), item.type)
            extra: dict[str, Any] = {
                "type": value_type,
                "default": item.default,
                "choices": item.metadata.get("choices"),
            }
            if get_origin(item.type) is list:
                extra |= {"nargs": "+", "action": "extend", "default": None}
            elif value_type is bool:
                extra |= {"type": boolean, "nargs": "?", "const": True, "metavar": "true|false"}
            shown = f" Default: {item.default}." if extra["default"] not in (None, "") else ""
            self.add_argument(f"--{item.name}", help=item.metadata["help"] + shown, **extra)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "yes", "no", "1", "0"):
        raise ValueError(text)
    return text.lower() in ("true", "yes", "1")


def values_for(kind: Any, parsed: argparse.Namespace) -> dict[str, Any]:
    return {item.name: value for item in fields(kind) if (value := getattr(parsed, item.name)) is not None}


def build(kind: type[T], parsed: argparse.Namespace) -> T:
    return kind(**values_for(kind, parsed))


def require(parsed: argparse.Namespace, *names: str) -> None:
    if missing := [f"--{name}" for name in names if not getattr(parsed, name)]:
        raise UserError(f"{' and '.join(missing)} must be given.")


def config_flags(path: str, overridden: list[str]) -> list[str]:
    """A YAML file as flags, so that it gets the same type checks. Flags in `overridden` win."""
    try:
        settings = yaml.safe_load(Path(path).read_text(encoding="utf-8-sig")) or {}
    except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {path}: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold one `name: value` line for each setting.")
    given = {flag.partition("=")[0] for flag in overridden}
    flags = []
    for key, value in settings.items():
        if value in (None, [], {}, "") or f"--{key}" in given:
            continue
        if key == "original_data" and isinstance(value, dict):
            value = [f"{name}={source}" for name, source in value.items()]
        flags += (
            [f"--{key}", *map(str, value)]
            if isinstance(value, list)
            else [f"--{key}={json.dumps(value) if isinstance(value, dict) else value}"]
        )
    return flags
