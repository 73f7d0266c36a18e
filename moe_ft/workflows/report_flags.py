"""Refuses flags of `eval` and `inspect` that could not act, before any weights load."""

from moe_ft.errors import UserError
from moe_ft.overlay.config import is_overlay
from moe_ft.settings import EvalSettings, LoadSettings
from moe_ft.training.flags import rules as flag_rules
from moe_ft.training.flags.checks import check_processes
from moe_ft.training.flags.idle import Idle, changed_values, refuse_idle
from moe_ft.workflows.tuned import peft_base


def check_eval_flags(load: LoadSettings, settings: EvalSettings, base: str | None) -> None:
    check_processes(load)
    if load.sharded and (load.quantize or settings.tasks):
        raise UserError("--quantize and --tasks do not work on a sharded model. Drop them, or use DDP.")
    is_run = is_overlay(load.model)
    adapter_base = None if is_run else peft_base(load.model)
    rules = [
        flag_rules.task_rule(settings),
        Idle("metrics eval_rows", not (settings.eval_data or is_run), "without --eval_data"),
        Idle("quantize fsdp_size ep_size", adapter_base is not None, "on a PEFT adapter, which is merged whole"),
    ]
    if revised := load.model if is_run else base or adapter_base:
        rules.append(flag_rules.revision_rule(revised))
    refuse_idle(rules, changed_values(load, settings))


def check_inspect_flags(load: LoadSettings) -> None:
    one_process = Idle("fsdp_size ep_size", True, "on inspect, which runs in one process")
    refuse_idle([one_process, flag_rules.revision_rule(load.model)], changed_values(load))
