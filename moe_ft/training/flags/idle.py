"""Refuses a flag that is set but would have no effect. No torch here, so that `--help` is quick."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import MISSING, dataclass, fields
from typing import TYPE_CHECKING

from moe_ft.errors import UserError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_EMPTY: tuple[object, ...] = (None, "", [], {})


@dataclass(frozen=True)
class Idle:
    """The `flags` have no effect `when` this is true. `because` ends the sentence "--flag has no effect ..."."""

    flags: str  # separated by spaces
    when: bool
    because: str


def changed_values(*groups: DataclassInstance) -> dict[str, object]:
    """The fields of these dataclasses that differ from their defaults. Presence says nothing: run.yaml has them all."""
    changed = {}
    for group in groups:
        for item in fields(group):
            default = item.default if item.default_factory is MISSING else item.default_factory()
            value = getattr(group, item.name)
            if value != default and not (value in _EMPTY and default in _EMPTY):
                changed[item.name] = value
    return changed


def refuse_idle(rules: Iterable[Idle], changed: Mapping[str, object], excused: Collection[str] = ()) -> list[str]:
    """Refuse the first changed flag that is idle, and return a note on each of those that are `excused`."""
    notes = {}
    for rule in rules:
        for name in rule.flags.split():
            if not (rule.when and name in changed):
                continue
            finding = f"--{name} has no effect {rule.because}."
            if name not in excused:
                raise UserError(finding)
            notes[name] = f"From --config: {finding}"
    return list(notes.values())
