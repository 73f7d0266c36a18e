"""Finds missing and truncated files in what a run saved, before anything is loaded from it."""

import json
import zipfile
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open
from transformers.trainer import SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from moe_ft import ranks
from moe_ft.overlay.reference import REFERENCE_FILE
from moe_ft.training.folder.names import optimizer_file, overlay_files


def overlay_damage(folder: Path) -> str | None:
    return _damage(folder, overlay_files())


def checkpoint_damage(folder: Path, sharded: bool, has_scaler: bool) -> str | None:
    """What keeps these processes from resuming the checkpoint, if anything."""
    every_rank = range(ranks.world_size())
    names = [*overlay_files(), TRAINER_STATE_NAME, *(optimizer_file(rank, sharded) for rank in every_rank)]
    names += [f"rng_state_{rank}.pth" for rank in every_rank] if len(every_rank) > 1 else ["rng_state.pth"]
    names += [SCHEDULER_NAME, SCALER_NAME] if has_scaler else [SCHEDULER_NAME]
    names += [REFERENCE_FILE] if (folder / REFERENCE_FILE).exists() else []
    return _damage(folder, names)


def _damage(folder: Path, names: Iterable[str]) -> str | None:
    for name in names:
        try:
            _open(folder / name)
        except FileNotFoundError:
            return f"{name} is missing"
        except ValueError, SafetensorError, zipfile.BadZipFile:
            return f"{name} is damaged"
    return None


def _open(file: Path) -> None:
    """Each of these formats notices a lost end on opening."""
    if file.suffix == ".json":
        json.loads(file.read_bytes())
    else:
        with safe_open(file, "pt") if file.suffix == ".safetensors" else zipfile.ZipFile(file):
            pass
