"""One writer to an output folder at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from moe_ft.errors import UserError
from moe_ft.files import STATE_FOLDER, real_path
from moe_ft.first_rank import on_first_rank

_WAIT_SECONDS = 0.5  # enough for another command that is only looking


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The first rank holds the lock for all. The system drops it when that process ends, however it ends."""
    held: list[BaseFileLock] = []

    @on_first_rank
    def acquire() -> None:
        state = real_path(folder) / STATE_FOLDER
        state.mkdir(parents=True, exist_ok=True)
        lock = FileLock(state / "lock")
        try:
            lock.acquire(_WAIT_SECONDS)
        except Timeout:
            raise UserError(
                f"{folder} is in use by another run. Wait for it, or choose another --output_dir."
            ) from None
        held.append(lock)

    try:
        acquire()
        yield
    finally:
        for lock in held:
            lock.release()


@on_first_rank
def require_unlocked(folder: Path) -> None:
    """For refusing early, without making the folder."""
    if (folder / STATE_FOLDER).is_dir():
        with locked(folder):
            pass
