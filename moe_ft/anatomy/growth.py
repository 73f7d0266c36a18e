"""What changes when a model gets another number of experts, found by comparing two weightless models."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from moe_ft import compat
from moe_ft.anatomy.classes import weightless_model
from moe_ft.anatomy.layers import MoELayer, decoder_layers, find_layers, named_tensors
from moe_ft.errors import UserError

DORMANT_BIAS = -1e4
_COUNT_KEYS = ("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts")


def stock_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy of a live model's config, without the kernels that moe_ft chose for it."""
    config = copy.deepcopy(config)
    compat.set_attention_implementation(config, None)
    compat.set_experts_implementation(config, None)
    vars(config).pop("distributed_config", None)
    return config


def expert_groups(config: PreTrainedConfig) -> int:
    config = config.get_text_config()
    if getattr(config, "topk_method", None) == "greedy":
        return 1
    return getattr(config, "n_group", None) or getattr(config, "num_expert_group", None) or 1


@dataclass(frozen=True)
class Growth:
    old_count: int
    new_count: int
    groups: int
    count_keys: list[str]  # config keys that hold the count
    axes: dict[str, int]  # tensor name -> its expert axis
    counts: dict[
        str, int | PreTrainedConfig
    ]  # name of an attribute that holds the count -> its value in the resized model

    @property
    def order(self) -> list[int]:
        """For each place in the grown model, the expert that sits there. New experts end each group."""
        old_per_group = self.old_count // self.groups
        new_per_group = (self.new_count - self.old_count) // self.groups
        order: list[int] = []
        for group in range(self.groups):
            first_old, first_new = group * old_per_group, self.old_count + group * new_per_group
            order += range(first_old, first_old + old_per_group)
            order += range(first_new, first_new + new_per_group)
        return order

    def grow(self, name: str, old: Tensor, new: Tensor) -> Tensor:
        """Insert the new experts' slices. Rows that follow the experts in a router stay last."""
        axis = self.axes[name]
        experts, extra = old.split([self.old_count, old.shape[axis] - self.old_count], axis)
        pairs = zip(experts.chunk(self.groups, axis), new.to(old.dtype).chunk(self.groups, axis), strict=True)
        return torch.cat([*(part for pair in pairs for part in pair), extra], axis)

    def config(self, config: PreTrainedConfig) -> PreTrainedConfig:
        return _with_count(config, self.count_keys, self.new_count)

    def weightless(self, like: PreTrainedModel) -> PreTrainedModel:
        return weightless_model(self.config(like.config), type(like))


def _with_count(config: PreTrainedConfig, keys: list[str], count: int) -> PreTrainedConfig:
    config = stock_config(config)
    for key in keys:
        setattr(config.get_text_config(), key, count)
    return config


def plan_growth(model: PreTrainedModel, change: int) -> Growth:
    """Plan for `change` more experts in every layer; a negative number plans for fewer."""
    config = model.config
    before = weightless_model(stock_config(config), type(model))
    layers = find_layers(before)
    count, groups = layers[0].num_experts, expert_groups(config)
    if change % groups:
        raise UserError(
            f"This model routes within {groups} groups of experts, so their number must change by a multiple of "
            f"{groups}, not by {abs(change)}."
        )
    keys = [key for key in _COUNT_KEYS if vars(config.get_text_config()).get(key) == count]
    after = weightless_model(_with_count(config, keys, count + change), type(model))
    if any(layer.num_experts != count + change for layer in find_layers(after)):
        raise UserError(f"The config of {config.model_type} cannot express {count + change} experts in every layer.")
    shapes = {name: tensor.shape for name, tensor in named_tensors(before)}
    axes = {
        name: axis
        for name, tensor in named_tensors(after)
        for axis, size in enumerate(tensor.shape)
        if size != shapes[name][axis]
    }
    experts = {layer.experts_name for layer in layers}
    counts: dict[str, int | PreTrainedConfig] = {
        f"{name}.{key}": value
        for prefix, decoder in decoder_layers(after)
        for name, module in decoder.named_modules(prefix=prefix)
        for key, value in vars(module).items()
        if type(value) is int and value != getattr(before.get_submodule(name), key) and name not in experts
    }
    routers = {layer.router_name: after.get_submodule(layer.router_name) for layer in layers}
    counts |= {f"{name}.config": vars(router)["config"] for name, router in routers.items() if "config" in vars(router)}
    return Growth(count, count + change, groups, keys, axes, counts)


def is_bias(name: str) -> bool:
    return "bias" in name.rpartition(".")[2]


def inner_width(layer: MoELayer) -> int:
    return layer.experts.down_proj.shape[1 if layer.experts.is_transposed else 2]


def cut_experts(stack: Tensor, axis: int, halves: int, factor: int) -> Tensor:
    """Each expert becomes `factor` with a part of its neurons. Along `axis`, these come in `halves`: gate, then up."""
    neurons = stack.movedim(axis, 1)
    parts = neurons.unflatten(1, (halves, factor, -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1)
    return parts.movedim(1, axis).contiguous()


def split_gain(layer: MoELayer, config: PreTrainedConfig, factor: int) -> int:
    """The parts of a cut expert share its weight, except under a sigmoid that is not renormalised."""
    is_renormalised = getattr(config.get_text_config(), "norm_topk_prob", True) is not False
    return 1 if layer.selection_bias_name and not is_renormalised else factor
