"""Finds routers and experts by structure, so that no model family is listed by name."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Protocol, TypeGuard, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from moe_ft.errors import UserError

LayerSpec = str | int | Iterable[int] | None
TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_SELECTION_BIAS = re.compile(r"(e_score_correction_bias|expert_bias|balancing_biases)$")


class HoldsModel(Protocol):
    @property
    def model(self) -> nn.Module: ...


ModelLike = nn.Module | HoldsModel  # a model in any wrapper, or an MoEAdapter


class ExpertsModule(nn.Module):
    """For annotations only: what every family's experts have under transformers' shared experts interface."""

    config: PreTrainedConfig
    down_proj: Tensor
    has_gate: bool
    has_bias: bool
    has_post_expert_norm: bool
    is_concatenated: bool  # gate and up are halves of one matrix, not interleaved
    is_transposed: bool  # matrices are (experts, inputs, outputs)


@dataclass(eq=False)
class MoELayer:
    """One block of routed experts. Every `*_name` is a path from the model's root."""

    index: int  # of the decoder layer that holds the block
    decoder: nn.Module
    block: nn.Module
    router: nn.Module
    experts: ExpertsModule
    block_name: str
    router_name: str
    experts_name: str
    router_weight_name: str
    selection_bias_name: str | None
    num_experts: int
    top_k: int
    columns: Tensor | None = None  # under an overlay with plug-ins, which come last: each expert's router column

    @property
    def width(self) -> int:
        """The number of experts that the router chooses from, plug-ins included."""
        return self.num_experts if self.columns is None else len(self.columns)

    @property
    def expert_tensors(self) -> list[str]:
        return expert_tensors(self.experts)

    @property
    def expert_names(self) -> list[str]:
        return [f"{self.experts_name}.{name}" for name in self.expert_tensors]

    def tensor(self, name: str) -> Tensor:
        """The current value of one of the block's tensors, given its full name."""
        return getattr(*owner_of(self.block, name.removeprefix(f"{self.block_name}.")))

    def expert_logits(self, logits: Tensor) -> Tensor:
        """Router logits in expert order, without the extra rows that some families append."""
        return logits[:, : self.num_experts] if self.columns is None else logits[:, self.columns]


