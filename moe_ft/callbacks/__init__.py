"""Plain TrainerCallbacks. They work in MoETrainer, transformers' Trainer and TRL's SFTTrainer."""

from moe_ft.callbacks.anchor import AnchorCallback
from moe_ft.callbacks.balance import BalanceCallback
from moe_ft.callbacks.best_step import BestStepCallback
from moe_ft.callbacks.budget import ForgettingBudgetCallback
from moe_ft.callbacks.capacity import CapacityCallback
from moe_ft.callbacks.dead_experts import DeadExpertCallback
from moe_ft.callbacks.forgetting import ForgettingCallback
from moe_ft.callbacks.monitor import RoutingMonitorCallback
from moe_ft.callbacks.noise import RouterNoiseCallback
from moe_ft.callbacks.router_schedule import RouterScheduleCallback
from moe_ft.callbacks.shield import ShieldCallback
from moe_ft.callbacks.silence import SilenceCallback
from moe_ft.callbacks.threshold import ExpertThresholdCallback
from moe_ft.callbacks.top_k import TopKScheduleCallback
from moe_ft.callbacks.traffic import ExpertTrafficCallback

__all__ = [
    "AnchorCallback",
    "BalanceCallback",
    "BestStepCallback",
    "CapacityCallback",
    "DeadExpertCallback",
    "ExpertThresholdCallback",
    "ExpertTrafficCallback",
    "ForgettingBudgetCallback",
    "ForgettingCallback",
    "RouterNoiseCallback",
    "RouterScheduleCallback",
    "RoutingMonitorCallback",
    "ShieldCallback",
    "SilenceCallback",
    "TopKScheduleCallback",
]
