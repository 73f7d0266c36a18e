"""Refuses flags that could not act, before any weights load."""

from moe_ft.errors import UserError
from moe_ft.methods.warm_up import parse_steps
from moe_ft.model import ranks
from moe_ft.training.arguments import MoETrainingArguments
from moe_ft.training.settings import RunSettings


def check_flags(settings: RunSettings, args: MoETrainingArguments) -> None:
    parse_steps(settings.warm_up)
    shards = max(settings.fsdp_size, settings.ep_size)
    if settings.sharded and (shards != ranks.world_size() or shards % settings.ep_size):
        raise UserError(
            f"--fsdp_size {settings.fsdp_size} with --ep_size {settings.ep_size} needs {shards} processes, a "
            f"multiple of --ep_size; there are {ranks.world_size()}. Start them with torchrun or accelerate launch."
        )
    if settings.sharded and (settings.quantize or settings.tasks or args.fp16):
        raise UserError("--quantize, --tasks and --fp16 do not work on a sharded model. Drop them, or use DDP.")
    if args.push_to_hub and args.hub_format == "peft" and (settings.method != "lora" or settings.router == "train"):
        raise UserError("--hub_format peft needs --method lora with frozen routers.")
    steers = (
        args.router_unfreeze_at or args.router_freeze_at is not None or args.router_learning_rate or args.revive_experts
    )
    balances = args.balance not in ("none", "bias") or args.router_z_loss
    if (steers or (balances and "plugin" not in settings.method)) and settings.router != "train":
        raise UserError("Router schedules and rates, balance losses and revival all need --router train.")
