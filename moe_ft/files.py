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
STATE_FOLDER = ".moe_ft"  # moe_ft's own bookkeeping inside an output folder


def real_path(path: PathLike) -> Path:
    """One spelling for a path: absolute, with `~` and links resolved. It need not exist."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def staging_path(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def files_under(folder: Path) -> list[str]:
    """Relative names of all but folders. Links are listed, not followed."""
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def share_like_its_folder(file: Path) -> None:
    """safetensors makes files that only their owner can read, and a server often runs as another user."""
    file.chmod(file.parent.stat().st_mode & 0o666)


def flush_to_disk(path: Path) -> None:
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())


def move(source: Path, target: Path) -> None:
    """Rename in one step where that is possible; a folder that exists is filled instead, and keeps what it has."""
    if not (source.is_dir() and target.is_dir()):
        source.replace(target)
        return
    # Configs go last, since without them nothing takes the folder for a model.
    for child in sorted(source.iterdir(), key=lambda child: child.name in ("config.json", "adapter_config.json")):
        move(child, target / child.name)
    source.rmdir()


@contextmanager
def atomic(target: PathLike, folder: bool = False) -> Iterator[Path]:
    """Yield a path to write to, which becomes `target` only if the block succeeds. A link is written through."""
    destination = real_path(target)
    if os.path.lexists(destination) and not (destination.is_dir() if folder else destination.is_file()):
        raise UserError(f"Cannot write {target}: it exists and is not a {'folder' if folder else 'plain file'}.")
    # A folder that exists may be a mount point or a shell's current folder, so it must stay the same folder.
    staged = staging_path(destination / "contents" if destination.is_dir() else destination)
    remove(staged)
    (staged if folder else staged.parent).mkdir(parents=True, exist_ok=True)
    try:
        yield staged
        flush_to_disk(staged)
        move(staged, destination)
    finally:
        remove(staged)


def write_text(path: PathLike, text: str) -> None:
    with atomic(path) as staged:
        staged.write_text(text, encoding="utf-8")


def write_json(path: PathLike, value: object, indent: int | None = 1) -> None:
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False) + "\n")


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def json_or_none(path: PathLike) -> Any:
    """For files that may be missing or damaged."""
    try:
        return read_json(path)
    except UserError:
        return None


def require_unused(folder: PathLike, advice: str = "Choose another folder.") -> None:
    path = real_path(folder)
    if not os.path.lexists(path):
        return
    if not path.is_dir():
        raise UserError(f"{folder} already exists and is not a folder. {advice}")
    if any(child.name != STATE_FOLDER and not child.match(".*.partial") for child in path.iterdir()):
        raise UserError(f"{folder} already exists and is not empty. {advice}")
