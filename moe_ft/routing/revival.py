"""Restarts an expert from a busy one."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from moe_ft import ranks
from moe_ft.anatomy.layers import ModelLike, MoELayer
from moe_ft.overlay.model import overlay_model_of
from moe_ft.routing.editing import find_live_tensor, live_tensor, trainable_router_tensors

_ROW_NOISE = 0.1  # relative to the donor's row: enough for the two to split its tokens


def _trained_experts(model: ModelLike, layer: MoELayer) -> list[int]:
    wrapped = overlay_model_of(model)
    if wrapped:
        return wrapped.overlay.config.selected_experts.get(layer.index, [])
    return list(range(layer.num_experts)) if layer.experts.down_proj.requires_grad else []


def can_revive(model: ModelLike, layer: MoELayer, with_weights: bool) -> bool:
    return bool(trainable_router_tensors(model, layer)) and (not with_weights or bool(_trained_experts(model, layer)))


@torch.no_grad()
def revive(
    model: ModelLike,
    optimizer: Optimizer,
    layer: MoELayer,
    expert: int,
    donor: int,
    with_weights: bool,
    noise: torch.Generator,
) -> bool:
    """False if this expert's tensors do not train, and so cannot change."""
    trained = _trained_experts(model, layer)
    if not can_revive(model, layer, with_weights) or (with_weights and expert not in trained):
        return False
    row = ranks.whole(live_tensor(model, layer.router_weight_name))[donor]
    row = row + _ROW_NOISE * row.std() * torch.randn(row.shape, generator=noise).to(row)
    _overwrite(optimizer, live_tensor(model, layer.router_weight_name), expert, row)
    logit_biases = [name for name, _ in layer.router.named_parameters(layer.router_name) if name.endswith(".bias")]
    for name in filter(None, [layer.selection_bias_name, *logit_biases]):
        if (bias := find_live_tensor(model, name)) is not None:
            bias[..., expert] = bias[..., donor]
    if not with_weights:
        return True
    wrapped = overlay_model_of(model)
    for name in layer.expert_names:
        stack = wrapped.overlay.tensor("selected", name) if wrapped else live_tensor(model, name)
        if wrapped and donor not in trained:
            source = wrapped.overlay.base_tensor(name)[donor]
        else:
            source = ranks.whole(stack)[trained.index(donor)]
        _overwrite(optimizer, stack, trained.index(expert), source)
    return True


def _overwrite(optimizer: Optimizer, tensor: Tensor, place: int, value: Tensor) -> None:
    """Set one slice, and clear the momentum that belonged to its old value."""
    state = optimizer.state.get(tensor, {})
    moments = [entry for entry in state.values() if isinstance(entry, Tensor) and entry.shape == tensor.shape]
    for target in (tensor, *moments):
        whole = ranks.whole(target)
        whole[place] = value if target is tensor else 0
        ranks.assign(target, whole)
