"""The record of which files in a folder moe_ft wrote. No others are ever removed or written over."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from moe_ft.errors import UserError
from moe_ft.files import STATE_FOLDER, files_under, flush_to_disk, json_or_none, move, real_path, write_json

_RECORD_FILE = f"{STATE_FOLDER}/files.json"


def read_record(folder: Path) -> list[str] | None:
    record = json_or_none(folder / _RECORD_FILE)
    return record if isinstance(record, list) and all(isinstance(name, str) for name in record) else None


class OwnFiles:
    """Files are named relative to `folder`, one by one, so that a user's file inside a run's subfolder is safe too.

    `recognised` are files that moe_ft wrote without recording them.
    """

    def __init__(self, folder: Path, recognised: Iterable[str] = ()) -> None:
        self.folder, self._recognised = folder, set(recognised)

    def _recorded(self) -> set[str]:
        return self._recognised | set(read_record(self.folder) or ())

    def _save(self, names: set[str]) -> None:
        write_json(self.folder / _RECORD_FILE, sorted(names))
        self._recognised = set()

    def _is_plain_file(self, name: str) -> bool:
        """moe_ft makes no links, so a link, and whatever lies behind one, is the user's."""
        path = real_path(self.folder) / name
        return not Path(name).is_absolute() and path.is_file() and real_path(path) == path

    def names(self, under: str = "") -> set[str]:
        """Those that exist; with `under`, only that file or the files in that subfolder."""
        return {name for name in self._recorded() if Path(name).is_relative_to(under) and self._is_plain_file(name)}

    def obstacle(self, names: Iterable[str]) -> Path | None:
        """Something of the user's that is in the way of writing these files or whole subfolders."""
        own = self.names()
        for name in names:
            for parent in (self.folder / part for part in Path(name).parents[:-1]):
                if parent.is_symlink() or parent.is_file():
                    return parent
            path = self.folder / name
            if path.is_dir() and not path.is_symlink():
                if any(f"{name}/{inner}" not in own for inner in files_under(path)):
                    return path
            elif os.path.lexists(path) and name not in own:
                return path
        return None

    def require_room(self, names: Iterable[str]) -> None:
        if obstacle := self.obstacle(names):
            raise UserError(
                f"{obstacle} is in the way, and no run recorded it as its own, so moe_ft will not write over it. "
                "Move it, or choose another --output_dir."
            )

    def claim(self, names: Iterable[str]) -> None:
        """Record files before they are written, so that a crash leaves none that is unrecorded."""
        names = list(names)
        self.require_room(names)
        self.add(names)

    def add(self, names: Iterable[str]) -> None:
        self._save(self._recorded() | set(names))

    def publish(self, staged: Path, name: str) -> None:
        """Make a finished folder the subfolder `name`, in place of the own files there."""
        names = [f"{name}/{inner}" for inner in files_under(staged)]
        flush_to_disk(staged)
        self.remove(name)
        self.claim(names)
        move(staged, self.folder / name)

    def remove(self, under: str = "") -> None:
        """Remove `names(under)`, and the subfolders that this leaves empty."""
        self.add(())  # a file is recognised by its neighbours, which may be gone after a crash
        # In this order an overlay loses its config first, and so is never taken for a whole one.
        for name in sorted(self.names(under)):
            (self.folder / name).unlink()
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self.folder / parent).rmdir()
        self._save({name for name in self._recorded() if not Path(name).is_relative_to(under)})
