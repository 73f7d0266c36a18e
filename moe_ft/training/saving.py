"""The part of a trainer that owns its output: checkpoints, resuming and the Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

from moe_ft.errors import UserError
from moe_ft.files import remove
from moe_ft.model import ranks
from moe_ft.model.overlay_config import is_overlay
from moe_ft.progress import say
from moe_ft.publish import hub
from moe_ft.training.checkpoints import Interrupted, StopOnSignal, optimizer_file, save_checkpoint


class SavingTrainer(Trainer):
    def __init__(self, model: Any, args: Any, callbacks: list[Any], **options: Any) -> None:
        self._stop = StopOnSignal()
        # Trainer refuses to checkpoint a sharded model's optimiser, which `save_checkpoint` can.
        with _set(args, save_only_model=True):
            super().__init__(model=model, args=args, callbacks=[self._stop, *callbacks], **options)

    def _prepare(self, checkpoint: str | None) -> None:
        """Called before the first step, with the checkpoint that the run goes on from."""

    def train(self, resume_from_checkpoint: str | bool | None = None, **options: Any) -> Any:
        args = self.args
        checkpoint = resume_from_checkpoint if resume_from_checkpoint is not None else args.resume_from_checkpoint
        resuming = str(checkpoint).lower() not in ("none", "false")
        if str(checkpoint).lower() == "true":
            checkpoint = get_last_checkpoint(args.output_dir)  # with none yet, the run starts over
        if not resuming:
            self._claim_output_dir()
        self._prepare(str(checkpoint) if resuming and checkpoint else None)
        with self._stop.listening():
            result = super().train(checkpoint if resuming else None, **options)
        if self._stop.stopped:
            raise Interrupted(f"Stopped after step {self.state.global_step}. Go on with --resume_from_checkpoint true.")
        return result

    def _claim_output_dir(self) -> None:
        folder = Path(self.args.output_dir)
        checkpoints = list(folder.glob("checkpoint-*"))
        taken = ranks.from_all(bool(checkpoints) or is_overlay(folder))[0]
        if taken and not self.args.overwrite:
            raise UserError(f"{folder} holds an earlier run. Choose another folder, resume it, or set overwrite.")
        for checkpoint in checkpoints if ranks.rank() == 0 else ():
            remove(checkpoint)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = save_checkpoint(self)
        if self.args.push_to_hub and self.args.hub_strategy != "end" and ranks.rank() == 0:
            try:
                self._push(folder, "overlay")
            except UserError as error:
                say(f"Training goes on. {error}")

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        path = optimizer_file(checkpoint, ranks.is_sharded(self.model))
        if not path.exists():
            raise UserError(f"{checkpoint} has no {path.name}, so it cannot be resumed with these processes.")
        self.optimizer.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, "scheduler.pt"), weights_only=True))

    def init_hf_repo(self, token: str | None = None) -> None:
        self.hub_model_id = hub.check_access(
            self.args.hub_model_id or Path(self.args.output_dir).name, self.args.hub_token
        )

    def _push(self, folder: str | Path, kind: str) -> str:
        return hub.push(folder, self.hub_model_id, kind, self.args.hub_private_repo is not False, self.args.hub_token)

    def push_to_hub(self, *_: Any, **__: Any) -> str | None:
        """Publish the result in `hub_format`. Only model files and the card are uploaded."""
        if self.hub_model_id is None:
            self.init_hf_repo()
        self.model.save_pretrained(self.args.output_dir)
        return self._push(self.args.output_dir, self.args.hub_format) if ranks.rank() == 0 else None


@contextmanager
def _set(target: Any, **values: Any) -> Iterator[None]:
    earlier = {name: getattr(target, name) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        vars(target).update(earlier)
