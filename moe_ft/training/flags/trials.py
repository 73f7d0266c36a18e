"""Tries out what Trainer will build from the flags, so that a failure comes before the weights load."""

import inspect
import multiprocessing
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import cast

import torch
from torch.utils.checkpoint import checkpoint
from transformers import Trainer, get_scheduler
from transformers.integrations import get_reporting_integration_callbacks

from moe_ft.errors import UserError, first_line
from moe_ft.training.arguments import MoETrainingArguments
from moe_ft.training.flags.idle import Idle

_STAND_IN_RATE, _STAND_IN_STEPS = 1e-3, 1_000_000
_STAND_IN_SHAPE = (64, 64)  # 8-bit optimisers keep smaller tensors in 32 bits
_UNSUPPORTED_OPTIMIZERS = {
    ("galore", "apollo", "lomo", "adalomo"): "it updates the model's own weights, and moe_ft trains an overlay",
    ("schedule_free",): "its weights must be switched before every save and measurement",
}


@contextmanager
def _blaming(flags: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library fails in a way of its own
        raise UserError(f"Cannot use {flags}: {first_line(error)}") from error


def _optimizer_recipe(args: MoETrainingArguments, **changes: object) -> tuple[type, dict[str, object]]:
    trial = copy(args)
    trial.learning_rate = args.learning_rate or _STAND_IN_RATE
    for name, value in changes.items():
        setattr(trial, name, value)
    return Trainer.get_optimizer_cls_and_kwargs(trial)


def try_optimizer_and_schedule(args: MoETrainingArguments) -> None:
    name = args.optimizer_name
    for prefixes, reason in _UNSUPPORTED_OPTIMIZERS.items():
        if name.startswith(prefixes):
            raise UserError(f"moe_ft does not support --optim {name}: {reason}.")
    with _blaming(f"--optim {name}" + (f" with --optim_args {args.optim_args}" if args.optim_args else "")):
        kind, options = _optimizer_recipe(args)
        weight = torch.nn.Parameter(torch.ones(_STAND_IN_SHAPE, device=args.device))
        weight.grad = torch.ones_like(weight)
        optimizer = kind([weight], **options)
        optimizer.step()
    schedule = f"--lr_scheduler_type {args.schedule_name}"
    with _blaming(f"{schedule} with --lr_scheduler_kwargs {args.lr_scheduler_kwargs or {}}"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        schedule_options = cast(dict | None, args.lr_scheduler_kwargs)  # JSON text has been parsed by now
        get_scheduler(args.lr_scheduler_type, optimizer, 0, _STAND_IN_STEPS, schedule_options)


def optimizer_rules(args: MoETrainingArguments) -> list[Idle]:
    """transformers drops the options that an optimiser does not take, so see which ones reach it."""
    options = _optimizer_recipe(args)[1]
    with_optimizer = f"with --optim {args.optimizer_name}"

    def is_unread(**changes: object) -> bool:
        return _optimizer_recipe(args, **changes)[1] == options

    beta1_is_chosen = args.adam_beta1 != args.default_adam_beta1
    rules = [
        Idle("adam_beta1", beta1_is_chosen and is_unread(adam_beta1=args.default_adam_beta1), with_optimizer),
        Idle("adam_beta2", is_unread(adam_beta2=-1), with_optimizer),
        Idle("adam_epsilon", is_unread(adam_epsilon=-1), with_optimizer),
    ]
    entries = args.optim_args.replace(" ", "").split(",") if args.optim_args else []
    for entry in entries:
        others = ",".join(other for other in entries if other != entry)
        rules.append(Idle("optim_args", entry.startswith("weight_decay="), f"as {entry}; use --weight_decay"))
        rules.append(Idle("optim_args", is_unread(optim_args=others), f"as {entry} {with_optimizer}"))
    return rules


def try_trackers(args: MoETrainingArguments) -> None:
    for name in args.report_to or ():
        with _blaming(f"--report_to {name}"):
            for tracker in get_reporting_integration_callbacks([name]):
                tracker()


def try_worker_context(args: MoETrainingArguments) -> None:
    with _blaming(f"--dataloader_multiprocessing_context {args.dataloader_multiprocessing_context}"):
        if isinstance(args.dataloader_multiprocessing_context, str):
            multiprocessing.get_context(args.dataloader_multiprocessing_context)


def check_checkpointing_options(args: MoETrainingArguments) -> None:
    """An unknown option would be passed on to each layer's `forward`."""
    parameters = inspect.signature(checkpoint).parameters.values()
    known = {item.name for item in parameters if item.kind is item.KEYWORD_ONLY}
    known |= {"every_n_layers", "offload", "preserve_rng_state"}
    options = args.checkpointing_options
    flag = "--activation_checkpointing_kwargs (or --gradient_checkpointing_kwargs)"
    if unknown := sorted(options.keys() - known):
        raise UserError(f"{flag} takes {', '.join(sorted(known))}; not {unknown[0]}.")
    period = options.get("every_n_layers", 1)
    if not isinstance(period, int) or period < 1:
        raise UserError(f"In {flag}, every_n_layers must be a whole number above 0, not {period}.")
    if options.get("offload") and args.device.type == "cpu":
        raise UserError(f"In {flag}, offload moves activations to the CPU, where this run already is.")
