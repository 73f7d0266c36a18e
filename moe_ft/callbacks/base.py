"""What moe_ft's callbacks share: set-up and tear-down, figures for the logs, and state that survives a resume."""

import inspect
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

from moe_ft import ranks
from moe_ft.anatomy.layers import device_of
from moe_ft.files import write_text

METRICS_FILE = "metrics.jsonl"


class MoECallback(TrainerCallback):
    """Subclasses fill in `start` and `figures`, and name the attributes that a checkpoint must keep."""

    kept: tuple[str, ...] = ()  # plain JSON values, equal on all ranks
    tallies: tuple[str, ...] = ()  # tensors of counts, each rank's own

    def start(self) -> None:
        """Called before training, with `model`, `args`, `state`, `optimizer` and `tokenizer` set.

        Hooks entered into `hooks` are removed when training ends.
        """

    def figures(self) -> dict[str, float]:
        """Called on every rank at each logging step; the only place to read tensors back from the device."""
        return {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        MoECallback.on_train_end(self, args, state, control)  # an earlier run may have ended in an exception
        self.args, self.state, self.model, self.optimizer = args, state, run["model"], run["optimizer"]
        self.tokenizer, self.device, self.hooks = run.get("processing_class"), device_of(self.model), ExitStack()
        siblings = [other for other in _join_logging().callbacks if type(other) is type(self)]
        self._key = f"moe_ft.{type(self).__name__}.{siblings.index(self)}"
        self.start()
        for name, value in state.stateful_callbacks.get(self._key, {}).items():
            if name in self.tallies:
                value = torch.tensor(value, device=self.device) * (ranks.rank() == 0)
            setattr(self, name, value)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if "hooks" in vars(self):
            self.hooks.close()

    def store_state(self) -> None:
        tallies = {name: ranks.summed(getattr(self, name)).tolist() for name in self.tallies}
        if self.kept or tallies:
            self.state.stateful_callbacks[self._key] = {name: getattr(self, name) for name in self.kept} | tallies

    def step_of(self, when: float) -> float:
        """A value below 1 is a share of the run, as for `warmup_steps`."""
        return when * self.state.max_steps if when < 1 else when

    def scaled(self, loss: Tensor) -> Tensor:
        """Under fp16, extra losses need the same scaling as the main one."""
        scaler = getattr(self.optimizer, "scaler", None)
        return loss if scaler is None else scaler.scale(loss)


def _join_logging() -> Any:
    """Trainer calls its trackers before any user callback and hands callbacks no way to log.

    So find the handler that is calling us, and put a reporter ahead of the trackers.
    """
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), CallbackHandler):
        frame = frame.f_back
    assert frame, "moe_ft callbacks run inside a transformers Trainer"
    handler = frame.f_locals["self"]
    flow, *others = [callback for callback in handler.callbacks if not isinstance(callback, _Reporter | _Keeper)]
    ours = [callback for callback in others if isinstance(callback, MoECallback)]
    handler.callbacks = [flow, _Reporter(ours), *others, _Keeper(ours)]
    return handler


class _Reporter(TrainerCallback):
    def __init__(self, callbacks: list[MoECallback]) -> None:
        self.callbacks, self.started = callbacks, False

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self.started and state.is_world_process_zero:
            # After a resume, the file may run ahead of the checkpoint.
            write_text(Path(args.output_dir, METRICS_FILE), "".join(map(_line, state.log_history)))
        self.started = True

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs:
            for callback in self.callbacks:
                logs.update(callback.figures())
            state.log_history[-1].update(logs)
        if state.is_world_process_zero:
            with Path(args.output_dir, METRICS_FILE).open("a", encoding="utf-8") as file:
                file.write(_line(state.log_history[-1]))


def _line(entry: dict[str, Any]) -> str:
    return json.dumps(entry, default=str) + "\n"


class _Keeper(TrainerCallback):
    """Runs last, so that the state which goes into a checkpoint is the one after the step."""

    def __init__(self, callbacks: list[MoECallback]) -> None:
        self.callbacks = callbacks

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        for callback in self.callbacks:
            callback.store_state()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_save:
            self.on_evaluate()

    on_epoch_end = on_log = on_step_end
