"""The paths that a command reads, which it must therefore not remove."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from moe_ft.errors import UserError
from moe_ft.files import PathLike, real_path
from moe_ft.overlay.config import OverlayConfig, is_overlay
from moe_ft.settings import EvalSettings

# Each holds one source or a list of them. Those that are no path, such as Hub ids, drop out.
_INPUT_SETTINGS = ("model", "data", "eval_data", "replay", "chat_template", "earlier_runs", "metrics", "tasks")


def input_paths(*settings: object, also: Iterable[object] = ()) -> list[Path]:
    sources = list(also)
    for group in settings:
        for name in _INPUT_SETTINGS:
            value = getattr(group, name, None)
            sources += value if isinstance(value, list) else [value]
        if isinstance(group, EvalSettings):
            sources += group.original_sources().values()
    if (model := _model_of(settings)) and is_overlay(model):
        sources.append(OverlayConfig.read(model).base_location(model))
    paths = [Path(source).expanduser() for source in sources if source and isinstance(source, str | os.PathLike)]
    return [path for path in paths if os.path.exists(path)]


def _model_of(settings: Iterable[object]) -> PathLike | None:
    return next(filter(None, (getattr(group, "model", None) for group in settings)), None)


def require_inputs_survive(inputs: Iterable[Path], folder: Path, doomed: Iterable[str]) -> None:
    """`doomed` names the files of `folder` that will be removed or written over."""
    home = real_path(folder)
    files = [home / name for name in doomed]
    for given in inputs if files else ():
        # A folder that merely contains the run folder, as a model's may, is not read from there.
        places = [place for place in _places(given) if place.is_relative_to(home)]
        if any(file.is_relative_to(place) for place in places for file in files):
            raise UserError(
                f"{given} is an input, but it is among the files in {folder} that would be replaced. "
                "Copy it elsewhere, or choose another --output_dir."
            )


def _places(path: Path) -> Iterator[Path]:
    """Where the path really is, and where the links inside it lead."""
    yield real_path(path)
    if path.is_dir():
        yield from (real_path(inner) for inner in path.rglob("*") if inner.is_symlink())
