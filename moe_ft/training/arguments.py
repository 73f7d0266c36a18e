"""transformers' TrainingArguments with moe_ft's options and defaults."""

import datetime
import os
from dataclasses import dataclass
from typing import Any

import torch
from transformers import TrainingArguments

from moe_ft.data.encoder import Encoder
from moe_ft.data.layouts import Columns
from moe_ft.errors import UserError
from moe_ft.training.settings import DataSettings, TrainerOptions, option, require_positive


@dataclass
class MoETrainingArguments(TrainerOptions, TrainingArguments):
    learning_rate: float | None = option(None, "By default each piece of the overlay has a rate that suits it.")
    adam_beta1: float | None = option(None, "Momentum: 0.6 with replay, so that the anchor acts at once; else 0.9.")
    logging_steps: float = option(10, "Log every this many steps.")
    save_steps: float = option(100, "Save a checkpoint every this many steps.")
    save_total_limit: int | None = option(2, "Checkpoints to keep.")
    logging_nan_inf_filter: bool = option(False, "Hide non-finite losses from the logs, at a host sync a step.")
    dataloader_pin_memory: bool = option(False, "Batches are pinned when they are laid out.")
    hub_private_repo: bool | None = option(True, "Whether a new Hub repository is private.")

    def __post_init__(self) -> None:
        self.checkpointing_is_automatic = self.activation_checkpointing is None and self.gradient_checkpointing is None
        require_positive(self, "learning_rate", "per_device_train_batch_size", "gradient_accumulation_steps")
        require_positive(
            self, "token_budget", "replay_tokens", "max_forgetting", "forgetting_steps", "num_train_epochs"
        )
        if self.max_forgetting and (self.replay == "none" or not self.anchor_weight):
            raise UserError("--max_forgetting steers the anchor, so it needs replay and an --anchor_weight above 0.")
        if self.adam_beta1 is None:
            self.adam_beta1 = 0.9 if self.replay == "none" else 0.6
        self.template_date = self.template_date or datetime.date.today().isoformat()
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not torch.cuda.is_available():
            self.use_cpu = True  # or each launched process would train alone
        TrainingArguments.__post_init__(self)
        if self.fsdp or self.deepspeed:
            raise UserError("moe_ft shards with --fsdp_size and --ep_size, not with --fsdp or --deepspeed.")
        if self.label_smoothing_factor or self.auto_find_batch_size:
            raise UserError("moe_ft supports neither --label_smoothing_factor nor --auto_find_batch_size.")
        self._n_gpu: int = min(self._n_gpu, 1)  # one process drives one device; DataParallel cannot copy hooks


def encoder_for(tokenizer: Any, settings: DataSettings) -> Encoder:
    columns = Columns(
        settings.text_column, settings.prompt_column, settings.completion_column, settings.messages_column
    )
    return Encoder(tokenizer, settings.max_length, columns, settings.template_date)
