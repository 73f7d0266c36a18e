"""transformers' TrainingArguments with moe_ft's options and defaults."""

import datetime
import json
import os
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, cast

import torch
from transformers import SchedulerType, TrainingArguments
from transformers.training_args import OptimizerNames
from transformers.utils import is_torch_bf16_gpu_available

from moe_ft import compat
from moe_ft.compat import AcceleratorConfig
from moe_ft.engine import hardware
from moe_ft.errors import UserError
from moe_ft.settings import (
    TrainerOptions,
    option,
    require_choices,
    require_not_negative,
    require_positive,
    require_range,
)

_POSITIVE = (
    *("learning_rate", "per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"),
    *("dataloader_prefetch_factor", "beta", "forgetting_steps"),
    *("stop_at_forgetting", "router_learning_rate", "router_noise_until", "capacity_factor", "dead_expert_window"),
    *("save_minutes", "early_stopping_patience", "study_questions"),
)
_NOT_NEGATIVE = (
    *("weight_decay", "adam_epsilon", "max_grad_norm", "neftune_noise_alpha", "logging_steps", "eval_steps"),
    *("dataloader_num_workers", "router_unfreeze_at", "router_freeze_at", "balance_weight"),
    *("router_z_loss", "top_1_until", "router_noise"),
)
_JSON_FLAGS = (
    "lr_scheduler_kwargs",
    "activation_checkpointing_kwargs",
    "gradient_checkpointing_kwargs",
    "accelerator_config",
)
_UNSUPPORTED = {
    ("fsdp", "deepspeed", "parallelism_config"): "it shards with --fsdp_size and --ep_size",
    ("label_smoothing_factor",): "its loss is the plain cross-entropy",
    ("auto_find_batch_size",): "it splits each step into passes that fit, of at most --token_budget tokens",
    ("use_liger_kernel",): "it has its own experts and loss, which Liger would replace",
    ("torch_compile", "torch_compile_backend", "torch_compile_mode"): "each pass has its own shape and hooks",
    ("ddp_static_graph",): "the passes in a step vary in number and in the experts that they use",
}


