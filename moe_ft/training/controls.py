"""Turns flags into the callbacks that any other trainer could be given by hand."""

from collections.abc import Sequence
from typing import Any

from moe_ft import callbacks
from moe_ft.callbacks.base import MoECallback
from moe_ft.data.examples import Examples
from moe_ft.example import Example, take_tokens
from moe_ft.retention.teacher import Memory
from moe_ft.training.arguments import MoETrainingArguments

_PROBE_TOKENS, _AIMING_TOKENS = 512, 1536
# Anchor tokens over the run: a share of the training tokens, but short runs can afford more.
_ANCHOR_SHARE, _SHORT_RUN_ANCHOR_TOKENS = 0.15, 10_000


def routing_callbacks(args: MoETrainingArguments, data: Examples, model: Any) -> list[MoECallback]:
    """Those that change routing come first, so that the others see its result."""
    chosen: list[MoECallback] = [MoECallback()]  # writes metrics.jsonl even if nothing else is on
    if args.router_noise:
        chosen.append(callbacks.RouterNoiseCallback(args.router_noise, args.router_noise_until))
    if args.top_1_until:
        chosen.append(callbacks.TopKScheduleCallback(args.top_1_until))
    if args.expert_threshold:
        chosen.append(callbacks.ExpertThresholdCallback(args.expert_threshold, _probe(data)))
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


def retention_callbacks(
    args: MoETrainingArguments, data: Examples, model: Any, memory: Memory, tokens: int, steps: int
) -> list[MoECallback]:
    chosen: list[MoECallback] = []
    if args.anchor_weight:
        anchored = max(_ANCHOR_SHARE * tokens, min(_SHORT_RUN_ANCHOR_TOKENS, tokens / 2))
        teacher = memory.anchor.favouring(data.shuffled()[0].has_prompt)
        anchor = callbacks.AnchorCallback(teacher, args.anchor_weight, max(anchored / steps, 1))
        chosen.append(anchor)
        if args.max_forgetting:
            chosen.append(
                callbacks.ForgettingBudgetCallback(args.max_forgetting, anchor, memory.held_out, _probe(data))
            )
    if model.overlay.config.new_experts:
        chosen.append(callbacks.SilenceCallback(memory.router_inputs))
    if model.overlay.config.lora_rank and args.shield:
        chosen.append(callbacks.ShieldCallback(memory.dampers, take_tokens(data.shuffled(), _AIMING_TOKENS)))
    return chosen


def _probe(data: Examples) -> Sequence[Example]:
    return take_tokens(data.shuffled(), _PROBE_TOKENS)
