"""Reasons to save that transformers does not have: the clock, and a signal to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState

from moe_ft import ranks
from moe_ft.progress import say
from moe_ft.training.arguments import MoETrainingArguments


class Interrupted(KeyboardInterrupt):
    """Training stopped on a signal, after saving."""


class SaveTriggers(TrainerCallback):
    """Asks for a checkpoint. `stopped` tells the trainer that all ranks agree to stop after it."""

    def __init__(self) -> None:
        self.requested = self.stopped = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        def request(*_: object) -> None:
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

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._saved_at = self._stepped_at = monotonic()

    on_save = on_train_begin

    def _is_due(self, minutes: float) -> bool:
        """Whether one more step like the last would end too long after the latest checkpoint."""
        now = monotonic()
        step_seconds, self._stepped_at = now - self._stepped_at, now
        return now + step_seconds - self._saved_at > 60 * minutes

    def on_step_end(
        self, args: MoETrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        votes = [self.requested, args.save_strategy != "no" and self._is_due(args.save_minutes)]
        if ranks.world_size() > 1:  # each rank has its own clock and its own signals
            votes = ranks.summed(torch.tensor(votes, device=args.device).float()).bool().tolist()
        self.stopped = votes[0]
        if any(votes):
            control.should_save = True
