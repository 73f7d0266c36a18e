"""The part of a trainer that owns its output: checkpoints, resuming and the Hub."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, TrainerControl
from transformers.trainer import SCHEDULER_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import TrainOutput

from moe_ft import ranks
from moe_ft.callbacks.base import METRICS_FILE, MoECallback
from moe_ft.compat import OpenTrainer, callback_states, temporarily
from moe_ft.errors import UserError
from moe_ft.files import PathLike, files_under, move, real_path, remove, staging_path
from moe_ft.first_rank import on_first_rank
from moe_ft.overlay.config import is_overlay
from moe_ft.overlay.model import OverlayModel
from moe_ft.progress import say
from moe_ft.publish import hub
from moe_ft.training.arguments import MoETrainingArguments
from moe_ft.training.checkpoints import find_best_checkpoint, publish_checkpoint
from moe_ft.training.folder.inputs import input_paths
from moe_ft.training.folder.lock import locked
from moe_ft.training.folder.names import optimizer_file, overlay_files
from moe_ft.training.folder.output import OutputFolder
from moe_ft.training.folder.run import RunFolder
from moe_ft.training.save_triggers import Interrupted, SaveTriggers

_STOPPED_EARLY = "moe_ft.stopped_early"  # a key in a checkpoint's trainer state


def hub_destination(args: MoETrainingArguments) -> hub.Destination:
    name = args.hub_model_id or Path(args.output_dir).absolute().name
    return hub.Destination(name, args.hub_revision, args.hub_private_repo is not False, args.hub_token)


class SavingTrainer(OpenTrainer):
    """`sources` are what the data was read from, so that overwriting does not remove it."""

    model: OverlayModel
    args: MoETrainingArguments
    control: TrainerControl
    hub_model_id: str | None  # type: ignore[assignment]  # mypy infers None for Trainer's

    def __init__(
        self,
        model: OverlayModel,
        args: MoETrainingArguments,
        callbacks: list[TrainerCallback],
        sources: tuple[object, ...] = (),
        **options: Any,
    ) -> None:
        self._stop, self._sources = SaveTriggers(), sources
        self._output: OutputFolder | None = None  # while training
        self._is_checkpointing = False
        self.stopped_early = False  # a callback ended training before its last step
        # Trainer refuses to checkpoint a sharded model's optimiser, which `save_optimizer` can.
        with temporarily(args, save_only_model=True):
            super().__init__(model=model, args=args, callbacks=[self._stop, *callbacks], **options)

    def training_from(self, checkpoint: Path | None) -> AbstractContextManager[None]:
        """Surrounds training, once the folder is claimed. The run goes on from `checkpoint`."""
        return nullcontext()

    def train(self, resume_from_checkpoint: PathLike | bool | None = None, **options: Any) -> TrainOutput:
        args = self.args
        resume = args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        inputs = input_paths(args, also=[self.model.overlay.config.base_model, *self._sources])
        output = OutputFolder(args, resume, inputs, [METRICS_FILE, *(overlay_files() if args.overwrite else ())])
        with output.claimed():
            checkpoint = output.checkpoint_to_resume(ranks.is_sharded(self.model))
            if output.source and not checkpoint and not output.is_replacing and is_overlay(output.work.path):
                raise UserError(
                    f"{args.output_dir} holds an overlay but no checkpoint to resume. Load it with "
                    "MoEAdapter.from_pretrained, or set overwrite and train without resuming."
                )
            result = self.train_in(output, checkpoint, **options)
            if output.is_replacing:
                output.work.save_overlay(self.model)
                output.replace_earlier_run()
                find_best_checkpoint(self.state, output.home)
        return result

    def train_in(self, output: OutputFolder, checkpoint: Path | None, **options: Any) -> TrainOutput:
        """Train in a folder that the caller has claimed."""
        start = str(checkpoint) if checkpoint else None
        with temporarily(self, _output=output), temporarily(self.args, output_dir=str(output.work.path)):
            output.work.claim(METRICS_FILE)
            with self.training_from(checkpoint), self._stop.listening():
                result = super().train(start, **options)
        if self._stop.stopped:
            raise Interrupted(f"Stopped after step {self.state.global_step}. Go on with --resume_from_checkpoint true.")
        return result

    @property
    def is_interrupted(self) -> bool:
        return self._stop.stopped

    def state_loaded(self, max_steps: int) -> bool:
        assert self._output
        state = self.state
        state.compute_steps(self.args, max_steps)  # or a resume would keep the checkpoint's intervals
        find_best_checkpoint(state, self._output.work)
        self.stopped_early = callback_states(state).get(_STOPPED_EARLY, False)
        self._is_cut_short = False
        self._last_saved = state.global_step, self.stopped_early
        has_ended = state.global_step > 0 and (self.stopped_early or state.global_step >= max_steps)
        if has_ended:
            say(f"This run ended at step {state.global_step}, so it trains no further.")
        return not has_ended

    @contextmanager
    def after_step(self, loss: Tensor, grad_norm: Tensor | float | None) -> Iterator[None]:
        yield
        # Only now, so that a signal is never mistaken for the run's own decision to stop.
        if self._stop.stopped and not self.control.should_training_stop:
            self._is_cut_short = self.control.should_training_stop = True

    def _note_early_stop(self) -> None:
        if self.control.should_training_stop and not self._is_cut_short:
            self.stopped_early = self.state.global_step < self.state.max_steps
        callback_states(self.state)[_STOPPED_EARLY] = self.stopped_early

    @contextmanager
    def finishing(self) -> Iterator[None]:
        self._note_early_stop()
        wants_checkpoint = self.args.save_strategy != "no" or self._stop.stopped
        if wants_checkpoint and self._last_saved != (self.state.global_step, self.stopped_early):
            self.save_checkpoint()
        # At a limit of 1, Trainer deletes whatever is named checkpoint-*.
        with temporarily(self.args, save_total_limit=None):
            yield

    def save_checkpoint(self) -> None:
        assert self._output
        self._note_early_stop()
        folder = publish_checkpoint(self._write_checkpoint, self.state, self._output, self.args.save_total_limit)
        self._last_saved = self.state.global_step, self.stopped_early
        if folder and self.args.push_to_hub and self.args.hub_strategy != "end":
            try:  # the other ranks wait here, and not in a collective that would time out
                on_first_rank(hub.push)(folder, self._destination(), "overlay")
            except UserError as error:
                say(f"Training goes on. {error}")

    def _write_checkpoint(self, parent: Path) -> None:
        """Trainer's own checkpoint, without its rotation and upload."""
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, MoECallback):
                callback.store_state()  # a run's last checkpoint comes unannounced
            elif isinstance(callback, ExportableState):
                callback_states(self.state).setdefault(type(callback).__name__, {})
        quiet = {"output_dir": str(parent), "push_to_hub": False, "save_total_limit": None}
        with temporarily(self.args, **quiet), temporarily(self, _is_checkpointing=True):
            self.save_stock_checkpoint()

    def save_optimizer(self, folder: str) -> None:
        """Each rank of a sharded model has a part of its own."""
        assert self.optimizer and self.lr_scheduler
        sharded = ranks.is_sharded(self.model)
        if sharded or ranks.rank() == 0:
            with Path(folder, optimizer_file(ranks.rank(), sharded)).open("wb") as file:  # a full disk is an OSError
                torch.save(self.optimizer.state_dict(), file)
        if ranks.rank() == 0:
            torch.save(self.lr_scheduler.state_dict(), Path(folder, SCHEDULER_NAME))

    def load_optimizer(self, folder: str) -> None:
        assert self.optimizer and self.lr_scheduler
        path = Path(folder, optimizer_file(ranks.rank(), ranks.is_sharded(self.model)))
        self.optimizer.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
        schedule = self.lr_scheduler
        schedule.load_state_dict(torch.load(Path(folder, SCHEDULER_NAME), weights_only=True))
        if isinstance(schedule, LambdaLR):
            # The saved rate is the shorter schedule's, often 0, when the run is resumed with more steps.
            factors = [factor_at(schedule.last_epoch) for factor_at in schedule.lr_lambdas]
            schedule._last_lr = [peak * factor for peak, factor in zip(schedule.base_lrs, factors, strict=True)]
            for group, rate in zip(self.optimizer.param_groups, schedule.get_last_lr(), strict=True):
                group["lr"] = rate

    def save_model_files(self, folder: str) -> None:
        """What this adds to the run is recorded, or its tokenizer would outlive the run."""
        target = Path(folder)
        if self._is_checkpointing:  # the pickled arguments would hold the Hub token
            return self.model.save_pretrained(target)
        if real_path(target) != real_path(self.args.output_dir) or not self.args.should_save:
            return super().save_model_files(folder)
        staged = staging_path(target / "model")
        try:
            super().save_model_files(str(staged))
            files = RunFolder(target).files
            files.add([name for name in files_under(staged) if not files.obstacle([name])])
            move(staged, target)
        finally:
            remove(staged)

    def init_hf_repo(self, *_: object, **__: object) -> None:
        self.hub_model_id = on_first_rank(hub.check_access)(hub_destination(self.args)).repo_id

    def _destination(self) -> hub.Destination:
        destination = hub_destination(self.args)
        return replace(destination, repo_id=self.hub_model_id or destination.repo_id)

    def push_to_hub(
        self, *_: object, revision: str | None = None, token: str | None = None, **__: object
    ) -> str | None:
        """Publish the result in `hub_format`. Only model files and the card are uploaded."""
        usual, folder = self._destination(), RunFolder(self.args.output_dir)
        destination = replace(usual, revision=revision or usual.revision, token=token or usual.token)
        with nullcontext() if self._output else locked(folder.path):
            folder.save_overlay(self.model)
        return hub.push(folder.path, destination, self.args.hub_format) if ranks.rank() == 0 else None
