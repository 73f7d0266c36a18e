"""Gives any Trainer the retention that MoETrainer has."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import wraps
from pathlib import Path
from typing import cast

import datasets
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch.utils.data import IterableDataset
from transformers import PreTrainedTokenizerBase, Trainer
from transformers.trainer_utils import TrainOutput, get_last_checkpoint

from moe_ft import compat
from moe_ft.anatomy.layers import stock_model
from moe_ft.callbacks import AnchorCallback, ShieldCallback, SilenceCallback
from moe_ft.data.foreign import rereadable
from moe_ft.engine.state import set_token_budget
from moe_ft.errors import UserError
from moe_ft.overlay.model import overlay_model_of
from moe_ft.progress import phases
from moe_ft.retention.job import Job
from moe_ft.settings import RetentionSettings
from moe_ft.training.overlay_trainer import OverlayTrainer, install
from moe_ft.training.prepare import Start, expected_work, prepare


def protect[AnyTrainer: Trainer](trainer: AnyTrainer, **options: object) -> AnyTrainer:
    """Hold the trainer's model to what it can do when `train()` is first called, and return the trainer.

    The model is an `MoEAdapter`'s, a PEFT LoRA model, or a plain one. The `options` are `replay`, `replay_tokens`,
    `anchor_weight`, `shield`, `max_forgetting`, `warm_up`, `warm_up_tokens` and `token_budget`.
    """
    known = [item.name for item in fields(RetentionSettings)]
    if unknown := sorted(set(options) - set(known)):
        raise UserError(f"protect has no option {unknown[0]}. Its options are {', '.join(known)}.")
    given = {name: value for name, value in options.items() if value is not None}
    settings = replace(RetentionSettings(), **given)  # type: ignore[arg-type]
    settings.check()
    _require_supported(trainer, settings)
    train: Callable[..., TrainOutput] = trainer.train
    is_prepared = False

    @wraps(train)
    def prepare_and_train(
        resume_from_checkpoint: str | bool | None = None, *rest: object, **more: object
    ) -> TrainOutput:
        nonlocal is_prepared
        if not is_prepared:
            _prepare(trainer, settings, resume_from_checkpoint)
            is_prepared = True
        return train(resume_from_checkpoint, *rest, **more)

    vars(trainer)["train"] = prepare_and_train
    return trainer


def _require_supported(trainer: Trainer, settings: RetentionSettings) -> None:
    if not isinstance(trainer, Trainer):
        raise UserError(f"protect takes a Trainer, not {type(trainer).__name__}.")
    if isinstance(trainer, OverlayTrainer):
        raise UserError("MoETrainer retains by itself. Give the options to MoETrainingArguments.")
    if "train" in vars(trainer):
        raise UserError("This trainer is already protected.")
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.model_init is not None:
        raise UserError("protect does not work with FSDP, DeepSpeed or model_init. Use DDP, or MoETrainer's sharding.")
    assert trainer.model is not None
    if trainer.processing_class is None:
        raise UserError("protect needs the tokenizer. Give it to the trainer as processing_class.")
    if isinstance(stock_model(trainer.model).get_output_embeddings(), LoraLayer):
        raise UserError("protect cannot follow LoRA on the output head. Leave lm_head out of target_modules.")
    if settings.max_forgetting and not overlay_model_of(trainer.model):
        raise UserError("max_forgetting goes back to an earlier overlay, so it needs a model from MoEAdapter.")


def _prepare(trainer: Trainer, settings: RetentionSettings, resume: str | bool | None) -> None:
    args, model = trainer.args, trainer.model
    assert model is not None  # model_init has been refused
    tokenizer = cast(PreTrainedTokenizerBase, trainer.processing_class)  # or a processor, which Encoder looks into
    checkpoint = get_last_checkpoint(args.output_dir) if resume is True else resume
    if checkpoint and not isinstance(model, PeftModel) and compat.weight_conversions(stock_model(model)):
        raise UserError(
            "Trainer cannot resume a full fine-tune of this family: it saves the experts under other names, and then "
            "skips them. Start from the checkpoint with from_pretrained, or train MoEAdapter(...).train_everything()."
        )
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, AnchorCallback | ShieldCallback | SilenceCallback):
            raise UserError(
                f"protect adds its own {type(callback).__name__}. Remove yours, and give protect its options."
            )
    if isinstance(trainer.train_dataset, IterableDataset) and not isinstance(
        trainer.train_dataset, datasets.IterableDataset
    ):
        trainer.train_dataset = rereadable(trainer.train_dataset)
    *_, steps = trainer.set_initial_training_values(args, trainer.get_train_dataloader())
    job = Job.of_trainer(trainer.train_dataset, tokenizer, trainer.data_collator, args, steps)
    wrapped = overlay_model_of(model)
    warms_up = wrapped is not None and wrapped.overlay.config.new_experts > 0
    set_token_budget(model, settings.token_budget)
    with phases(expected_work(job, settings, warms_up), plain=bool(args.disable_tqdm)):
        plan = prepare(model, job, settings, start=Start(Path(checkpoint) if checkpoint else None))
    install(plan, trainer)
