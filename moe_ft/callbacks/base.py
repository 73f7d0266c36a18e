"""What moe_ft's callbacks share: set-up and tear-down, figures for the logs, and state that survives a resume."""

import json
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from moe_ft import compat, ranks
from moe_ft.anatomy.layers import device_of
from moe_ft.data.encoder import Encoder
from moe_ft.data.examples import Examples
from moe_ft.data.sources import Source
from moe_ft.data.suite import built_in_suite
from moe_ft.errors import UserError
from moe_ft.example import Example
from moe_ft.files import write_text
from moe_ft.overlay.model import OverlayModel
from moe_ft.report.schema import LogEntry

METRICS_FILE = "metrics.jsonl"
_UNPROTECTED = (
    "This trainer has no retention and no warm-up, so the model may forget what it can do. Call "
    "moe_ft.protect(trainer) before train(), or protect(trainer, replay='none') to do without."
)


class MoECallback(TrainerCallback):
    """Subclasses fill in `start` and `figures`, and name the attributes that a checkpoint must keep."""

    kept: tuple[str, ...] = ()  # plain JSON values, equal on all ranks
    tallies: tuple[str, ...] = ()  # tensors of counts, each rank's own
    retains = False
    state_key: str  # where a checkpoint keeps its state

    def start(self) -> None:
        """Called before training, with `model`, `args`, `state`, `optimizer`, `loader` and `tokenizer` set.

        Hooks entered into `hooks` are removed when training ends.
        """

    def figures(self) -> dict[str, float]:
        """Called on every rank at each logging step; the only place to read tensors back from the device."""
        return {}

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        model: nn.Module,
        optimizer: Optimizer,
        train_dataloader: DataLoader,
        processing_class: PreTrainedTokenizerBase | None = None,
        **_: object,
    ) -> None:
        MoECallback.on_train_end(self, args, state, control)  # an earlier run may have ended in an exception
        self.args, self.state, self.optimizer = args, state, optimizer
        self.tokenizer, self.loader = processing_class, train_dataloader
        self.begin(model)
        for name, value in compat.callback_states(state).get(self.state_key, {}).items():
            if name in self.tallies:
                total = torch.tensor(value, device=self.device)  # of all ranks, so only one takes it up
                value = total if ranks.rank() == 0 else torch.zeros_like(total)
            setattr(self, name, value)

    def begin(self, model: nn.Module) -> None:
        self.model, self.device, self.hooks = model, device_of(model), ExitStack()
        self.start()

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if "hooks" in vars(self):
            self.hooks.close()

    def store_state(self) -> None:
        tallies = {name: ranks.summed(getattr(self, name)).tolist() for name in self.tallies}
        if self.kept or tallies:
            compat.callback_states(self.state)[self.state_key] = {
                name: getattr(self, name) for name in self.kept
            } | tallies

    def load(self, source: Source) -> Examples:
        """Examples that are already tokenised need no tokenizer."""
        if isinstance(source, Examples):
            return source
        is_tokenised = isinstance(source, list | tuple) and all(isinstance(row, Example) for row in source)
        if self.tokenizer is None and is_tokenised:
            return Examples.store(cast(Sequence[Example], source))
        return self._encoder().load(source)

    def built_in_suite(self) -> dict[str, Examples]:
        return built_in_suite(self._encoder())

    def _encoder(self) -> Encoder:
        if self.tokenizer is None:
            raise UserError(f"{type(self).__name__} needs the tokenizer. Give it to the trainer as processing_class.")
        return Encoder(self.tokenizer)

    def step_of(self, when: float) -> float:
        """A value below 1 is a share of the run, as for `warmup_steps`."""
        return when * self.state.max_steps if when < 1 else when

    def scaled(self, loss: Tensor) -> Tensor:
        """Under fp16, extra losses need the same scaling as the main one."""
        scaler = getattr(self.optimizer, "scaler", None)
        return loss if scaler is None else scaler.scale(loss)


class PreparedCallback(MoECallback):
    """Shows that `prepare` has seen this run, and has metrics.jsonl written even if no other callback is on."""

    retains = True


def step_rates(optimizer: Optimizer, tensors: Sequence[Tensor]) -> list[float]:
    """The peak learning rate of each tensor."""
    groups = {id(tensor): group for group in optimizer.param_groups for tensor in group["params"]}
    return [groups[id(tensor)].get("initial_lr", groups[id(tensor)]["lr"]) for tensor in tensors]


def _arrange(handler: compat.CallbackHandler) -> None:
    """Trainer calls its trackers before any user callback, so a reporter of our figures goes ahead of them."""
    flow, *others = [callback for callback in handler.callbacks if not isinstance(callback, _Reporter | _Keeper)]
    ours = [callback for callback in others if isinstance(callback, MoECallback)]
    if isinstance(handler.model, OverlayModel):
        handler.model.unmerge_adapter()  # merged, it would have no gradient
        handler.model.hooks.idle_low_rank = frozenset()  # an earlier run may have ended in an exception
        compat.give_vllm_folded_weights()
        if not any(callback.retains for callback in ours):
            warnings.warn(_UNPROTECTED, stacklevel=2)
    if ours:
        handler.callbacks = [flow, _Reporter(ours), *others, _Keeper(ours)]
    for place, callback in enumerate(ours):
        number = sum(type(earlier) is type(callback) for earlier in ours[:place])
        callback.state_key = f"moe_ft.{type(callback).__name__}.{number}"


compat.before_training(_arrange)


class _Reporter(TrainerCallback):
    def __init__(self, callbacks: list[MoECallback]) -> None:
        self.callbacks, self.started = callbacks, False

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if not self.started and state.is_world_process_zero:
            # After a resume, the file may run ahead of the checkpoint.
            write_text(Path(str(args.output_dir), METRICS_FILE), "".join(map(_line, state.log_history)))
        self.started = True

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: LogEntry, **_: object
    ) -> None:
        if "loss" in logs:
            for callback in self.callbacks:
                logs.update(callback.figures())
            state.log_history[-1].update(logs)
        if state.is_world_process_zero:
            with Path(str(args.output_dir), METRICS_FILE).open("a", encoding="utf-8") as file:
                file.write(_line(state.log_history[-1]))


def _line(entry: LogEntry) -> str:
    return json.dumps(entry, default=str) + "\n"


class _Keeper(TrainerCallback):
    """Runs last, so that the state which goes into a checkpoint is the one after the step."""

    def __init__(self, callbacks: list[MoECallback]) -> None:
        self.callbacks = callbacks

    def on_evaluate(self, *_: object, **__: object) -> None:
        for callback in self.callbacks:
            callback.store_state()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if control.should_save:
            self.on_evaluate()

    on_epoch_end = on_log = on_step_end
