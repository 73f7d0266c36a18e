"""Records what routers see, and the logit that a new expert would need in order to be picked."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from moe_ft import ranks
from moe_ft.anatomy.growth import DORMANT_BIAS
from moe_ft.anatomy.layers import MoELayer
from moe_ft.engine.state import running_batch
from moe_ft.overlay.model import OverlayModel
from moe_ft.routing.tap import LogitTap, tap_router

CAPTURE_BYTES = 1 << 30  # for each kind of captured activation, over all layers
_BISECTIONS = 11
_SEARCH_MARGIN = 8.0


def real_tokens() -> Tensor:
    """Which nodes of the running batch are not padding."""
    return running_batch().uses > 0


class Reservoir:
    """A bounded, even sample of rows, on the CPU. Reservoirs of one size fed alike keep the same rows."""

    def __init__(self, capacity: int, expected: int) -> None:
        self.rate = min(1.0, capacity / max(expected, 1))
        self.parts: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        count = round(len(rows) * self.rate)
        chosen = torch.linspace(0, len(rows) - 1, count, device=rows.device).long()
        self.parts.append(rows[chosen].detach().cpu())

    def pop(self) -> Tensor:
        """The rows of all ranks, in the order of a sweep."""
        parts, self.parts = self.parts, []
        return torch.cat(ranks.join_shares(parts))


@dataclass
class RouterInputs:
    """One layer's tokens. Logits are net of any bias, so a new row `r` is picked where `features @ r > entry`."""

    features: Tensor  # (tokens, hidden), bfloat16
    entry: Tensor  # (tokens, new experts)
    best: Tensor  # (tokens,) the highest old logit
    opens: Tensor  # (tokens,) whether the token is the first of its example

    def __getitem__(self, rows: Tensor) -> RouterInputs:
        return RouterInputs(self.features[rows], self.entry[rows], self.best[rows], self.opens[rows])

    def to(self, device: torch.device) -> RouterInputs:
        return RouterInputs(*(part.to(device) for part in (self.features, self.entry, self.best, self.opens)))


def new_columns(layer: MoELayer) -> Tensor:
    assert layer.columns is not None
    return layer.columns[layer.num_experts :]


@contextmanager
def plugins_held_out(model: OverlayModel, layers: Sequence[MoELayer]) -> Iterator[None]:
    """The base model's function, from routers that have columns for the new experts."""

    def hold_out(layer: MoELayer, _: Tensor, logits: Tensor) -> Tensor:
        return logits.index_fill(1, new_columns(layer), DORMANT_BIAS)

    with model.hooks.switched("grown"), ExitStack() as stack:
        for layer in layers:
            tap_router(stack, layer, partial(hold_out, layer))
        yield


@contextmanager
def capture_router_inputs(model: OverlayModel, expected_tokens: int) -> Iterator[dict[int, RouterInputs]]:
    """Run the base model inside this block; the yielded dictionary is filled when it ends."""
    layers = model.overlay.layers
    width = layers[0].tensor(layers[0].router_weight_name).shape[1]
    capacity = CAPTURE_BYTES // (2 * width * len(layers))
    stores = {layer.index: [Reservoir(capacity, expected_tokens) for _ in range(4)] for layer in layers}
    latest: dict[MoELayer, tuple[Tensor, Tensor]] = {}

    def remember(layer: MoELayer, features: Tensor, logits: Tensor) -> Tensor:
        latest[layer] = features, logits
        return logits

    def record(layer: MoELayer, _: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], __: object) -> None:
        features, logits = latest.pop(layer)
        old = layer.expert_logits(logits)[:, : layer.num_experts].float()
        entry = torch.stack([_entry_logit(layer, column, old, args, kwargs) for column in new_columns(layer)], 1)
        logit_bias = layer.router_weight_name.removesuffix("weight") + "bias"
        new_biases = model.overlay.get("plugin", logit_bias)
        offset = 0.0 if new_biases is None else new_biases.mean()
        values = features.bfloat16(), entry - offset, old.amax(1) - offset, running_batch().positions == 0
        for store, value in zip(stores[layer.index], values, strict=True):
            store.add(value[real_tokens()])

    captured: dict[int, RouterInputs] = {}
    with plugins_held_out(model, layers), ExitStack() as stack:
        for layer in layers:
            tap_router(stack, layer, partial(remember, layer))
            stack.enter_context(layer.router.register_forward_hook(partial(record, layer), with_kwargs=True))
        yield captured
    for index, reservoirs in stores.items():
        captured[index] = RouterInputs(*(reservoir.pop() for reservoir in reservoirs))


def _entry_logit(
    layer: MoELayer, column: Tensor, old: Tensor, args: tuple[object, ...], kwargs: dict[str, object]
) -> Tensor:
    """Bisect on the stock router itself, which covers biases, groups and every scoring rule."""
    low, high = old.amin(1) - _SEARCH_MARGIN, old.amax(1) + _SEARCH_MARGIN

    def propose(logit: Tensor, _: Tensor, logits: Tensor) -> Tensor:
        logits = logits.index_fill(1, new_columns(layer), DORMANT_BIAS)
        return logits.index_copy(1, column[None], logit[:, None].to(logits.dtype))

    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        with LogitTap(layer, partial(propose, middle)):
            picks = layer.router.forward(*args, **kwargs)[2]  # after the logits and the weights
        picked = (picks.reshape(len(old), -1) == column).any(1)
        low, high = torch.where(picked, low, middle), torch.where(picked, middle, high)
    return high
