"""Puts a saved run in the place of the one that it overwrites, in steps that can be taken up again after a crash."""

import os
from itertools import count
from pathlib import Path

from moe_ft.files import STATE_FOLDER, files_under, move, remove
from moe_ft.first_rank import on_first_rank
from moe_ft.ownership import OwnFiles
from moe_ft.training.folder.run import RunFolder


@on_first_rank
def replace_run(home: RunFolder) -> None:
    home.files.require_room(RunFolder(home.replacement).files.names())
    home.replacement.rename(home.saved_replacement)
    finish_replacing(home)


def is_half_replaced(home: RunFolder) -> bool:
    return home.saved_replacement.exists() or home.arriving.exists()


@on_first_rank
def finish_replacing(home: RunFolder) -> None:
    if home.saved_replacement.exists():
        home.files.remove()
        home.saved_replacement.rename(home.arriving)
    if home.arriving.exists():
        home.files.claim(OwnFiles(home.arriving).names())
        remove(home.arriving / STATE_FOLDER)
        for name in files_under(home.arriving):
            _avoid_clash(home, name)
        move(home.arriving, home.path)


def _avoid_clash(home: RunFolder, name: str) -> None:
    """Trackers and users' callbacks write unrecorded files, whose namesakes from the earlier run are still there."""
    if os.path.lexists(home.path / name):
        numbered = (f"{name}.{number}" for number in count(1))
        free = next(other for other in numbered if not os.path.lexists(home.path / other))
        Path(home.arriving, name).rename(home.arriving / free)
