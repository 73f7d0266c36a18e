"""Checkpoints that appear whole or not at all, on one rank or many."""

from pathlib import Path

import torch
from transformers import Trainer, TrainerState
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from moe_ft import ranks
from moe_ft.callbacks.base import MoECallback
from moe_ft.files import files_under, remove, staging_path
from moe_ft.first_rank import on_first_rank
from moe_ft.progress import say
from moe_ft.training.folder.names import optimizer_file
from moe_ft.training.folder.output import OutputFolder
from moe_ft.training.folder.run import RunFolder


def save_checkpoint(trainer: Trainer, output: OutputFolder) -> Path | None:
    """None if files of the user's have the checkpoint's place."""
    state, folder = trainer.state, output.work
    target = folder.path / f"checkpoint-{state.global_step}"
    staged = staging_path(target)
    _make_staging_folder(staged)
    if state.best_global_step == state.global_step:
        state.best_model_checkpoint = str(target)
    try:
        _write(trainer, staged)
    except BaseException:
        remove(staged)
        raise
    ranks.barrier()
    is_saved = _publish(output, staged, target.name)
    find_best_checkpoint(state, folder)
    if is_saved and trainer.args.save_total_limit:
        _rotate(folder, state, trainer.args.save_total_limit)
    return target if is_saved else None


def find_best_checkpoint(state: TrainerState, folder: RunFolder) -> None:
    """The state names it by a path, which is wrong once the run has moved."""
    if best := on_first_rank(folder.checkpoints)().get(state.best_global_step):
        state.best_model_checkpoint = str(best)
    elif state.best_model_checkpoint and Path(state.best_model_checkpoint).parent == folder.path:
        state.best_model_checkpoint = None


@on_first_rank
def _make_staging_folder(staged: Path) -> None:
    for leftover in staged.parent.glob(".checkpoint-[0-9]*.partial"):
        remove(leftover)
    staged.mkdir(parents=True)


@on_first_rank
def _publish(output: OutputFolder, staged: Path, name: str) -> bool:
    if obstacle := output.obstacle([f"{name}/{file}" for file in files_under(staged)]):
        say(f"{name} is not saved: {obstacle} is in the way, and no run recorded it as its own.")
        remove(staged)
        return False
    output.work.files.publish(staged, name)
    return True


@on_first_rank
def _rotate(folder: RunFolder, state: TrainerState, limit: int) -> None:
    """The latest and the best always stay. Later ones, which a resume went back from, must not crowd them out."""
    reached = {step: path for step, path in folder.checkpoints().items() if step <= state.global_step}
    needed = {state.global_step} | {step for step, path in reached.items() if str(path) == state.best_model_checkpoint}
    others = [path for step, path in reversed(reached.items()) if step not in needed]
    for path in others[max(limit - len(needed), 0) :]:
        folder.files.remove(path.name)


def _write(trainer: Trainer, folder: Path) -> None:
    sharded = ranks.is_sharded(trainer.model)
    trainer.model.save_pretrained(folder)
    if not trainer.args.save_only_model:
        if sharded or ranks.rank() == 0:
            # Through Python, so that a full disk is an OSError.
            with (folder / optimizer_file(ranks.rank(), sharded)).open("wb") as file:
                torch.save(trainer.optimizer.state_dict(), file)
        if ranks.rank() == 0:
            torch.save(trainer.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)
        trainer._save_scaler(str(folder))
        trainer._save_rng_state(str(folder))
    for callback in [*trainer.callback_handler.callbacks, trainer.control]:
        if isinstance(callback, MoECallback):
            callback.store_state()  # a run's last checkpoint comes unannounced
        elif isinstance(callback, ExportableState):
            trainer.state.stateful_callbacks[type(callback).__name__] = callback.state()
    if ranks.rank() == 0:
        trainer.state.save_to_json(str(folder / TRAINER_STATE_NAME))
