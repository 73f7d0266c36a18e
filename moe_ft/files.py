"""Files and folders that appear whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moe_ft.errors import UserError

PathLike = str | os.PathLike[str]


def staging_path(target: Path) -> Path:
    target = target.absolute()
    return target.with_name(f".{target.name}.partial")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def publish_staged(target: Path) -> None:
    """Flush the staged file or folder to disk, then give it its final name."""
    staged = staging_path(target)
    for file in staged.rglob("*") if staged.is_dir() else [staged]:
        if file.is_file():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
    if staged.is_dir() and target.exists():
        # A folder cannot be replaced in one step, and a half-deleted one must never carry the final name.
        outdated = staged.with_suffix(".outdated")
        remove(outdated)
        target.rename(outdated)
        staged.rename(target)
        remove(outdated)
    else:
        staged.replace(target)


@contextmanager
def atomic(target: PathLike, folder: bool = False) -> Iterator[Path]:
    """Yield a path to write to, which becomes `target` only if the block succeeds."""
    staged = staging_path(Path(target))
    remove(staged)
    (staged if folder else staged.parent).mkdir(parents=True, exist_ok=True)
    try:
        yield staged
        publish_staged(Path(target))
    finally:
        remove(staged)


def write_text(path: PathLike, text: str) -> None:
    with atomic(path) as staged:
        staged.write_text(text, encoding="utf-8")


def write_json(path: PathLike, value: Any, indent: int | None = 1) -> None:
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False) + "\n")


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def require_unused(folder: PathLike, advice: str = "Choose another folder.") -> None:
    path = Path(folder)
    if path.is_file() or (path.is_dir() and any(not child.name.endswith(".partial") for child in path.iterdir())):
        raise UserError(f"{path} already exists and is not empty. {advice}")
