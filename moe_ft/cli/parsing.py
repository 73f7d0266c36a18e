"""Flags from dataclasses."""

import argparse
from dataclasses import fields
from typing import Any, NoReturn

from transformers.hf_argparser import DataClassType, HfArgumentParser, string_to_bool

from moe_ft.cli.main import COMMANDS
from moe_ft.errors import UserError

BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class _Store(argparse.Action):
    """A repeated flag adds to a list. Otherwise the last one counts, unless it would silently drop a source."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        parsed: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        earlier = getattr(parsed, self.dest)
        if isinstance(values, list) and earlier is not self.default:
            values = earlier + values
        elif self.dest in ("eval_data", "replay") and len({earlier, values} - {None, "self", "none"}) > 1:
            parser.error(f"--{self.dest} takes one source. Put several files in a folder")
        setattr(parsed, self.dest, values)


class Parser(HfArgumentParser):
    """With dataclasses that need no torch, help and mistakes come back quickly."""

    def __init__(self, command: str, *kinds: type, **options: str) -> None:
        super().__init__(
            [DataClassType(kind) for kind in kinds],
            prog=f"moe-ft {command}",
            description=COMMANDS.get(command),
            allow_abbrev=False,
            **options,
        )

    def register(self, registry_name: str, value: object, object: object) -> None:
        is_default_action = (registry_name, value) == ("action", None)
        super().register(registry_name, value, _Store if is_default_action else object)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


SWITCH: dict[str, Any] = {"type": string_to_bool, "nargs": "?", "const": True, "metavar": "true|false"}


def values_for(kind: type, parsed: argparse.Namespace) -> dict[str, object]:
    return {item.name: value for item in fields(kind) if (value := getattr(parsed, item.name)) is not None}


def build[T](kind: type[T], parsed: argparse.Namespace) -> T:
    return kind(**values_for(kind, parsed))


def require(parsed: argparse.Namespace, *names: str) -> None:
    if missing := [f"--{name}" for name in names if not getattr(parsed, name)]:
        raise UserError(f"{' and '.join(missing)} must be given.")
