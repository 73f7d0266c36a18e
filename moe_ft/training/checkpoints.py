"""Checkpoints that appear whole or not at all, on one rank or many, also when the process is told to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import sort_checkpoints

from moe_ft.files import publish_staged, remove, staging_path
from moe_ft.model import ranks
from moe_ft.progress import say


class Interrupted(KeyboardInterrupt):
    """Training stopped on a signal, after saving."""


class StopOnSignal(TrainerCallback):
    def __init__(self) -> None:
        self.requested = self.stopped = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        def request(*_: Any) -> None:
            if not self.requested:
                say("Finishing this step, then saving a checkpoint.")
            self.requested = True

        self.requested = self.stopped = False
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        earlier = {number: signal.signal(number, request) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        requested = self.requested
        if ranks.world_size() > 1:
            requested = bool(ranks.summed(torch.tensor(float(requested), device=args.device)))
        if requested:
            control.should_save = control.should_training_stop = self.stopped = True


def optimizer_file(folder: str | Path, sharded: bool) -> Path:
    return Path(folder, f"optimizer_{ranks.rank()}.pt" if sharded else "optimizer.pt")


def save_checkpoint(trainer: Any) -> Path:
    args, state = trainer.args, trainer.state
    target = Path(args.output_dir, f"checkpoint-{state.global_step}")
    staged = staging_path(target)
    if ranks.rank() == 0:
        for leftover in Path(args.output_dir).glob(".checkpoint-*"):
            remove(leftover)
        staged.mkdir(parents=True)
    ranks.barrier()
    if state.best_global_step:
        best = Path(args.output_dir, f"checkpoint-{state.best_global_step}")
        state.best_model_checkpoint = str(best) if best == target or best.exists() else state.best_model_checkpoint
    try:
        _write(trainer, staged)
    except BaseException:
        remove(staged)
        raise
    ranks.barrier()
    if ranks.rank() == 0:
        publish_staged(target)
        ordered = sort_checkpoints(args.output_dir, best_model_checkpoint=state.best_model_checkpoint)
        for old in ordered[: -args.save_total_limit] if args.save_total_limit else ():
            if old != state.best_model_checkpoint:
                remove(Path(old).rename(staging_path(Path(old))))
    ranks.barrier()
    return target


def _write(trainer: Any, folder: Path) -> None:
    sharded = ranks.is_sharded(trainer.model)
    trainer.model.save_pretrained(folder)
    if not trainer.args.save_only_model:
        if sharded or ranks.rank() == 0:
            with optimizer_file(folder, sharded).open("wb") as file:  # through Python, so a full disk is an OSError
                torch.save(trainer.optimizer.state_dict(), file)
        if ranks.rank() == 0:
            torch.save(trainer.lr_scheduler.state_dict(), folder / "scheduler.pt")
        trainer._save_scaler(str(folder))
        trainer._save_rng_state(str(folder))
    if ranks.rank() == 0:
        for callback in [*trainer.callback_handler.callbacks, trainer.control]:
            if isinstance(callback, ExportableState):
                trainer.state.stateful_callbacks[type(callback).__name__] = callback.state()
        trainer.state.save_to_json(str(folder / "trainer_state.json"))
