"""What each layer's router and experts see on some text."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from moe_ft.anatomy.layers import ModelLike, MoELayer, find_layers
from moe_ft.engine.experts import run_experts
from moe_ft.engine.runner import Runner
from moe_ft.example import Example
from moe_ft.routing.capture import CAPTURE_BYTES, Reservoir
from moe_ft.routing.tap import tap_router
from moe_ft.routing.usage import watch_routing


@dataclass
class Observed:
    layer: MoELayer
    features: Tensor  # (tokens, hidden) into the router
    hidden: Tensor  # (tokens, hidden) into the experts
    picks: Tensor  # (tokens, top_k)
    weights: Tensor

    def gates(self) -> Tensor:
        """(tokens, experts), zero where an expert was not picked."""
        return torch.zeros(len(self.picks), self.layer.num_experts).scatter_add_(1, self.picks, self.weights.float())

    @torch.no_grad()
    def output(self, expert: int, tokens: Tensor) -> Tensor:
        """One expert's unweighted output."""
        layer = self.layer
        tensors = [getattr(layer.experts, name) for name in layer.expert_tensors]
        hidden = self.hidden[tokens].to(tensors[0].device, torch.float32)
        picks = torch.full((len(hidden), 1), expert, device=hidden.device)
        weights = torch.ones_like(picks, dtype=torch.float32)
        return run_experts(layer.experts, tensors, hidden, picks, weights, members=range(layer.num_experts)).cpu()


def observe(model: ModelLike, examples: Sequence[Example]) -> list[Observed]:
    runner, layers = Runner(model), find_layers(model)
    width = layers[0].tensor(layers[0].router_weight_name).shape[1]
    tokens = sum(int((batch.uses > 0).sum()) for batch in runner.batches(examples))
    stores = {
        layer: [Reservoir(CAPTURE_BYTES // (2 * width * len(layers)), tokens) for _ in range(4)] for layer in layers
    }
    features: dict[MoELayer, Tensor] = {}

    def remember(layer: MoELayer, inputs: Tensor, logits: Tensor) -> Tensor:
        features[layer] = inputs
        return logits

    with ExitStack() as stack, watch_routing(layers, keep_inputs=True) as latest:
        for layer in layers:
            tap_router(stack, layer, partial(remember, layer))
        for batch, _, _ in runner.sweep(examples, "Reading the data"):
            for layer in layers:
                hidden, picks, weights = latest[layer.index]
                values = features[layer].bfloat16(), hidden.bfloat16(), picks, weights
                for store, value in zip(stores[layer], values, strict=True):
                    store.add(value[batch.uses > 0])
    return [Observed(layer, *(store.pop() for store in stores[layer])) for layer in layers]
