"""DPO and KTO through TRL's own trainers, with moe_ft's tokens, preparation and run folder."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import MISSING, fields
from itertools import pairwise

import numpy as np
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer

from moe_ft import compat
from moe_ft.data.examples import Examples
from moe_ft.example import Example
from moe_ft.overlay.model import OverlayModel
from moe_ft.retention.job import Job
from moe_ft.training.arguments import MoETrainingArguments
from moe_ft.training.overlay_trainer import OverlayTrainer

Row = dict[str, list[int] | bool]
# Rows are already tokenised and cut, and --balance is the one balance loss.
_FIXED = {"max_length": None, "pad_to_multiple_of": None, "router_aux_loss_coef": 0.0}


class _PreferenceTrainer(compat.TakesTokenisedRows, OverlayTrainer):
    rate_factor = 0.1  # the loss is on whole answers, and the model should move much less than in supervised training

    @property
    def smallest_pass(self) -> int:
        """TRL pads a batch, and runs two answers for each row."""
        return 2 * self.args.per_device_train_batch_size * self.longest

    longest: int


class _DPO(_PreferenceTrainer, DPOTrainer):
    pass


class _KTO(_PreferenceTrainer, KTOTrainer):
    pass


def preference_trainer(
    objective: str, model: OverlayModel, args: MoETrainingArguments, job: Job, train: Examples, test: Examples | None
) -> OverlayTrainer:
    """`job` holds the desirable answers alone, and `train` all of them."""
    kind, config, own = _DPO, DPOConfig, dict[str, object]()
    if objective == "kto":
        good = int(train.desirable.sum())
        bad = len(train) - good
        # The rarer kind of answer counts for more, so that both pull equally hard.
        weights = {"desirable_weight": max(bad / max(good, 1), 1), "undesirable_weight": max(good / max(bad, 1), 1)}
        kind, config, own = _KTO, KTOConfig, {**weights, "train_sampling_strategy": "sequential"}

    def dataset(examples: Examples, batch_size: int) -> Dataset:
        rows = _pairs(examples) if objective == "dpo" else _rated(examples.shuffled(job.seed), batch_size)
        return Dataset.from_list(list(rows))

    trainer = kind(
        model,
        _with_options_of(config, args, own),
        job,
        train_dataset=dataset(train, args.per_device_train_batch_size),
        eval_dataset=dataset(test, args.per_device_eval_batch_size) if test else None,
        processing_class=job.encoder.tokenizer,
    )
    trainer.longest = int(train.lengths.max())
    return trainer


def _with_options_of(config: type, args: MoETrainingArguments, own: Mapping[str, object]) -> MoETrainingArguments:
    """A copy of `args` that also has the fields of TRL's config."""
    defaults = {
        item.name: item.default if item.default_factory is MISSING else item.default_factory()
        for item in fields(config)
        if not hasattr(args, item.name)
    }
    extended = copy(args)
    extended.__dict__.update(defaults | _FIXED | dict(own), include_num_input_tokens_seen="non_padding")
    return extended


def _halves(example: Example) -> tuple[list[int], list[int]]:
    start = example.last_answer.start
    return example.ids[:start].tolist(), example.ids[start:].tolist()


def _pairs(examples: Examples) -> Iterator[Row]:
    for start, _ in pairwise(examples.row_bounds):
        (prompt, chosen), (_, rejected) = _halves(examples[start]), _halves(examples[start + 1])
        yield {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}


def _rated(examples: Examples, batch_size: int) -> Iterator[Row]:
    """KTO estimates its baseline from each prompt with the answer of a neighbour in the batch."""
    for first in range(0, len(examples), batch_size):
        batch = list(examples[first : first + batch_size])
        for example, neighbour in zip(batch, np.roll(np.arange(len(batch)), 1), strict=True):
            prompt, answer = _halves(example)
            mismatched = _halves(batch[neighbour])[1]
            yield {
                "prompt_ids": prompt,
                "completion_ids": answer,
                "KL_completion_ids": mismatched,
                "label": example.desirable,
            }
