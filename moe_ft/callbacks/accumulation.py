"""How many micro-batches a step of transformers' Trainer has, which it does not tell its callbacks."""

import math

from torch.utils.data import DataLoader
from transformers import TrainingArguments
from transformers.trainer_utils import has_length


class StepSizes:
    """Follows the position in the epoch, whose last step takes only the micro-batches that are left."""

    def __init__(self, args: TrainingArguments, first_step: int) -> None:
        self.accumulation: int = args.gradient_accumulation_steps
        self.steps_taken = 0 if args.ignore_data_skip else first_step

    def advance(self, loader: DataLoader) -> int:
        """The size of the step that begins now. A stream's end is unknown, so its steps count as full."""
        if not has_length(loader):
            return self.accumulation
        step_in_epoch = self.steps_taken % math.ceil(len(loader) / self.accumulation)
        self.steps_taken += 1
        return min(self.accumulation, len(loader) - step_in_epoch * self.accumulation)

    def end_epoch(self) -> None:
        self.steps_taken = 0
