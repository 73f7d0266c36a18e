"""Knows by their content the files that moe_ft wrote without a record. When in doubt, a file is the user's."""

import re
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from moe_ft.callbacks.base import METRICS_FILE
from moe_ft.callbacks.snapshots import BEST_STEP_FOLDER, BUDGET_FOLDER
from moe_ft.files import json_or_none
from moe_ft.overlay.config import CONFIG_FILE, PEFT_TYPE
from moe_ft.ownership import read_record
from moe_ft.training.folder.names import (
    DOMAINS_FILE,
    NOTES_FILE,
    REPORT_DATA,
    REPORT_PAGE,
    SETTINGS_FILE,
    WARM_UP_FOLDER,
    checkpoint_step,
    overlay_files,
)

_TRAINING_STATE = re.compile(r"optimizer(_\d+)?\.pt|rng_state(_\d+)?\.pth|(scheduler|scaler)\.pt|trainer_state\.json")


def unrecorded_files(folder: Path) -> list[str]:
    """An overlay from `save_pretrained`, and in a folder of release 0.1, which kept no record, the rest of the run.

    `base/` is never among them: it is a stock checkpoint, and nothing shows whose.
    """
    names = _overlay(folder, "")
    if read_record(folder) is not None:
        return names
    names += _checkpoints(folder)
    if "identity" in _mapping(folder / NOTES_FILE):
        names += [SETTINGS_FILE, NOTES_FILE, DOMAINS_FILE]
    if names:
        names += [METRICS_FILE, *_overlay(folder, WARM_UP_FOLDER)]
        for kept in (*(folder / BUDGET_FOLDER).glob("*"), *(folder / BEST_STEP_FOLDER).glob("*")):
            names += _overlay(folder, f"{kept.parent.name}/{kept.name}") if kept.name.isdecimal() else []
    return [name for name in names + _report(folder) if (folder / name).is_file()]


def _mapping(file: Path) -> dict[str, Any]:
    content = json_or_none(file)
    return content if isinstance(content, dict) else {}


def _overlay(folder: Path, subfolder: str) -> list[str]:
    return overlay_files(subfolder) if _mapping(folder / subfolder / CONFIG_FILE).get("peft_type") == PEFT_TYPE else []


def _checkpoints(folder: Path) -> list[str]:
    names = []
    for checkpoint in (path for path in folder.glob("checkpoint-*") if checkpoint_step(path.name) is not None):
        # Either sign will do, since the other file may be damaged.
        callbacks = _mapping(checkpoint / TRAINER_STATE_NAME).get("stateful_callbacks") or ()
        if _overlay(folder, checkpoint.name) or any(key.startswith("moe_ft.") for key in callbacks):
            state = [file.name for file in checkpoint.iterdir() if _TRAINING_STATE.fullmatch(file.name)]
            names += [*overlay_files(checkpoint.name), *(f"{checkpoint.name}/{name}" for name in state)]
    return names


def _report(folder: Path) -> list[str]:
    report = _mapping(folder / REPORT_DATA)
    if "model" in report and ("inspection" in report or report.keys() >= {"original", "routing"}):
        return [REPORT_DATA, REPORT_PAGE]
    training = report.get("training")
    return [REPORT_DATA] if isinstance(training, dict) and "trainable_parameters" in training else []