@dataclass
class MoETrainingArguments(TrainerOptions, TrainingArguments):
    learning_rate: float | None = option(  # type: ignore[assignment]
        None, "By default each piece of the overlay has a rate that suits it."
    )
    adam_beta1: float | None = option(  # type: ignore[assignment]
        None, "Momentum: 0.6 with replay, so that the anchor acts at once; else 0.9."
    )
    logging_steps: float = option(10, "Log every this many steps.")
    save_steps: float = option(100, "Save a checkpoint every this many steps.")
    save_total_limit: int | None = option(2, "Checkpoints to keep.")
    logging_nan_inf_filter: bool = option(False, "Hide non-finite losses from the logs, at a host sync a step.")
    dataloader_pin_memory: bool = option(False, "Batches are pinned when they are laid out.")
    ddp_broadcast_buffers: bool | None = option(False, "The base is frozen, and its quantised experts are buffers.")
    hub_private_repo: bool | None = option(True, "Whether a new Hub repository is private.")

    # Flags that came from a run.yaml. It lists every setting, used or not, so one without effect is no mistake.
    recorded_flags = frozenset[str]()
    open_flags = frozenset[str]()  # that the command line leaves to the run, to lower if it would not fit

    if TYPE_CHECKING:
        output_dir: str = ""  # transformers replaces None with a default

    def __post_init__(self) -> None:
        self.study = str(self.study).lower()  # Python callers write True and False
        self._check_values()
        self._refuse_unsupported()
        self._fill_in_defaults()
        self._check_hardware()
        try:
            TrainingArguments.__post_init__(self)
        except ValueError as error:
            raise UserError(str(error)) from error
        compat.use_one_device(self)  # one process drives one device; DataParallel cannot copy hooks

    @property
    def optimizer_name(self) -> str:
        return OptimizerNames(self.optim).value

    @property
    def schedule_name(self) -> str:
        return SchedulerType(self.lr_scheduler_type).value

    @property
    def checkpointing_options(self) -> dict[str, object]:
        return cast(dict, self.activation_checkpointing_kwargs or {})  # JSON text has been parsed by now

    @property
    def default_adam_beta1(self) -> float:
        return 0.9 if self.replay == "none" else 0.6

    @property
    def evaluates_in_training(self) -> bool:
        return self.eval_strategy != "no" or self.eval_on_start

    @property
    def schedules_routers(self) -> bool:
        return bool(self.router_unfreeze_at or self.router_freeze_at is not None or self.router_learning_rate)

    def to_dict(self) -> dict[str, object]:
        """Checkpointing that was left open is recorded as open, so that a repeated run may turn it on too."""
        left_open = ("activation_checkpointing", "gradient_checkpointing") if self.checkpointing_is_automatic else ()
        return super().to_dict() | dict.fromkeys(left_open)

    def _check_values(self) -> None:
        self.retention().check()
        require_choices(self)
        require_positive(self, *_POSITIVE)
        require_not_negative(self, *_NOT_NEGATIVE)
        require_range(self, ("seed", "data_seed"), lambda seed: 0 <= seed < 2**32, f"from 0 to {2**32 - 1}")
        require_range(self, ("adam_beta1", "adam_beta2"), lambda beta: 0 <= beta < 1, "0 or more and below 1")
        require_range(self, ("expert_threshold",), lambda share: 0 < share < 1, "between 0 and 1")
        if self.max_steps == 0:
            raise UserError("--max_steps 0 would train nothing. Give 1 or more, or drop it to train by epochs.")
        if self.max_steps < 0:
            require_positive(self, "num_train_epochs")
        if {self.activation_checkpointing, self.gradient_checkpointing} == {True, False}:
            raise UserError("--gradient_checkpointing is another name for --activation_checkpointing, and they differ.")
        for name in _JSON_FLAGS:
            _require_json(name, getattr(self, name))
        self._check_accelerator_keys()
        if self.include_num_input_tokens_seen not in (True, False, "no", "all", "non_padding"):
            given = self.include_num_input_tokens_seen
            raise UserError(f"--include_num_input_tokens_seen is true, false, all or non_padding; not {given}.")

    def _check_accelerator_keys(self) -> None:
        config = self.accelerator_config
        given = json.loads(config) if isinstance(config, str) else config
        known = {item.name for item in fields(AcceleratorConfig)}
        if isinstance(given, dict) and (unknown := sorted(given.keys() - known)):
            raise UserError(f"--accelerator_config has no option {unknown[0]}.")

    def _refuse_unsupported(self) -> None:
        """Before transformers sees them, since it would start their libraries."""
        for names, reason in _UNSUPPORTED.items():
            for name in names:
                if getattr(self, name):
                    raise UserError(f"moe_ft does not support --{name}: {reason}.")

    def _fill_in_defaults(self) -> None:
        self.checkpointing_is_automatic = self.activation_checkpointing is None and self.gradient_checkpointing is None
        if self.adam_beta1 is None:
            self.adam_beta1 = self.default_adam_beta1
        if self.save_strategy == "best":
            self.metric_for_best_model: str | None = self.metric_for_best_model or "loss"
        self.template_date = self.template_date or datetime.date.today().isoformat()
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            self.ddp_backend: str | None = None  # accelerate would look for other processes
        elif not hardware.has_gpu():
            self.use_cpu = True  # or each launched process would train alone

    def _check_hardware(self) -> None:
        if (self.bf16 or self.bf16_full_eval) and not (self.use_cpu or is_torch_bf16_gpu_available()):
            flag = "--bf16" if self.bf16 else "--bf16_full_eval"
            raise UserError(f"{flag} needs a GPU with bfloat16, or --use_cpu. Without it, --dtype sets the precision.")
        if self.ddp_backend and not torch.distributed.is_backend_available(self.ddp_backend):
            raise UserError(f"--ddp_backend {self.ddp_backend} is not in this build of torch.")


def _require_json(name: str, value: object) -> None:
    """transformers leaves text that is not a JSON object as it is, to fail once training starts."""
    if not isinstance(value, str):
        return
    with suppress(ValueError):
        if value.startswith("{") and isinstance(json.loads(value), dict):
            return
    raise UserError(f"""--{name} takes a JSON object, such as '{{"name": 1}}'; not {value}.""")
