"""A model's low-rank updates, whether an overlay or PEFT holds them."""

from collections.abc import Iterator
from dataclasses import dataclass

from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor, nn

from moe_ft.anatomy.layers import ModelLike, owner_of, stock_model
from moe_ft.overlay.model import overlay_model_of
from moe_ft.overlay.tensors import Overlay


@dataclass(frozen=True)
class LoraPair:
    """The update B A of one weight. The last axis of `a` is the input's."""

    name: str
    a: Tensor
    b: Tensor
    rank: int
    reader: nn.Module | None  # gets A's input as its first argument; None where each expert has an input of its own


def lora_pairs(model: ModelLike) -> list[LoraPair]:
    wrapped = overlay_model_of(model)
    return list(overlay_pairs(wrapped.overlay) if wrapped else _of_peft(stock_model(model)))


def overlay_pairs(overlay: Overlay) -> Iterator[LoraPair]:
    down_projections = {layer.expert_names[1] for layer in overlay.layers}
    for name, a in overlay.of_piece("lora_a").items():
        reader = None if name in down_projections else owner_of(overlay.base, name)[0]
        yield LoraPair(name, a, overlay.tensor("lora_b", name), overlay.config.lora_rank, reader)


def _of_peft(model: nn.Module) -> Iterator[LoraPair]:
    for name, layer in model.named_modules():
        adapters = layer.active_adapters if isinstance(layer, LoraLayer) else ()
        for adapter in (adapter for adapter in adapters if adapter in layer.lora_A):
            a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
            weight = layer.parameter_name if isinstance(layer, ParamWrapper) else "weight"
            if a.requires_grad and a.ndim == 2:
                reader = None if weight == "down_proj" else layer
                yield LoraPair(f"{name}.{weight}:{adapter}", a, b, layer.r[adapter], reader)
