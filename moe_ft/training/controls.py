"""Turns flags into the callbacks that any other trainer could be given by hand."""

from moe_ft import callbacks
from moe_ft.callbacks.base import MoECallback
from moe_ft.overlay.model import OverlayModel
from moe_ft.retention.job import Job
from moe_ft.training.arguments import MoETrainingArguments

_PROBE_TOKENS = 512


def routing_callbacks(args: MoETrainingArguments, job: Job, model: OverlayModel) -> list[MoECallback]:
    """Those that change routing come first, so that the others see its result."""
    chosen: list[MoECallback] = []
    if args.router_noise:
        chosen.append(callbacks.RouterNoiseCallback(args.router_noise, args.router_noise_until))
    if args.top_1_until:
        chosen.append(callbacks.TopKScheduleCallback(args.top_1_until))
    if args.expert_threshold:
        chosen.append(callbacks.ExpertThresholdCallback(args.expert_threshold, job.sample(_PROBE_TOKENS)))
    if args.balance != "none" or args.router_z_loss:
        chosen.append(callbacks.BalanceCallback(args.balance, args.balance_weight, args.router_z_loss))
    if args.capacity_factor:
        chosen.append(callbacks.CapacityCallback(args.capacity_factor))
    if args.monitor_routing:
        chosen.append(callbacks.RoutingMonitorCallback())
    if args.dead_expert_window or args.revive_experts:
        chosen.append(callbacks.DeadExpertCallback(args.dead_expert_window or 100, args.revive_experts))
    if args.schedules_routers:
        schedule = args.router_unfreeze_at, args.router_freeze_at, args.router_layers, args.router_learning_rate
        chosen.append(callbacks.RouterScheduleCallback(*schedule))
    if args.forgetting_steps or args.stop_at_forgetting:
        chosen.append(
            callbacks.ForgettingCallback(steps=args.forgetting_steps or 50, stop_above=args.stop_at_forgetting)
        )
    if getattr(getattr(model.config, "distributed_config", None), "ep_size", 1) > 1:
        chosen.append(callbacks.ExpertTrafficCallback())
    return chosen
