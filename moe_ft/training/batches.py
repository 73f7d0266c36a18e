"""Deals examples to ranks so that any number of them sees the same global batches."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from moe_ft.example import Example
from moe_ft.model import ranks
from moe_ft.training.arguments import MoETrainingArguments


class GlobalBatches:
    """This rank's part of each global batch. Unlike accelerate's sharding, the last batch repeats no example."""

    def __init__(self, count: int, per_rank: int, seed: int | None, drop_last: bool = False) -> None:
        self.count, self.batch_size, self.seed, self.drop_last, self.epoch = count, per_rank, seed, drop_last, 0
        self.size = per_rank * ranks.world_size()

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.count // self.size if self.drop_last else -(-self.count // self.size)

    def __iter__(self) -> Iterator[list[int]]:
        order = (
            np.arange(self.count)
            if self.seed is None
            else np.random.default_rng([self.seed, self.epoch]).permutation(self.count)
        )
        for number in range(len(self)):
            yield ranks.my_share(order[number * self.size : (number + 1) * self.size].tolist())


def _collate(examples: list[Example]) -> dict[str, list[Example]]:
    return {"examples": examples}


class ExampleLoader(DataLoader):
    def __init__(self, examples: Sequence[Example], batches: GlobalBatches) -> None:
        data: Any = examples
        # Its own generator, so that starting an epoch leaves the global random state as a resume would find it.
        super().__init__(data, batch_sampler=batches, collate_fn=_collate, generator=torch.Generator())
        self.set_epoch = batches.set_epoch


def example_loader(examples: Sequence[Example], args: MoETrainingArguments) -> ExampleLoader:
    seed = args.seed if args.data_seed is None else args.data_seed
    if args.train_sampling_strategy == "sequential":
        seed = None
    batches = GlobalBatches(len(examples), args.per_device_train_batch_size, seed, args.dataloader_drop_last)
    return ExampleLoader(examples, batches)
