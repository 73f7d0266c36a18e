"""Builds a checkpoint whose experts are a new list of the old ones."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from moe_ft.anatomy.growth import expert_groups, plan_growth
from moe_ft.anatomy.layers import MoELayer, find_layers
from moe_ft.errors import UserError
from moe_ft.reshape.job import Job


class Renumbering:
    def __init__(self, job: Job, count: int | None = None) -> None:
        self.source, self.layers = job.source, find_layers(job.source.model)
        self.old_count, self.groups = self.layers[0].num_experts, expert_groups(job.source.config)
        self.count = count or self.old_count
        for layer in self.layers:
            by_table = any(not buffer.is_floating_point() for buffer in layer.router.buffers())
            if by_table or len(layer.tensor(layer.router_weight_name)) != self.old_count:
                raise UserError(
                    f"The routers of {job.family} hold more than a row for each expert, so they cannot be reshaped."
                )
        # An unchanged count shows no expert axes, so there the plan is for one more expert in each group.
        self.growth = plan_growth(job.source.model, self.count - self.old_count or self.groups)

    @property
    def config_changes(self) -> dict[str, int]:
        return dict.fromkeys(self.growth.count_keys, self.count)

    def by_group(self) -> Sequence[Tensor]:
        return torch.arange(self.old_count).chunk(self.groups)

    def best(self, scores: Tensor, count: int) -> list[int]:
        """The `count` old experts with the highest scores, equally many from each routing group."""
        chosen: list[int] = []
        for group in self.by_group():
            top = scores[group].topk(count // self.groups)
            chosen += group[top.indices].tolist()
        return chosen

    def edits(self, chosen: Mapping[int, Sequence[int]]) -> dict[str, Callable[[], Tensor]]:
        """`chosen` gives, for each layer index, the old expert at each new place."""
        return {
            name: partial(self._read, name, chosen[layer.index]) for layer in self.layers for name in self.names(layer)
        }

    def names(self, layer: MoELayer) -> list[str]:
        return [
            name for name in self.growth.axes if name.startswith(f"{layer.block_name}.") and name in self.source.groups
        ]

    def _read(self, name: str, experts: Sequence[int]) -> Tensor:
        return self.source.read(name).index_select(self.growth.axes[name], torch.tensor(experts))


def with_slices(read: Callable[[], Tensor], slices: Callable[[], Mapping[int, Tensor]]) -> Tensor:
    tensor = read()
    for place, value in slices().items():
        tensor[place] = value
    return tensor
