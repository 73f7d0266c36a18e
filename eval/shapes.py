"""Models' shapes, for runs that need no real weights."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from moe_ft.anatomy.layers import find_layers
from moe_ft.storage import stacks

_QWEN3 = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
_SMALL = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 8192}
_TINY = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 300,
}
# Each has its family, its layers, how its experts are published, and what differs from its family's defaults.
SHAPES: dict[str, tuple[str, int, str | None, dict[str, Any]]] = {
    "qwen3-30b": ("qwen3_moe", 48, None, _QWEN3 | {"num_local_experts": 128, "norm_topk_prob": True}),
    "gpt-oss-20b": ("gpt_oss", 24, "mxfp4", {"num_local_experts": 32}),
    "qwen3.5-35b": ("qwen3_5_moe_text", 40, None, {}),
    "8-large": ("mixtral", 2, None, _SMALL | {"intermediate_size": 3584}),
    "128-small": ("qwen3_moe", 2, None, _SMALL | {"moe_intermediate_size": 256, "num_local_experts": 128}),
    "tiny": ("mixtral", 2, None, _TINY | {"num_local_experts": 4}),
}
PUBLISHED = "qwen3-30b", "gpt-oss-20b", "qwen3.5-35b"


def config_of(shape: str, layers: int | None = None) -> PreTrainedConfig:
    family, own_layers, _, sizes = SHAPES[shape]
    return AutoConfig.for_model(family, num_hidden_layers=layers or own_layers, dtype="bfloat16", **sizes)


def random_model(shape: str, layers: int | None, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    with device:
        return AutoModelForCausalLM.from_config(config_of(shape, layers), dtype=dtype)


def quantised_like(model: PreTrainedModel, scheme: str | None) -> None:
    """Replace the experts with random ones in `mxfp4` or `nf4`."""
    for layer in find_layers(model) if scheme else ():
        for name in layer.expert_tensors[:2]:
            dense, is_transposed = getattr(layer.experts, name), layer.experts.is_transposed
            count, outputs, inputs = (dense.mT if is_transposed else dense).shape
            codes = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8, device=dense.device)
            if scheme == "mxfp4":
                parts = codes.new_full(codes.shape[:3], 119), stacks.expand_mxfp4, stacks.MXFP4
            else:
                scales = dense.new_full((count, outputs * inputs // stacks.NF4_BLOCK), 0.05, dtype=torch.float32)
                parts = scales, stacks.expand_nf4, stacks.nf4_coding()
            stack = stacks.QuantizedStack(codes, *parts, dense.shape, is_transposed)
            stack.sample = torch.zeros(1, dtype=torch.bfloat16)
            delattr(layer.experts, name)
            setattr(layer.experts, name, stack)
