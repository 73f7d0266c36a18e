"""The base of callbacks that watch or steer routing in training passes."""

from functools import partial

import torch
from torch import Tensor, nn

from moe_ft.anatomy.layers import LayerSpec, MoELayer, choose_layers, stock_model
from moe_ft.callbacks.base import MoECallback
from moe_ft.engine.batch import Batch
from moe_ft.engine.state import batch_if_any


class RoutedCallback(MoECallback):
    """Subclasses override `routed`. Evaluation and generation are left alone."""

    layer_spec: LayerSpec = None
    only_watches = False  # True if it changes nothing, so that replay may share a pass with the training data
    per_token = False  # True if copies of a token may be treated differently, which rules out shared prefixes

    def routed(self, place: int, layer: MoELayer, picks: Tensor, weights: Tensor) -> Tensor | None:
        """See one layer's routing, and optionally return other weights. Zero weight skips an expert."""
        return None

    def start(self) -> None:
        self.layers = choose_layers(self.model, self.layer_spec)
        self.active = False
        self.counting = False  # False while activation checkpointing repeats a layer
        self._base = stock_model(self.model)
        self._uses: Tensor | None = None
        self.batch: Batch | None = None  # the running pass, if moe_ft laid it out
        # SFTTrainer calls the backbone directly, so that is where a pass begins.
        backbone = self._base.base_model
        self.hooks.enter_context(backbone.register_forward_pre_hook(self._begin_pass, with_kwargs=True))
        self.hooks.enter_context(backbone.register_forward_hook(self.end_pass, always_call=True))
        for place, layer in enumerate(self.layers):
            self.hooks.enter_context(layer.experts.register_forward_pre_hook(partial(self._on_routing, place, layer)))

    def _begin_pass(self, backbone: nn.Module, _: object, kwargs: dict[str, object]) -> None:
        generating = not torch.is_grad_enabled()
        self.active = self.counting = backbone.training and not generating
        batch = batch_if_any()
        mask = kwargs.get("attention_mask")
        if batch:
            self._uses = batch.uses
        elif isinstance(mask, Tensor) and mask.ndim == 2:
            self._uses = mask.flatten()
        else:
            self._uses = None
        self.batch = batch

    def end_pass(self, *_: object) -> None:
        self.counting = False

    def _on_routing(
        self, place: int, layer: MoELayer, _: object, args: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...] | None:
        if not self.active:
            return None
        hidden, picks, weights = args
        changed = self.routed(place, layer, picks, weights)
        return None if changed is None else (hidden, picks, changed)

    def uses(self, like: Tensor) -> Tensor:
        """How many real tokens each row of `like` stands for: 0 for padding, more in a shared prefix."""
        return torch.ones(len(like), device=like.device) if self._uses is None else self._uses.to(like.device).float()

    def zeros(self) -> Tensor:
        return torch.zeros(len(self.layers), self.layers[0].width, device=self.device)
