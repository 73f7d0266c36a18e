"""Makes collapsed routers and idle experts visible."""

from torch import Tensor

from moe_ft import ranks
from moe_ft.anatomy.layers import MoELayer
from moe_ft.callbacks.routed import RoutedCallback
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

    def routed(self, place: int, layer: MoELayer, picks: Tensor, weights: Tensor) -> None:
        if self.counting:
            self.window[place] += count_picks(picks, weights, self.uses(picks), layer.width).to(self.device)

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