@dataclass
class LayerForward:
    """What an overlay puts in place of an experts module's `forward`. It owns the layer's description."""

    layer: MoELayer
    run: Callable[[Tensor, Tensor, Tensor], Tensor]

    def __call__(self, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        return self.run(hidden, index, weights)


def expert_tensors(experts: nn.Module) -> list[str]:
    """Attribute names of the up and down matrices, then of their biases if there are any."""
    matrices = ["gate_up_proj" if experts.has_gate else "up_proj", "down_proj"]
    return matrices + [f"{name}_bias" for name in matrices if experts.has_bias]


def owner_of(root: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return root.get_submodule(path), attribute


def named_tensors(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    return chain(module.named_parameters(prefix), module.named_buffers(prefix))


def unwrapped(model: ModelLike) -> nn.Module:
    """The module inside any DDP, compile or MoEAdapter wrapper. It may still be a PeftModel."""
    module = model if isinstance(model, nn.Module) else model.model
    for wrapper_attribute in ("module", "_orig_mod"):
        module = dict(module.named_children()).get(wrapper_attribute, module)
    return module


def stock_model(model: ModelLike) -> PreTrainedModel:
    """The transformers model inside any wrapper, PEFT's included."""
    module = unwrapped(model)
    get_base_model = getattr(module, "get_base_model", None)
    return cast(PreTrainedModel, get_base_model() if get_base_model else module)


def _is_experts(module: nn.Module) -> TypeGuard[ExpertsModule]:
    return "is_transposed" in vars(module) and "has_gate" in vars(module)


def _experts_modules(model: PreTrainedModel) -> Iterator[tuple[str, ExpertsModule]]:
    for name, module in model.named_modules():
        if type(module).__name__ == "Llama4TextMoe":
            from moe_ft.anatomy.llama4 import give_shared_interface

            give_shared_interface(module, model.config.get_text_config())
        if _is_experts(module):
            yield name, module


def has_experts(model: ModelLike) -> bool:
    return any(_experts_modules(stock_model(model)))


def find_layers(model: ModelLike) -> list[MoELayer]:
    """The model's MoE layers in order; under an overlay, the overlay's own descriptions of them."""
    model = stock_model(model)
    layers = []
    for name, module in _experts_modules(model):
        forward = module.forward
        layers.append(forward.layer if isinstance(forward, LayerForward) else _describe(model, name, module))
    if not layers or model.get_output_embeddings() is None:
        raise UserError(_refusal(model))
    return layers


def _refusal(model: PreTrainedModel) -> str:
    kind = model.config.model_type
    if model.get_output_embeddings() is None or model.config.is_encoder_decoder:
        return f"This {kind} model is not a causal language model. Load it with AutoModelForCausalLM."
    if any(re.search("expert|router", name) for name, _ in model.named_modules()):
        return (
            f"moe_ft cannot wrap this {kind} model: its MoE layers do not use transformers' shared experts interface."
        )
    return f"This {kind} model is dense, not a Mixture-of-Experts model. `moe-ft reshape upcycle` can make it one."


def _describe(model: PreTrainedModel, experts_name: str, experts: ExpertsModule) -> MoELayer:
    block_name = experts_name.replace(".base_layer", "").rpartition(".")[0]  # PEFT wraps what it adapts
    block = model.get_submodule(block_name)
    place = re.match(r".*?\.(\d+)(?=\.|$)", block_name)
    router_key = next((key for key in ("router", "gate") if key in dict(block.named_children())), None)
    if place is None or router_key is None:
        raise UserError(f"moe_ft cannot wrap this {model.config.model_type} model: {block_name} has no router.")
    router, router_name = getattr(block, router_key), f"{block_name}.{router_key}"
    while hasattr(router, "base_layer"):
        router, router_name = router.base_layer, f"{router_name}.base_layer"
    count = experts.down_proj.shape[0]
    # In a router made of several layers, the last matrix gives the logits.
    matrices = [
        name
        for name, tensor in router.named_parameters(router_name)
        if name.endswith("weight") and tensor.ndim == 2 and len(tensor) >= count
    ]
    biases = [name for name, _ in named_tensors(block, block_name) if _SELECTION_BIAS.search(name)]
    config = model.config.get_text_config()
    top_k = getattr(router, "top_k", None) or next(getattr(config, key) for key in TOP_K_KEYS if hasattr(config, key))
    return MoELayer(
        index=int(place[1]),
        decoder=model.get_submodule(place[0]),
        block=block,
        router=router,
        experts=experts,
        block_name=block_name,
        router_name=router_name,
        experts_name=experts_name,
        router_weight_name=matrices[-1],
        selection_bias_name=biases[0] if biases else None,
        num_experts=count,
        top_k=top_k,
    )


def decoder_layers(model: PreTrainedModel) -> list[tuple[str, nn.Module]]:
    """The names and modules of all decoder layers, dense ones included."""
    first = find_layers(model)[0]
    stack_name = first.block_name[: f"{first.block_name}.".index(f".{first.index}.")]
    return [(f"{stack_name}.{key}", layer) for key, layer in model.get_submodule(stack_name).named_children()]


def parse_layers(spec: LayerSpec, count: int) -> list[int]:
    """Read `all`, `3`, `0-3,20-23`, `last:4`, `first:4`, or integers (negative ones count from the end)."""
    if spec is None or spec == "all":
        return list(range(count))
    chosen: list[int] = []
    text = str(spec) if isinstance(spec, str | int) else ",".join(map(str, spec))
    for part in text.replace(" ", "").split(","):
        if match := re.fullmatch(r"(first|last):(\d+)", part):
            chosen += range(int(match[2])) if match[1] == "first" else range(count - int(match[2]), count)
        elif match := re.fullmatch(r"(\d+)-(\d+)", part):
            chosen += range(int(match[1]), int(match[2]) + 1)
        elif re.fullmatch(r"-?\d+", part):
            index = int(part)
            chosen.append(index + count if index < 0 else index)
        else:
            raise UserError(f"Cannot read the layers {spec!r}. Write them like 0-3,20-23 or last:4.")
    if not chosen or min(chosen) < 0 or max(chosen) >= count:
        raise UserError(f"The layers {spec!r} do not fit this model, whose layers are 0-{count - 1}.")
    return sorted(set(chosen))


def choose_layers(model: ModelLike, spec: LayerSpec) -> list[MoELayer]:
    model = stock_model(model)
    indices = parse_layers(spec, len(decoder_layers(model)))
    chosen = [layer for layer in find_layers(model) if layer.index in indices]
    if not chosen:
        raise UserError(f"None of the layers {spec!r} has routed experts.")
    return chosen


def linear_roles(model: PreTrainedModel, indices: Iterable[int]) -> dict[str, str]:
    """Whether each linear map of the given layers belongs to `attention`, a `shared` expert or a `dense` MLP."""
    moe = {layer.index: layer for layer in find_layers(model)}
    decoders = decoder_layers(model)
    roles = {}
    for index in indices:
        prefix, decoder = decoders[index]
        layer = moe.get(index)
        for name, module in decoder.named_modules(prefix=prefix):
            # Routers, gates and indexers choose rather than transform.
            chooses = "indexer" in name or (layer and f"{name}.".startswith(f"{layer.router_name}."))
            if type(module) is not nn.Linear or chooses or module.out_features == 1 or _is_fused(model, name):
                continue
            if re.search("attn|attention|mamba|conv", name) or (layer is None and ".mixer." in name):
                roles[f"{name}.weight"] = "attention"
            else:
                roles[f"{name}.weight"] = "shared" if layer else "dense"
    return roles


def _is_fused(model: PreTrainedModel, name: str) -> bool:
    """Mamba's kernels read these maps' weights without calling them, so LoRA there would not train on a GPU."""
    mixer, leaf = owner_of(model, name)
    return leaf == "dt_proj" or (leaf in ("out_proj", "x_proj") and "Mamba" in type(mixer).__name__)


def _embeddings(model: ModelLike) -> Tensor:
    return cast(Tensor, stock_model(model).get_input_embeddings().weight)


def vocabulary_of(model: ModelLike) -> int:
    return len(_embeddings(model))


def device_of(model: ModelLike) -> torch.device:
    return _embeddings(model).device


def dtype_of(model: ModelLike) -> torch.dtype:
    """The type that the model computes in. Frozen experts may be stored in a smaller one."""
    return _embeddings(model).dtype
