"""Keys and values of the rows that are being continued, in buffers that are written in place."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from moe_ft.engine.hardware import put_on


class KeyValues:
    """Rows in use come first, so that attention reads a view. A pass either begins new rows, or extends all."""

    def __init__(self, rows: int, length: int, device: torch.device) -> None:
        self.most_rows, self.most_length, self.device = rows, length, device
        self.lengths: list[int] = []
        self.is_extending = False
        self._buffers: list[Tensor] = []  # (rows, heads, length, size): keys, then values, for each attention call

    @property
    def bytes_per_token(self) -> int:
        return sum(buffer[0, :, 0].nbytes for buffer in self._buffers)

    def begin_rows(self, nodes: Sequence[np.ndarray]) -> None:
        """The next pass is a packed batch, in which these are the nodes of each new row's tokens."""
        counts = [len(own) for own in nodes]
        rows = np.repeat(len(self.lengths) + np.arange(len(nodes)), counts)
        positions = np.concatenate([np.arange(count) for count in counts])
        self.lengths += counts
        self._aim(*put_on(self.device, np.stack([rows, positions, np.concatenate(nodes)])))

    def lengthen_rows(self) -> list[int]:
        """By one token. Returns its position in each row."""
        positions, self.lengths = self.lengths, [length + 1 for length in self.lengths]
        return positions

    def extend_rows(self) -> None:
        """The next pass has one token for each row in use."""
        positions = self.lengthen_rows()
        self._aim(*put_on(self.device, np.stack([np.arange(len(positions)), positions])))

    def extend_every_row(self, positions: Tensor) -> None:
        """The next pass has one token for each row, in use or not, and attention reads the whole of each."""
        self._aim(torch.arange(self.most_rows, device=self.device), positions)
        self._shown = self.most_rows, self.most_length

    def _aim(self, rows: Tensor, positions: Tensor, nodes: Tensor | None = None) -> None:
        self._rows, self.positions, self._nodes = rows, positions, nodes
        self._shown = len(self.lengths), max(self.lengths)
        self.is_extending, self._next_buffer = nodes is None, 0
        self._visible: dict[int | None, Tensor] = {}

    def store(self, states: Tensor) -> Tensor:
        """Takes a pass's keys or values as (1, heads, nodes, size), and returns all of them for the rows in use."""
        if self._next_buffer == len(self._buffers):
            self._buffers.append(states.new_zeros(self.most_rows, states.shape[1], self.most_length, states.shape[3]))
        buffer = self._buffers[self._next_buffer]
        self._next_buffer += 1
        by_node = states[0].transpose(0, 1)
        buffer[self._rows, :, self.positions] = by_node if self.is_extending else by_node[self._nodes]
        rows, length = self._shown
        return buffer[:rows, :, :length]

    def visible(self, window: int | None) -> Tensor:
        """(rows, 1, 1, length): what each row's newest token may attend to."""
        if window not in self._visible:
            age = self.positions[:, None] - torch.arange(self._shown[1], device=self.device)
            self._visible[window] = ((age >= 0) & (age < (window or self.most_length)))[:, None, None]
        return self._visible[window]

    def drop(self, ended: set[int]) -> list[int]:
        """Fill the gaps with the last rows. Returns each remaining row's earlier place."""
        count = len(self.lengths) - len(ended)
        gaps = [row for row in range(count) if row in ended]
        movers = [row for row in range(count, len(self.lengths)) if row not in ended]
        if movers:
            length = max(self.lengths[row] for row in movers)
            to, origin = put_on(self.device, np.array([gaps, movers]))
            for buffer in self._buffers:
                buffer[to, :, :length] = buffer[origin, :, :length]
        fillers = dict(zip(gaps, movers, strict=True))
        places = [fillers.get(row, row) for row in range(count)]
        self.lengths = [self.lengths[place] for place in places]
        return places
