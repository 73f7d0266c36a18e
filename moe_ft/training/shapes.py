"""The sizes of a model with its overlay that decide its memory and its speed. They need no weights."""

import math
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedConfig

from moe_ft.anatomy.layers import MoELayer, decoder_layers, linear_roles, owner_of
from moe_ft.overlay.tensors import Overlay
from moe_ft.retention.lora_pairs import overlay_pairs
from moe_ft.retention.moments import SKETCH_WIDTH
from moe_ft.retention.shield import MAX_AXES, held_still

_DELTA_CHUNK = 64  # tokens, in transformers' plain gated delta rule


@dataclass(frozen=True)
class LayerValues:
    """For each token, the values of one decoder layer. They are in the model's type unless named float32."""

    kept: int  # for the backward pass
    kept_float32: int
    kept_unless_fused: int  # float32 copies of the norms' inputs
    passing: int  # beyond those, at the worst moment of a pass that runs all experts at once
    scores: int  # for each token of the example as well, where attention's scores or indices exist in full


@dataclass(frozen=True)
class Shapes:
    dense: int
    experts: int
    active: int
    trainable: int
    held: int  # of those, LoRA that the shield holds still
    damped: int  # and the A matrices that it lets learn
    copied: int  # trainable outside the experts, which the forward pass casts
    hidden: int
    vocabulary: int
    depth: int
    layers: list[LayerValues]  # from the lowest that trains
    largest_tensor: int
    cached_per_token: int  # keys and values, over all layers
    recurrent_state: int  # for each row that is generated
    attending: int  # the width of the queries, summed over layers that attend to all tokens
    heads: int  # of attention, in a layer
    moments: int  # that the shield sums
    axes: int  # that it keeps
    routers_captured: bool

    @classmethod
    def of(cls, overlay: Overlay) -> Shapes:
        base, layers, config = overlay.base, overlay.layers, overlay.base.config.get_text_config()
        stacks = {name: getattr(*owner_of(base, name)).shape.numel() for layer in layers for name in layer.expert_names}
        dense = [tensor.numel() for name, tensor in base.named_parameters() if name not in stacks]
        trained = [name for _, name, tensor in overlay.items() if tensor.requires_grad]
        decoders = decoder_layers(base)
        maps = {name: getattr(*owner_of(base, name)).shape for name in linear_roles(base, range(len(decoders)))}
        is_trained = [any(name.startswith(f"{prefix}.") for name in trained) for prefix, _ in decoders]
        lowest = is_trained.index(True) if any(is_trained) else 0
        by_index, experts, widths = {layer.index: layer for layer in layers}, sum(stacks.values()), _shielded(overlay)
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(is_trained)
        attention = [own for own, kind in zip(config.per_layer_config, kinds, strict=False) if "linear" not in kind]
        pairs = list(overlay_pairs(overlay))
        held = {pair.name: pair for pair in held_still(pairs, [pair.name for pair in pairs if pair.reader])}
        return cls(
            dense=sum(dense),
            experts=experts,
            active=sum(dense) + experts * layers[-1].top_k // layers[-1].num_experts,
            trainable=sum(tensor.numel() for _, _, tensor in overlay.items() if tensor.requires_grad),
            held=sum(pair.a.numel() + pair.b.numel() for pair in held.values()),
            damped=sum(pair.a.numel() for pair in pairs if pair.reader and pair.name not in held),
            copied=sum(tensor.numel() for piece, _, tensor in overlay.items() if piece == "copy"),
            hidden=config.hidden_size,
            vocabulary=len(base.get_output_embeddings().weight),
            depth=len(is_trained),
            layers=[
                _layer_values(config, *decoders[index], maps, by_index.get(index))
                for index in range(lowest, len(decoders))
            ],
            largest_tensor=max(*stacks.values(), *dense),
            cached_per_token=sum(2 * _key_heads(own) * _head_size(own) for own in attention),
            recurrent_state=sum(_delta_state(module) for module in base.modules()),
            attending=kinds.count("full_attention")
            * sum(o.num_attention_heads * _head_size(o) for o in attention[-1:]),
            heads=max((own.num_attention_heads for own in attention), default=0),
            moments=sum(width * min(width, SKETCH_WIDTH) for width in widths),
            axes=sum(width * min(width // 2, MAX_AXES) for width in widths),
            routers_captured=overlay.config.new_experts > 0,
        )


def _head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _key_heads(config: PreTrainedConfig) -> int:
    return getattr(config, "num_key_value_heads", None) or config.num_attention_heads


def _delta_sizes(module: nn.Module) -> list[int]:
    """A gated delta rule's heads, and the sizes of its keys and values. Zeros for any other module."""
    return [vars(module).get(name, 0) for name in ("num_v_heads", "head_k_dim", "head_v_dim")]


def _delta_state(module: nn.Module) -> int:
    return math.prod(_delta_sizes(module))


def _shielded(overlay: Overlay) -> list[int]:
    """The width of each distinct input of LoRA. Maps of one module that are equally wide read one tensor."""
    down_projections, inputs = {layer.expert_names[1] for layer in overlay.layers}, set()
    for name, a in overlay.of_piece("lora_a").items():
        module, _, leaf = name.removesuffix(".weight").rpartition(".")
        if name not in down_projections:
            inputs.add((module, leaf.startswith(("o_", "out_", "down_")), a.shape[-1]))
    return [width for *_, width in inputs]


def _layer_values(
    config: PreTrainedConfig, prefix: str, decoder: nn.Module, maps: dict[str, torch.Size], moe: MoELayer | None
) -> LayerValues:
    hidden, sizes = config.hidden_size, [size for name, size in maps.items() if name.startswith(f"{prefix}.")]
    # A map that leaves the residual stream keeps its output, and one that returns to it keeps its input.
    kept = 4 * hidden + sum(inputs if outputs == hidden else outputs for outputs, inputs in sizes)
    normed = _normed_queries_and_keys(decoder)
    kept, kept_float32, passing = kept + normed, 0, 4 * hidden
    if moe:
        up = getattr(moe.experts, moe.expert_tensors[0]).shape[2 if moe.experts.is_transposed else 1]
        kept, kept_float32 = kept + moe.top_k * up, moe.num_experts + 12 * moe.top_k
        passing += moe.top_k * max(2 * up, up + hidden)
    for module in decoder.modules():
        if state := _delta_state(module):  # without flash-linear-attention, which keeps far less
            heads, keys, values = _delta_sizes(module)
            kept_float32 += heads * (10 * keys + 7 * values + 5 * _DELTA_CHUNK) + state // _DELTA_CHUNK
    has_indexer = any("indexer" in name for name, _ in decoder.named_modules())
    scores = 4 * config.per_layer_config[-1].num_attention_heads if has_indexer else 0
    return LayerValues(kept, kept_float32, 2 * hidden + normed, passing, scores)


def _normed_queries_and_keys(decoder: nn.Module) -> int:
    parts = dict((getattr(decoder, "self_attn", None) or decoder).named_children())
    return sum(parts[f"{kind}_proj"].out_features for kind in "qk" if {f"{kind}_norm", f"{kind}_proj"} <= set(parts))
