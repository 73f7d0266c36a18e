"""Every private or internal name of transformers, peft and TRL that moe_ft uses.

The rest of the package goes through this module, and tests/test_compat.py pins what each name must do. When a new
release of a library breaks something, mend it here.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from typing import Any, cast

import torch
from peft.utils.constants import DUMMY_TARGET_MODULES
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, Trainer, TrainerControl, TrainerState, TrainingArguments
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_pt_utils import AcceleratorConfig, get_length_grouped_indices
from transformers.trainer_utils import TrainOutput

__all__ = [
    "ALL_EXPERTS_FUNCTIONS",
    "DUMMY_TARGET_MODULES",
    "AcceleratorConfig",
    "CallbackHandler",
    "JITCheckpointCallback",
    "WeightConverter",
    "WeightRenaming",
    "dot_natural_key",
    "eager_mask",
    "get_length_grouped_indices",
    "get_model_conversion_mapping",
    "rename_source_key",
    "revert_weight_conversion",
    "sdpa_attention_forward",
    "sdpa_mask",
]


def _private(name: str) -> Callable[..., Any]:
    """A reader of the attribute `name`, with an optional default."""
    return lambda owner, *default: getattr(owner, name, *default)


# Models

OWN_EXPERTS = "moe_ft"  # the name under which its experts function is registered
NAME_IN_CONFIG_FILE = "_name_or_path"  # the key of config.json that says where a model was loaded from
MADE_FROM_MODEL_CONFIG = "_from_model_config"  # a key of generation_config.json

attention_implementation: Callable[[PreTrainedConfig], str] = _private("_attn_implementation")
experts_implementation: Callable[[PreTrainedConfig], str] = _private("_experts_implementation")
supports_sdpa: Callable[[nn.Module], bool] = _private("_supports_sdpa")
device_mesh = _private("_device_mesh")
weight_conversions = _private("_weight_conversions")  # what gives tensors their names on disk
checkpoint_function = _private("_gradient_checkpointing_func")  # of a decoder layer
post_expert_norm = _private("_apply_post_expert_norm")  # of an experts module


def set_attention_implementation(config: PreTrainedConfig, name: str | None) -> None:
    config._attn_implementation = name


def set_experts_implementation(config: PreTrainedConfig, name: str | None) -> None:
    config._experts_implementation = name


def set_weight_conversions(model: nn.Module, conversions: Sequence[object] | None) -> None:
    vars(model)["_weight_conversions"] = conversions


def set_checkpoint_function(layer: nn.Module, function: Callable[..., object]) -> None:
    vars(layer)["_gradient_checkpointing_func"] = function


def model_from_config(kind: type[PreTrainedModel], config: PreTrainedConfig, **options: object) -> PreTrainedModel:
    """What the auto classes call, once they have chosen the class."""
    return kind._from_config(config, **options)


def names_kept_in_float32(model: nn.Module, dtype: torch.dtype) -> list[str]:
    return list(_private("_get_dtype_plan")(model)(dtype))


def expert_activation(experts: nn.Module) -> Callable[[Tensor], Tensor]:
    return getattr(experts, "_apply_gate" if experts.has_gate else "act_fn")


# Training


def callback_states(state: TrainerState) -> dict[str, Any]:
    """What callbacks keep in a checkpoint. The field is declared as a list, but TrainerState makes a dict of it."""
    return cast(dict, state.stateful_callbacks)


def use_one_device(args: TrainingArguments) -> None:
    vars(args)["_n_gpu"] = min(args.n_gpu, 1)


@contextmanager
def temporarily(target: object, **values: object) -> Iterator[None]:
    earlier = {name: getattr(target, name) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        vars(target).update(earlier)


class OpenTrainer(Trainer):
    """Trainer, with public names for the private steps that moe_ft takes part in."""

    model: nn.Module

    def state_loaded(self, max_steps: int) -> bool:
        """Called once the state is new or resumed. False skips training."""
        return True

    def before_optimizer(self) -> None:
        """Called once activation checkpointing is set up."""

    def after_step(self, loss: Tensor, grad_norm: Tensor | float | None) -> AbstractContextManager[None]:
        """Surrounds the logging, evaluating and saving that follow a step."""
        return nullcontext()

    def finishing(self) -> AbstractContextManager[None]:
        """Surrounds the end of training, where the best checkpoint is loaded."""
        return nullcontext()

    def count_items(self, batches: list[Mapping[str, object]], device: torch.device) -> Tensor | int | None:
        """What a step's loss is divided by."""
        return super()._get_num_items_in_batch(batches, device)

    def count_tokens(self, inputs: Mapping[str, object]) -> None:
        super()._track_num_input_tokens(inputs)

    def share_replicated_tensors(self, model: nn.Module) -> None:
        """For those beside a sharded base: give all ranks the first's values, and average each gradient by itself."""
        super()._sync_replicated_trainable_parameters(model)

    def save_checkpoint(self) -> None:
        self.save_stock_checkpoint()

    def save_stock_checkpoint(self) -> None:
        """In `args.output_dir`, and without the model card that TRL would add."""
        Trainer._save_checkpoint(self, self.model, None)

    def save_optimizer(self, folder: str) -> None:
        super()._save_optimizer_and_scheduler(folder)

    def load_optimizer(self, folder: str) -> None:
        super()._load_optimizer_and_scheduler(folder)

    def save_model_files(self, folder: str) -> None:
        """The weights, the tokenizer and the arguments."""
        super()._save(folder)

    @property
    def first_step(self) -> int:
        return self._initial_global_step

    @property
    def last_logged_step(self) -> int:
        return self._globalstep_last_logged

    def _init_training_state(self, max_steps: int, steps_per_epoch: int, epochs: int, *rest: Any) -> tuple[int, int]:
        epochs_and_batches_to_skip = super()._init_training_state(max_steps, steps_per_epoch, epochs, *rest)
        return epochs_and_batches_to_skip if self.state_loaded(max_steps) else (epochs, 0)

    def _prepare_for_training(self, *arguments: Any) -> Any:
        self.before_optimizer()
        return super()._prepare_for_training(*arguments)

    def _maybe_log_save_evaluate(
        self, tr_loss: Tensor, grad_norm: Tensor | float | None, *rest: Any, **options: Any
    ) -> None:
        with self.after_step(tr_loss, grad_norm):
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, *rest, **options)

    def _finalize_training(self, *arguments: Any) -> TrainOutput:
        with self.finishing():
            return super()._finalize_training(*arguments)

    def _get_num_items_in_batch(
        self, batch_samples: list[Mapping[str, object]], device: torch.device
    ) -> Tensor | int | None:
        return self.count_items(batch_samples, device)

    def _sync_replicated_trainable_parameters(self, model: nn.Module) -> None:
        self.share_replicated_tensors(model)

    def _track_num_input_tokens(self, inputs: Mapping[str, object]) -> None:
        self.count_tokens(inputs)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        self.save_checkpoint()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.save_optimizer(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint:
            self.load_optimizer(checkpoint)

    def _save(self, output_dir: str | None = None, state_dict: object = None) -> None:
        self.save_model_files(output_dir or str(self.args.output_dir))


def before_training(listener: Callable[[CallbackHandler], None]) -> None:
    """Show `listener` the callback handler of every Trainer that starts. Callbacks themselves never see it."""
    begin = CallbackHandler.on_train_begin

    @wraps(begin)
    def begin_after_listener(
        handler: CallbackHandler, args: TrainingArguments, state: TrainerState, control: TrainerControl, **rest: object
    ) -> TrainerControl:
        listener(handler)
        return begin(handler, args, state, control, **rest)

    setattr(CallbackHandler, "on_train_begin", begin_after_listener)  # noqa: B010 - mypy forbids assigning a method


# TRL

# Its trainers keep a copy of the adapter under this name as their reference, and switch to it with `set_adapter`.
REFERENCE_ADAPTER = "ref"


def asks_for_a_reference() -> nn.Module:
    """Empty parameters that make TRL take a model for a trained adapter, and so call `add_adapter("ref")`.

    It then copies each parameter named `default` to its sibling `ref`.
    """
    names = "default", REFERENCE_ADAPTER
    return nn.ParameterDict({name: nn.Parameter(torch.empty(0), requires_grad=False) for name in names})


class TakesTokenisedRows:
    """Goes before a trainer of TRL among a class's bases."""

    def _prepare_dataset(self, dataset: object, *_: object) -> object:
        return dataset

    def _send_telemetry(self) -> None:
        """A run of moe_ft tells nobody about itself."""


def give_vllm_folded_weights() -> None:
    """Have TRL send vLLM a model's `folded_weights()`, where it has that method. Without TRL loaded, do nothing."""
    module = sys.modules.get("trl.generation.vllm_generation")
    stock = module and module.VLLMGeneration._iter_model_params
    if not (module and stock) or hasattr(stock, "knows_overlays"):
        return

    def parameters(generation: Any) -> Iterator[tuple[str, Tensor]]:
        folded = getattr(generation.model, "folded_weights", None)
        return folded() if folded else stock(generation)

    vars(parameters)["knows_overlays"] = True
    module.VLLMGeneration._iter_model_params = parameters
