"""Times the exchange of tokens between ranks under expert parallelism."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TrainerControl, TrainerState, TrainingArguments

from moe_ft.callbacks.base import MoECallback
from moe_ft.engine import hardware


class _AllToAllTimer(TorchDispatchMode):
    """Waits for each all-to-all, in the forward and the backward pass."""

    def __init__(self, synchronize: Callable[[], None]) -> None:
        super().__init__()
        self.synchronize, self.seconds = synchronize, 0.0

    def __torch_dispatch__(
        self, func: Any, types: Iterable[type], args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if any(kind is not torch.Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented  # let DTensor unwrap first
        if "all_to_all" not in func.name() and "alltoall" not in func.name():
            return func(*args, **(kwargs or {}))
        self.synchronize()
        start = time.perf_counter()
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            torch.ops._c10d_functional.wait_tensor(result)
        self.synchronize()
        self.seconds += time.perf_counter() - start
        return result


class ExpertTrafficCallback(MoECallback):
    """Logs all-to-all traffic's share of a step. Timing stalls the device, so one step in `every` is timed."""

    def __init__(self, every: int = 50) -> None:
        self.every = every

    def start(self) -> None:
        self.timer: _AllToAllTimer | None = None
        self.latest: dict[str, float] = {}

    def _synchronize(self) -> None:
        hardware.synchronize(self.device)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step % self.every == 1 % self.every:  # the very first step is slow for other reasons
            self.timer, self.began = _AllToAllTimer(self._synchronize).__enter__(), time.perf_counter()

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if self.timer:
            self.timer.__exit__(None, None, None)
            self._synchronize()
            step_seconds = time.perf_counter() - self.began
            self.latest = {"parallel/all_to_all_share": self.timer.seconds / step_seconds}
            self.timer = None

    def figures(self) -> dict[str, float]:
        return self.latest
