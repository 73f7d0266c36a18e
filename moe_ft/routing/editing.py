"""Finds the tensor to change, in a model with an overlay or without one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_ft.anatomy.layers import LayerSpec, ModelLike, MoELayer, choose_layers, owner_of, stock_model
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.example import Example
from moe_ft.overlay.model import overlay_model_of
from moe_ft.routing.usage import watch_routing


def find_live_tensor(model: ModelLike, name: str) -> Tensor | None:
    """The overlay's copy of a tensor (None if it has none), or a plain model's own."""
    wrapped = overlay_model_of(model)
    return wrapped.overlay.get("copy", name) if wrapped else getattr(*owner_of(stock_model(model), name))


def live_tensor(model: ModelLike, name: str) -> Tensor:
    tensor = find_live_tensor(model, name)
    assert tensor is not None, f"the overlay has no copy of {name}"
    return tensor


def trainable_router_tensors(model: ModelLike, layer: MoELayer) -> list[Tensor]:
    """The tensors that score the old experts."""
    tensors = (find_live_tensor(model, name) for name, _ in layer.router.named_parameters(layer.router_name))
    return [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]


def require_trainable_routers(model: ModelLike, layers: Sequence[MoELayer], what: str) -> None:
    wrapped = overlay_model_of(model)
    plugin_layers = wrapped.overlay.config.plugin_layers if wrapped else []
    if not any(trainable_router_tensors(model, layer) or layer.index in plugin_layers for layer in layers):
        raise UserError(f"{what} needs routers that train. Pass --router train, or call unfreeze_routers().")


def selection_biases(model: ModelLike, layers: LayerSpec) -> list[str]:
    names = [layer.selection_bias_name for layer in choose_layers(model, layers) if layer.selection_bias_name]
    if not names:
        raise UserError("This family's routers have no selection bias to update. Use --balance switch, kl or dynamic.")
    return names


def make_editable(model: ModelLike, layers: LayerSpec) -> None:
    """Give an overlay its own copies of the selection biases."""
    names = selection_biases(model, layers)
    wrapped = overlay_model_of(model)
    if wrapped and (missing := [name for name in names if name not in wrapped.overlay.config.copies]):
        wrapped.overlay.config.copies += missing
        wrapped.rebuild()


def has_constant_weights(model: ModelLike, layer: MoELayer) -> bool:
    """True for top-1 routing with renormalised weights, where the task loss gives the router no gradient."""
    if layer.top_k > 1:
        return False
    runner = Runner(model)
    with runner.inference(), watch_routing([layer]) as latest:
        runner.forward(runner.batch([Example.of(range(1, 9))]))
    weights = latest[layer.index].weights
    return bool(torch.allclose(weights, weights[:1]))
