"""Makes collapsed routers and idle experts visible."""

from collections import defaultdict

import torch
from torch import Tensor

from moe_ft import ranks
from moe_ft.anatomy.layers import MoELayer
from moe_ft.callbacks.routed import RoutedCallback
from moe_ft.engine.hardware import constant
from moe_ft.routing.usage import count_picks, entropy, imbalance


class RoutingMonitorCallback(RoutedCallback):
    """Logs imbalance, entropy and idle experts since the last log. `total` holds the run's picks (layers, experts)."""

    tallies = ("window", "total")
    only_watches = True

    def __init__(self, per_layer: bool = False) -> None:
        self.per_layer = per_layer

    def start(self) -> None:
        super().start()
        self.window, self.total = self.zeros(), self.zeros().long()
        self._waiting = defaultdict[torch.Size, list[tuple[int, Tensor, Tensor]]](list)  # by the shape of the picks

    def routed(self, place: int, layer: MoELayer, picks: Tensor, weights: Tensor) -> None:
        if self.counting:
            self._waiting[picks.shape].append((place, picks.to(self.device), weights.detach().to(self.device)))

    def end_pass(self, *_: object) -> None:
        """All layers are counted together, which on a GPU saves seven launches for each."""
        super().end_pass()
        while self._waiting:
            places, picks, weights = zip(*self._waiting.popitem()[1], strict=True)
            firsts = constant(self.device, places)[:, None, None] * self.window.shape[1]
            cells, uses = torch.stack(picks) + firsts, self.uses(picks[0]).repeat(len(places))
            counts = count_picks(cells.flatten(0, 1), torch.cat(weights), uses, self.window.numel())
            self.window += counts.view_as(self.window)

    def figures(self) -> dict[str, float]:
        counts = ranks.summed(self.window).cpu().clone()
        self.total += self.window.long()
        self.window.zero_()
        old = counts[:, : self.layers[0].num_experts]
        figures = {
            "routing/imbalance": float(imbalance(counts).mean()),
            "routing/worst_imbalance": float(imbalance(counts).max()),
            "routing/entropy": float(entropy(counts).mean()),
            "routing/idle_experts": float((old == 0).sum()),
        }
        if old.shape != counts.shape:
            figures["routing/plugin_share"] = float(1 - old.sum() / counts.sum().clamp(min=1))
        if self.per_layer:
            by_layer = zip(self.layers, imbalance(counts).tolist(), strict=True)
            figures |= {f"routing/imbalance/{layer.index}": value for layer, value in by_layer}
        return figures
