"""Finds experts that nothing uses, and can bring them back."""

import torch
from torch import Tensor
from transformers import TrainerControl, TrainerState, TrainingArguments

from moe_ft import compat, ranks
from moe_ft.anatomy.layers import MoELayer
from moe_ft.callbacks.routed import RoutedCallback
from moe_ft.data.sources import Source
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.example import take_tokens
from moe_ft.routing.revival import can_revive, revive
from moe_ft.routing.usage import DEAD_BELOW, count_picks, idle, measure_usage

_ORIGINAL_TOKENS = 8000


class DeadExpertCallback(RoutedCallback):
    """An expert is dead if it is idle over `window` steps and on `original` data (default: the built-in suite).

    `revive="noise"` gives it a noisy copy of a busy expert's router row; `"reset"` copies that expert's weights too.
    """

    kept = ("dead", "revived", "original_picks")
    tallies = ("picks",)

    def __init__(
        self, window: int = 100, revive: str | None = None, original: Source | None = None, below: float = DEAD_BELOW
    ) -> None:
        if revive not in (None, "noise", "reset") or window < 1:
            raise UserError("Dead experts are revived by noise or reset, over a window of at least one step.")
        self.window, self.revive, self.original, self.below = window, revive, original, below

    def start(self) -> None:
        super().start()
        self.picks = self.zeros()
        self.dead: list[list[int]] = []  # layer, expert
        self.revived = 0
        if self.revive and not any(can_revive(self.model, layer, self.revive == "reset") for layer in self.layers):
            needs = (
                "routers and experts that train (--router train, with experts, last or full)"
                if self.revive == "reset"
                else "--router train"
            )
            raise UserError(f"Reviving by {self.revive} needs {needs}.")
        if self.state_key not in compat.callback_states(self.state):
            sources = self.built_in_suite().values() if self.original is None else [self.load(self.original)]
            tokens = _ORIGINAL_TOKENS // len(sources)
            examples = [example for source in sources for example in take_tokens(source.shuffled(), tokens)]
            self.original_picks = measure_usage(Runner.base_of(self.model), examples).picks.tolist()

    def routed(self, place: int, layer: MoELayer, picks: Tensor, weights: Tensor) -> None:
        if self.counting:
            self.picks[place] += count_picks(picks, weights, self.uses(picks), layer.width).to(self.device)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step % self.window:
            return
        count = self.layers[0].num_experts  # plug-in experts are silent by design
        picks = ranks.summed(self.picks).cpu()[:, :count].clone()
        self.picks.zero_()
        # For a reset, a single use on the original data is reason enough to leave an expert alone.
        dead = idle(picks, self.below) & (torch.tensor(self.original_picks)[:, :count] == 0)
        self.dead = [[self.layers[place].index, expert] for place, expert in dead.nonzero().tolist()]
        control.should_log = True
        if not self.revive or state.global_step >= state.max_steps:
            return
        noise = torch.Generator().manual_seed(args.seed + state.global_step)
        for place, expert in dead.nonzero().tolist():
            donor = int(picks[place].argmax())
            if revive(self.model, self.optimizer, self.layers[place], expert, donor, self.revive == "reset", noise):
                picks[place, donor] /= 2
                self.revived += 1

    def figures(self) -> dict[str, float]:
        return {"experts/dead": len(self.dead), "experts/revived": self.revived}
