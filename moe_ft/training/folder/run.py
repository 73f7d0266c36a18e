"""The files of a run: its settings, its notes, its checkpoints and its private samples."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np
import yaml
from transformers.utils import CHAT_TEMPLATE_FILE

from moe_ft.data.conversation import Json
from moe_ft.data.documents.material import Item, write_material
from moe_ft.data.examples import Examples
from moe_ft.data.files import file_parts
from moe_ft.data.sources import rows_of
from moe_ft.errors import UserError, first_line
from moe_ft.example import Example, take_tokens
from moe_ft.files import STATE_FOLDER, read_json, write_json, write_text
from moe_ft.first_rank import on_first_rank
from moe_ft.overlay.config import CONFIG_FILE
from moe_ft.overlay.model import OverlayModel
from moe_ft.ownership import OwnFiles
from moe_ft.report.schema import Report, WarmUpFigures
from moe_ft.training.folder.names import (
    DOMAINS_FILE,
    NOTES_FILE,
    SETTINGS_FILE,
    STUDY_FILE,
    checkpoint_step,
    overlay_files,
)
from moe_ft.training.folder.unrecorded import unrecorded_files

_DOMAIN_SAMPLE_TOKENS, _HELD_OUT_TOKENS = 16_384, 1_000_000  # `eval` should see the rows that the run's report saw
SavedSettings = dict[str, Any]  # the content of run.yaml: each flag's value


class Decisions(TypedDict, total=False):
    """What preparation settled, and a resumed run takes over."""

    method: str
    warm_up: WarmUpFigures


class RunNotes(Decisions, total=False):
    """The content of private/notes.json."""

    identity: Mapping[str, object]
    places: dict[str, list[str]]  # the real paths behind some settings
    result: Report | None  # what training gave, once it has ended
    stopped_early: bool
    study_notes: dict[str, int]
    quiz: list[dict[str, Json]]
    earlier_quiz: list[dict[str, Json]]
    length: dict[str, float]


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        # A run that is to replace this one works in the first of these, and passes through the others once saved.
        self.replacement, self.saved_replacement, self.arriving = (
            self.path / STATE_FOLDER / stage for stage in ("replacement", "saved", "arriving")
        )

    @property
    def files(self) -> OwnFiles:
        return OwnFiles(self.path, unrecorded_files(self.path))

    def checkpoints(self) -> dict[int, Path]:
        """The run's own, by rising step."""
        steps = {checkpoint_step(Path(name).parts[0]) for name in self.files.names()}
        return {step: self.path / f"checkpoint-{step}" for step in sorted(step for step in steps if step is not None)}

    def holds_a_run(self) -> bool:
        return bool(self.files.names() & {SETTINGS_FILE, CONFIG_FILE} or self.checkpoints())

    def settings(self) -> SavedSettings:
        file = self.path / SETTINGS_FILE
        try:
            settings = yaml.safe_load(file.read_text(encoding="utf-8")) if file.exists() else {}
        except (UnicodeDecodeError, yaml.YAMLError) as error:
            raise UserError(f"Cannot read {file}: {first_line(error)}") from error
        return settings if isinstance(settings, dict) else {}

    def saved_settings(self) -> SavedSettings:
        """Those of the run that a resume goes on with, which may be one that is replacing this one."""
        folders = self.replacement, self.saved_replacement, self.arriving, self.path
        return next(filter(None, (RunFolder(folder).settings() for folder in folders)), {})

    @on_first_rank
    def claim(self, *names: str) -> None:
        """Call this before writing a file, or a later run will take it for the user's."""
        self.files.claim(names)

    @on_first_rank
    def save_settings(self, values: SavedSettings) -> None:
        self.claim(SETTINGS_FILE)
        write_text(self.path / SETTINGS_FILE, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))

    @on_first_rank
    def save_chat_template(self, template: str) -> None:
        self.claim(CHAT_TEMPLATE_FILE)
        write_text(self.path / CHAT_TEMPLATE_FILE, template)

    def save_overlay(self, model: OverlayModel, subfolder: str = "") -> None:
        self.claim(*overlay_files(subfolder))
        model.overlay.save(self.path / subfolder)

    def notes(self) -> RunNotes:
        file = self.path / NOTES_FILE
        return read_json(file) if file.exists() else {}

    @on_first_rank
    def note(self, **values: Unpack[RunNotes]) -> None:
        self._write_private(NOTES_FILE, self.notes() | values, indent=1)

    @on_first_rank
    def _write_private(self, name: str, value: Mapping[str, object], indent: int | None) -> None:
        self.claim(name)
        (self.path / name).parent.mkdir(mode=0o700, exist_ok=True)
        write_json(self.path / name, value, indent)
        (self.path / name).chmod(0o600)  # the folder may be the user's, and open to others

    @on_first_rank
    def save_material(self, rows: list[Json]) -> None:
        self.claim(STUDY_FILE)
        (self.path / STUDY_FILE).parent.mkdir(mode=0o700, exist_ok=True)
        write_material(rows, self.path / STUDY_FILE)

    def material(self) -> list[Json]:
        file = self.path / STUDY_FILE
        return [row for _, row in rows_of(file_parts(file, Counter()))] if file.exists() else []

    def quiz(self) -> list[Item]:
        """The questions that the run held out."""
        return [Item(**item) for item in self.notes().get("quiz", [])]

    def earlier_quiz(self) -> list[Item]:
        """Those that the runs before it held out."""
        return [Item(**item) for item in self.notes().get("earlier_quiz", [])]

    def keep_domains(self, domains: dict[str, dict[str, Examples]]) -> None:
        """Token ids from each domain's `train` and `test` parts, for later runs to replay and to measure."""
        kept = {
            name: {part: _sample_rows(examples, part) for part, examples in parts.items()}
            for name, parts in domains.items()
        }
        self._write_private(DOMAINS_FILE, kept, indent=None)

    def domains(self) -> dict[str, dict[str, Examples]]:
        file = self.path / DOMAINS_FILE
        kept = read_json(file) if file.exists() else {}
        return {name: {part: _examples_of(rows) for part, rows in parts.items()} for name, parts in kept.items()}


def _sample_rows(examples: Examples, part: str) -> list[dict[str, Json]]:
    """Whole rows, so that a pair stays a pair."""
    examples = examples.shuffled()
    bounds = examples.row_bounds
    taken = take_tokens(examples, _DOMAIN_SAMPLE_TOKENS if part == "train" else _HELD_OUT_TOKENS)
    count = bounds[np.searchsorted(bounds, len(taken))]
    return [
        {**example.to_row(), "desirable": example.desirable, "opens_row": place in bounds}
        for place, example in enumerate(examples[:count])
    ]


def _examples_of(saved: list[dict[str, Json]]) -> Examples:
    rows: list[list[Example]] = []
    for entry in saved:
        if entry.get("opens_row", True):
            rows.append([])
        rows[-1].append(replace(Example.from_row(entry), desirable=entry.get("desirable", True)))
    return Examples.store_rows(rows)
