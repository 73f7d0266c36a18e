"""Folds an overlay into base tensors, one at a time."""

from collections.abc import Iterable, Iterator

import torch
from accelerate import init_empty_weights
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from moe_ft import compat
from moe_ft.anatomy.classes import ModelClass, build_model
from moe_ft.anatomy.growth import stock_config
from moe_ft.anatomy.layers import device_of, dtype_of
from moe_ft.overlay.tensors import Overlay
from moe_ft.ranks import whole


def changed_names(overlay: Overlay) -> set[str]:
    return {name for _, name, _ in overlay.items()} | set(overlay.growth.axes if overlay.growth else ())


@torch.no_grad()
def fold(overlay: Overlay, name: str, tensor: Tensor) -> Tensor:
    """The stock tensor that computes what `tensor` and the overlay do. Sums are in float32 and rounded once."""
    config, growth = overlay.config, overlay.growth

    def piece(kind: str) -> Tensor | None:
        value = overlay.get(kind, name)
        return None if value is None else whole(value).to(tensor.device)

    copy, a, b, selected, new = map(piece, ("copy", "lora_a", "lora_b", "selected", "plugin"))
    layer = next((layer for layer in overlay.layers if name in layer.expert_names), None)
    scale = config.lora_alpha / config.lora_rank if config.lora_rank else 0.0
    if layer is None:
        result = tensor if copy is None else copy
        if a is not None and b is not None:
            result = result.float() + scale * b @ a
        result = result.to(tensor.dtype, copy=True)
    else:
        result = tensor.clone()
        if a is not None and b is not None:
            for place, expert in enumerate(config.lora_experts[layer.index]):
                update = scale * b[place] @ a[place]
                result[expert] = result[expert].float() + (update.T if layer.experts.is_transposed else update)
        if selected is not None:
            result[config.selected_experts[layer.index]] = selected.to(tensor.dtype)
    if growth and name in growth.axes:
        if new is None:  # this layer's new experts are empty and dormant
            new = result.new_zeros(config.new_experts, *result.shape[1:])
        result = growth.grow(name, result, new)
    return result


def unfilled_model(config: PreTrainedConfig, kind: ModelClass, dtype: torch.dtype) -> PreTrainedModel:
    """A model whose parameters have no memory yet, and whose computed buffers are ready."""
    with init_empty_weights(include_buffers=False):
        return build_model(config, kind, dtype=dtype)


def folded_state(overlay: Overlay, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """The merged model's tensors of these names, one at a time. Unchanged ones are the base's own."""
    changed, base = changed_names(overlay), overlay.base
    expert_names = {name for layer in overlay.layers for name in layer.expert_names}
    for name in names:
        source = base.all_tied_weights_keys.get(name, name)
        tensor = overlay.base_tensor(source)
        if name in expert_names:
            tensor = tensor.to(dtype_of(base))
        yield name, fold(overlay, source, tensor) if source in changed else tensor


def merged_model(overlay: Overlay) -> PreTrainedModel:
    """A stock model with the overlay folded in. It shares unchanged tensors with the base, which stays as it is."""
    base = overlay.base
    config = overlay.growth.config(base.config) if overlay.growth else stock_config(base.config)
    merged = unfilled_model(config, type(base), dtype_of(base))
    state = dict(folded_state(overlay, merged.state_dict()))
    merged.load_state_dict(state, assign=True)
    merged.tie_weights()
    merged.generation_config = base.generation_config
    compat.set_weight_conversions(merged, compat.weight_conversions(base, None))
    return merged.to(device_of(base)).eval()
