"""Refuses flags that could not act, before any weights load."""

import re
from importlib.util import find_spec

from transformers import IntervalStrategy

from moe_ft import ranks
from moe_ft.anatomy.layers import choose_layers
from moe_ft.errors import UserError
from moe_ft.progress import say
from moe_ft.settings import LoadSettings, RunSettings
from moe_ft.training.arguments import MoETrainingArguments
from moe_ft.training.batches import batches_per_epoch
from moe_ft.training.configure import method_of
from moe_ft.training.flags import rules as flag_rules
from moe_ft.training.flags import trials
from moe_ft.training.flags.idle import changed_values, refuse_idle
from moe_ft.training.planning import Planner

_METHODS_WITH_WHOLE_EXPERTS = {"experts", "last", "full"}


def check_flags(settings: RunSettings, args: MoETrainingArguments) -> None:
    """Everything about `train`'s flags that can be judged without the data."""
    check_processes(settings)
    check_combinations(settings, args)
    for note in _check_on_this_machine(args):
        say(note)
    if args.max_steps > 0 and "num_train_epochs" in changed_values(args):
        say(f"--max_steps {args.max_steps} overrides --num_train_epochs.")


def check_combinations(settings: RunSettings, args: MoETrainingArguments) -> None:
    """The part of `check_flags` that holds on any machine, which is all that `plan` can judge."""
    if settings.sharded and (settings.quantize or settings.tasks or args.fp16):
        raise UserError("--quantize, --tasks and --fp16 do not work on a sharded model. Drop them, or use DDP.")
    if settings.sharded and settings.trains_whole_layers and re.search("adafactor|8bit|bnb", args.optimizer_name):
        raise UserError(f"--optim {args.optimizer_name} cannot train sharded layers. Drop it, or use DDP.")
    is_lora_alone = method_of(settings) == "lora" and settings.router != "train"
    if args.push_to_hub and args.hub_format == "peft" and not is_lora_alone:
        raise UserError("--hub_format peft needs --method lora with frozen routers.")
    _check_router_controls(settings, args)
    notes = refuse_idle(flag_rules.run_rules(settings, args), changed_values(settings, args), args.recorded_flags)
    for note in notes + _check_trainer_combinations(args):
        say(note)


def check_arguments(args: MoETrainingArguments) -> None:
    """The part of `check_flags` that concerns MoETrainer, which Python callers reach without the command."""
    _check_trainer_combinations(args)
    refuse_idle(flag_rules.objective_rules("sft", args), changed_values(args), args.recorded_flags)
    _check_on_this_machine(args)


def check_data(args: MoETrainingArguments, row_count: int, has_eval_data: bool) -> None:
    """For when the data has been read. `row_count` is of the rows that train."""
    if args.evaluates_in_training and not has_eval_data:
        strategy = IntervalStrategy(args.eval_strategy).value
        flag = "--eval_on_start" if strategy == "no" else f"--eval_strategy {strategy}"
        raise UserError(
            f"{flag} needs evaluation data. Pass --eval_data (in Python, eval_dataset), or leave --report on, which "
            "holds rows out."
        )
    if not batches_per_epoch(row_count, args):
        raise UserError(
            f"The run would have no steps: --dataloader_drop_last drops all {row_count} examples, since a batch "
            f"takes {args.per_device_train_batch_size * ranks.world_size()}. Drop that flag, or lower "
            "--per_device_train_batch_size."
        )


def check_objective(objective: str, settings: RunSettings, args: MoETrainingArguments) -> None:
    """For when the data has shown the objective."""
    for note in refuse_idle(flag_rules.objective_rules(objective, args), changed_values(args), args.recorded_flags):
        say(note)
    if objective == "sft":
        return
    if not find_spec("trl"):
        raise UserError(
            f"This data trains with {objective}, which needs TRL. Install moe_ft with its `preference` extra."
        )
    if settings.sharded:
        raise UserError(f"{objective} does not work with --fsdp_size or --ep_size. Use DDP, or --quantize.")
    if objective == "kto" and args.per_device_train_batch_size < 2:
        raise UserError("kto compares the rows of a batch, so --per_device_train_batch_size must be at least 2.")


def check_study(has_documents: bool, args: MoETrainingArguments) -> None:
    for note in refuse_idle([flag_rules.study_rule(has_documents)], changed_values(args), args.recorded_flags):
        say(note)


def check_processes(settings: LoadSettings) -> None:
    shards = max(settings.fsdp_size, settings.ep_size)
    if settings.sharded and shards != ranks.world_size():
        raise UserError(
            f"--fsdp_size {settings.fsdp_size} with --ep_size {settings.ep_size} needs {shards} processes; "
            f"there are {ranks.world_size()}. Start them with torchrun or accelerate launch."
        )


def _check_router_controls(settings: RunSettings, args: MoETrainingArguments) -> None:
    methods = set(method_of(settings).split("+"))
    needing_routers = ["router_unfreeze_at", "router_freeze_at", "router_learning_rate", "revive_experts"]
    if "plugin" not in methods:  # whose new router rows train anyway
        needing_routers += ["router_z_loss"] if args.balance == "bias" else ["balance", "router_z_loss"]
    changed = changed_values(args)
    for name in needing_routers:
        if name in changed and settings.router != "train":
            raise UserError(f"--{name} needs --router train.")
    if args.revive_experts == "reset" and not methods & _METHODS_WITH_WHOLE_EXPERTS:
        raise UserError("--revive_experts reset overwrites experts, so it needs --method experts, last or full.")
    if args.router_layers and args.schedules_routers:
        _check_router_layers(settings, args)


def _check_router_layers(settings: RunSettings, args: MoETrainingArguments) -> None:
    skeleton = Planner(settings, args, args.device, memory=0).model
    try:
        scheduled = {layer.index for layer in choose_layers(skeleton, args.router_layers)}
    except UserError as error:
        raise UserError(f"--router_layers {args.router_layers}: {error}") from error
    if not scheduled & {layer.index for layer in choose_layers(skeleton, settings.layers)}:
        raise UserError(f"--router_layers {args.router_layers} is outside --layers {settings.layers}.")


def _check_trainer_combinations(args: MoETrainingArguments) -> list[str]:
    if args.save_strategy == "best" and args.eval_strategy == "no":
        raise UserError("--save_strategy best needs an --eval_strategy.")
    if args.metric_for_best_model not in (None, "loss", "eval_loss") and args.eval_strategy != "no":
        raise UserError(f"--metric_for_best_model can only be loss, not {args.metric_for_best_model}.")
    return refuse_idle(flag_rules.trainer_rules(args), changed_values(args), args.recorded_flags)


def _check_on_this_machine(args: MoETrainingArguments) -> list[str]:
    trials.try_optimizer_and_schedule(args)
    trials.try_trackers(args)
    trials.try_worker_context(args)
    trials.check_checkpointing_options(args)
    rules = [*flag_rules.device_rules(args), *trials.optimizer_rules(args)]
    return refuse_idle(rules, changed_values(args), args.recorded_flags)
