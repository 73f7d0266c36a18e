"""Checkpoints that appear whole or not at all, on one rank or many."""

from collections.abc import Callable
from pathlib import Path

from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from moe_ft import ranks
from moe_ft.files import files_under, remove, staging_path
from moe_ft.first_rank import on_first_rank
from moe_ft.progress import say
from moe_ft.training.folder.output import OutputFolder
from moe_ft.training.folder.run import RunFolder


def publish_checkpoint(
    write: Callable[[Path], None], state: TrainerState, output: OutputFolder, limit: int | None
) -> Path | None:
    """`write` saves `checkpoint-N` in the folder that it is given. None if files of the user's have its place."""
    folder = output.work
    target = folder.path / f"checkpoint-{state.global_step}"
    staging = staging_path(target)
    _make_staging_folder(staging / target.name)
    try:
        write(staging)
    except BaseException:
        remove(staging)
        raise
    if state.best_global_step == state.global_step:
        state.best_model_checkpoint = str(target)
    ranks.barrier()
    is_saved = _publish(output, staging, target.name, state)
    find_best_checkpoint(state, folder)
    if is_saved and limit:
        _rotate(folder, state, limit)
    return target if is_saved else None


def find_best_checkpoint(state: TrainerState, folder: RunFolder) -> None:
    """The state names it by a path, which is wrong once the run has moved."""
    checkpoints = on_first_rank(folder.checkpoints)()
    if state.best_global_step in checkpoints:
        state.best_model_checkpoint = str(checkpoints[state.best_global_step])
    elif state.best_model_checkpoint and Path(state.best_model_checkpoint).parent == folder.path:
        state.best_model_checkpoint = None


@on_first_rank
def _make_staging_folder(staged: Path) -> None:
    for leftover in staged.parent.parent.glob(".checkpoint-[0-9]*.partial"):
        remove(leftover)
    staged.mkdir(parents=True)


@on_first_rank
def _publish(output: OutputFolder, staging: Path, name: str, state: TrainerState) -> bool:
    staged = staging / name
    state.save_to_json(str(staged / TRAINER_STATE_NAME))  # again, since it named the staging folder as the best
    if obstacle := output.obstacle([f"{name}/{file}" for file in files_under(staged)]):
        say(f"{name} is not saved: {obstacle} is in the way, and no run recorded it as its own.")
    else:
        output.work.files.publish(staged, name)
    remove(staging)
    return obstacle is None


@on_first_rank
def _rotate(folder: RunFolder, state: TrainerState, limit: int) -> None:
    """The latest and the best always stay. Later ones, which a resume went back from, must not crowd them out."""
    reached = {step: path for step, path in folder.checkpoints().items() if step <= state.global_step}
    needed = {state.global_step} | {step for step, path in reached.items() if str(path) == state.best_model_checkpoint}
    others = [path for step, path in reversed(reached.items()) if step not in needed]
    for path in others[max(limit - len(needed), 0) :]:
        folder.files.remove(path.name)
