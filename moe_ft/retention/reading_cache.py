"""Keeps what the base makes of its own samples, so that the next run on that base need not read them again."""

import hashlib
import json
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from moe_ft.errors import UserError, first_line
from moe_ft.example import Example
from moe_ft.files import atomic, remove
from moe_ft.progress import say
from moe_ft.retention.moments import SecondMoments
from moe_ft.retention.shield import InputMoments
from moe_ft.retention.writer import cache_folder

_MOST_BYTES = 1 << 30  # a model with more to keep runs on hardware that reads replay sooner than such a file
_MOST_FILES = 4
_STATES = "states"


def reading_path(examples: Sequence[Example], *settings: object) -> Path:
    digest = hashlib.sha256(repr(settings).encode())
    for example in examples:
        digest.update(example.ids.tobytes() + example.labelled.tobytes())
    return cache_folder() / "readings" / f"{digest.hexdigest()[:24]}.safetensors"


def load_reading(
    path: Path, examples: Sequence[Example], device: torch.device
) -> tuple[list[Tensor], InputMoments] | None:
    """Each example's final states, and the moments of LoRA's inputs. None if the file is missing or damaged."""
    try:
        with safe_open(path, "pt") as saved:
            notes, names = saved.metadata() or {}, saved.keys()
            tensors = {name: saved.get_tensor(name).clone() for name in names}
    except OSError, SafetensorError:
        return None
    if notes.get("checksum") != _checksum(tensors, notes.get("sources", "")):
        return None
    with suppress(OSError):  # a read-only cache still serves
        path.touch()
    states = tensors.pop(_STATES).split([example.label_count for example in examples])
    moments = {name: SecondMoments(sums.to(device)) for name, sums in tensors.items()}
    return list(states), InputMoments(json.loads(notes["sources"]), moments)


def _checksum(tensors: dict[str, Tensor], sources: str) -> str:
    checksum = zlib.crc32(sources.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].view(torch.uint8).numpy().data, zlib.crc32(name.encode(), checksum))
    return str(checksum)


def save_reading(path: Path, states: list[Tensor], inputs: InputMoments) -> None:
    """The files that were used longest ago make room."""
    tensors = {_STATES: torch.cat(states)} | {name: own.sums for name, own in inputs.moments.items()}
    if sum(tensor.nbytes for tensor in tensors.values()) > _MOST_BYTES:
        return
    tensors, sources = {name: tensor.cpu() for name, tensor in tensors.items()}, json.dumps(inputs.sources)
    try:
        with atomic(path) as staged:
            save_file(tensors, staged, {"sources": sources, "checksum": _checksum(tensors, sources)})
        for old in sorted(path.parent.glob("*.safetensors"), key=lambda file: -file.stat().st_mtime)[_MOST_FILES:]:
            remove(old)
    except (OSError, SafetensorError, UserError) as error:  # read-only or full, or another run is writing it
        say(f"This reading of the replay is not cached: {first_line(error)}")
