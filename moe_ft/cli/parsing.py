"""Flags from dataclasses."""

import argparse
from dataclasses import fields
from typing import Any, NoReturn, TypeVar, get_args, get_origin

from moe_ft.cli.main import COMMANDS
from moe_ft.errors import UserError

T = TypeVar("T")
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class _OneSource(argparse.Action):
    """A second source would silently take the place of the first."""

    def __call__(self, parser: argparse.ArgumentParser, parsed: argparse.Namespace, value: object, *_: object) -> None:  # type: ignore[override]
        if getattr(parsed, self.dest) not in (None, "self", "none", value) and value not in ("self", "none"):
            parser.error(f"--{self.dest} takes one source. Put several files in a folder")
        setattr(parsed, self.dest, value)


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
                extra |= SWITCH
            elif item.name in ("eval_data", "replay"):
                extra |= {"action": _OneSource}
            shown = f" Default: {item.default}." if extra["default"] not in (None, "") else ""
            self.add_argument(f"--{item.name}", help=item.metadata["help"] + shown, **extra)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def boolean(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise ValueError(text)
    return BOOLEANS[text.lower()]


SWITCH: dict[str, Any] = {"type": boolean, "nargs": "?", "const": True, "metavar": "true|false"}


def values_for(kind: Any, parsed: argparse.Namespace) -> dict[str, Any]:
    return {item.name: value for item in fields(kind) if (value := getattr(parsed, item.name)) is not None}


def build(kind: type[T], parsed: argparse.Namespace) -> T:
    return kind(**values_for(kind, parsed))


def require(parsed: argparse.Namespace, *names: str) -> None:
    if missing := [f"--{name}" for name in names if not getattr(parsed, name)]:
        raise UserError(f"{' and '.join(missing)} must be given.")
