"""A step of generation that a GPU replays as one launch. Step by step, it would mostly wait for the host."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from moe_ft.engine import hardware, trials
from moe_ft.engine.batch import one_token_each
from moe_ft.engine.head import Head
from moe_ft.engine.key_values import KeyValues
from moe_ft.engine.runner import Runner


class RecordedStep:
    """A recording fixes every shape, so the step covers all of the memory. Unused rows write to their own places."""

    def __init__(self, runner: Runner, memory: KeyValues) -> None:
        self.runner, self.memory = runner, memory
        self._inputs = torch.zeros(2, memory.most_rows, dtype=torch.long, device=runner.device)
        self._replay: Callable[[], Tensor] | None = None

    def __call__(self, tokens: list[int]) -> tuple[Tensor, Head]:
        inputs = np.zeros(self._inputs.shape, np.int64)
        inputs[:, : len(tokens)] = tokens, self.memory.lengthen_rows()
        self._inputs.copy_(hardware.put_on(self.runner.device, inputs))
        self._replay = self._replay or trials.recorded(self._forward, type(self.runner.model), self.runner.device)
        return self._replay()[: len(tokens)], self._head

    def _forward(self) -> Tensor:
        ids, positions = self._inputs
        self.memory.extend_every_row(positions)
        hidden, self._head = self.runner.forward(one_token_each(ids, self.memory))
        return hidden
