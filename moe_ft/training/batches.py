"""Deals rows to ranks so that any number of them sees the same global batches."""

import math
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from moe_ft import ranks
from moe_ft.compat import get_length_grouped_indices
from moe_ft.data.encoder import Encoder
from moe_ft.data.examples import Examples
from moe_ft.example import Example
from moe_ft.retention.job import Job
from moe_ft.training.arguments import MoETrainingArguments


def examples_per_step(args: MoETrainingArguments) -> int:
    return args.per_device_train_batch_size * ranks.world_size() * args.gradient_accumulation_steps


def batches_per_epoch(row_count: int, args: MoETrainingArguments) -> int:
    full, left_over = divmod(row_count, args.per_device_train_batch_size * ranks.world_size())
    return full + 1 if left_over and not args.dataloader_drop_last else full


def count_steps(row_count: int, args: MoETrainingArguments) -> int:
    if args.max_steps > 0:
        return args.max_steps
    steps_per_epoch = math.ceil(batches_per_epoch(row_count, args) / args.gradient_accumulation_steps)
    return math.ceil(args.num_train_epochs * steps_per_epoch)


def job_for(
    examples: Examples,
    encoder: Encoder,
    args: MoETrainingArguments,
    earlier_domains: Sequence[Examples] = (),
    measured: Sequence[Examples] = (),
    held_out: Examples | None = None,
    questions: Sequence[str] = (),
) -> Job:
    steps, has_answers = count_steps(examples.row_count, args), bool(examples.desirable.any())
    imitated = examples.preferred() if has_answers else examples
    rows, measured = examples_per_step(args), [*measured, *filter(None, [held_out])]
    probed = (held_out and held_out.preferred()) or None
    return Job(imitated, encoder, steps, rows, args.seed, has_answers, earlier_domains, measured, probed, questions)


class GlobalBatches:
    """This rank's part of each global batch. Unlike accelerate's sharding, the last batch repeats no example."""

    def __init__(self, examples: Examples, args: MoETrainingArguments) -> None:
        self.lengths, self.bounds, self.args, self.epoch = examples.row_lengths, examples.row_bounds, args, 0
        self.batch_size = args.per_device_train_batch_size

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return batches_per_epoch(len(self.lengths), self.args)

    def __iter__(self) -> Iterator[list[int]]:
        order, size = self._order(), self.batch_size * ranks.world_size()
        for number in range(len(self)):
            rows = ranks.my_share(order[number * size : (number + 1) * size].tolist())
            yield [index for row in rows for index in range(self.bounds[row], self.bounds[row + 1])]

    def _order(self) -> np.ndarray:
        args = self.args
        if args.train_sampling_strategy == "sequential":
            return np.arange(len(self.lengths))
        random = np.random.default_rng([args.seed if args.data_seed is None else args.data_seed, self.epoch])
        if args.train_sampling_strategy != "group_by_length":
            return random.permutation(len(self.lengths))
        generator = torch.Generator().manual_seed(int(random.integers(2**63)))
        return np.array(get_length_grouped_indices(self.lengths.tolist(), examples_per_step(args), generator=generator))


def _collate(examples: list[Example]) -> dict[str, list[Example]]:
    return {"examples": examples}


class ExampleLoader(DataLoader):
    def __init__(self, examples: Examples, args: MoETrainingArguments) -> None:
        batches = GlobalBatches(examples, args)
        super().__init__(
            cast(Dataset[Example], examples),  # a loader only indexes it
            batch_sampler=batches,
            collate_fn=_collate,
            # Its own generator, so that starting an epoch leaves the global random state as a resume would find it.
            generator=torch.Generator(),
            num_workers=args.dataloader_num_workers,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context if args.dataloader_num_workers else None,
        )
        self.set_epoch = batches.set_epoch
