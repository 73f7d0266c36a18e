"""Turns a dense model's MLPs into copies as experts, which keeps its predictions whatever the router picks."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields
from functools import partial

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING

from moe_ft.anatomy.layers import LayerSpec, MoELayer, find_layers, has_experts, parse_layers
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.files import PathLike
from moe_ft.reshape.job import DEFAULT_TOKENS, Figures, Job, Sources
from moe_ft.routing.capture import CAPTURE_BYTES, Reservoir, real_tokens
from moe_ft.routing.fitting import least_squares
from moe_ft.storage.repository import ConfigJson
from moe_ft.storage.writer import edited_config

_TARGETS = {
    "llama": "mixtral",
    "mistral": "mixtral",
    "qwen2": "qwen2_moe",
    "qwen3": "qwen3_moe",
    "granite": "granitemoe",
}
_IDLE_SHARED_WIDTH = 32  # qwen2_moe must have a shared expert
_GROUP_LOGIT = 3.0
_ROW_NOISE = 0.3  # in logits, for inputs of unit size: enough for the copies to get different tokens


def upcycle(
    model: PathLike,
    to: PathLike,
    experts: int = 8,
    top_k: int = 2,
    layers: LayerSpec = None,
    grouped: bool = False,
    data: Sources = None,
    tokens: int = DEFAULT_TOKENS,
) -> Figures:
    """With `grouped`, each source in `data` gets a group of experts, and a token picks a group before its experts.

    A model that was upcycled in some layers can follow in others, with the experts and top-k that it has.
    """
    job = Job(model, to, data, tokens)
    count = job.text_config.num_hidden_layers
    chosen = parse_layers(layers, count)
    if has_experts(job.source.model):
        config = _continued(job, chosen)
    else:
        groups = len(job.domains) if grouped else 1
        if grouped and (groups < 2 or experts % groups or experts // groups < max(top_k, 2)):
            raise UserError(
                "--grouped needs two or more --data sources, with equal groups of --top_k (and 2) or more experts."
            )
        if not 1 <= top_k < experts:
            raise UserError(f"--top_k must be at least 1 and below --experts, not {top_k} of {experts}.")
        config = _moe_config(job, experts, top_k, [index for index in range(count) if index not in chosen], groups)
    target = job.target(config)
    new = [layer for layer in find_layers(target) if layer.experts_name + ".down_proj" not in job.source.groups]
    group_rows = _group_rows(job, [layer.index for layer in new]) if grouped and "n_group" in config else {}
    edits: dict[str, Callable[[], Tensor]] = {
        name: partial(_start, job, layer, name, target.state_dict()[name].shape, group_rows.get(layer.index))
        for name in job.changed_shapes(target)
        for layer in new
        if name.startswith(f"{layer.block_name}.")
    }
    dropped = set(job.source.groups) - set(target.state_dict())
    if lost := [name for name in dropped if not name.endswith("_proj.weight")]:
        raise UserError(f"{config['model_type']} has no place for {lost[0]}.")
    return job.finish(config, edits, same_function=True, dropped=dropped)


def _continued(job: Job, chosen: list[int]) -> ConfigJson:
    dense = getattr(job.text_config, "mlp_only_layers", None) or []
    if not set(dense) & set(chosen) or not job.text_config.norm_topk_prob:
        raise UserError("This is already an MoE, with no dense layer among those chosen that can become one.")
    return edited_config(job.source, {"mlp_only_layers": [index for index in dense if index not in chosen]})


def _moe_config(job: Job, experts: int, top_k: int, dense: list[int], groups: int) -> ConfigJson:
    if job.family not in _TARGETS:
        raise UserError(f"upcycle takes {', '.join(_TARGETS)} models, not {job.family}.")
    family = _TARGETS[job.family]
    if groups > 1:
        family = "glm4_moe"
    elif dense and family == "mixtral":  # which has no dense layers
        family = "qwen2_moe"
    source = job.text_config.to_dict()
    if job.family == "granite" and (dense or groups > 1):
        raise UserError(
            "granitemoe has neither dense layers nor groups, and no other family has Granite's multipliers."
        )
    if source.get("sliding_window") and family != "mixtral":
        raise UserError(f"{family} cannot express this model's sliding window.")
    if groups > 1 and dense != list(range(len(dense))):
        raise UserError("With groups, the dense layers must be the first ones. Use --layers last:N.")
    biased = "model.layers.0.self_attn.q_proj.bias" in job.source.groups
    source |= {
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), experts),
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": source["intermediate_size"],
        "shared_expert_intermediate_size": min(_IDLE_SHARED_WIDTH, source["intermediate_size"]),
        "norm_topk_prob": True,
        "mlp_only_layers": dense,
        "qkv_bias": biased,
        "attention_bias": biased,
        "first_k_dense_replace": len(dense),
        "n_group": groups,
        "topk_group": 1,
        "use_qk_norm": job.family == "qwen3",
    }
    kind = CONFIG_MAPPING[family]
    known = {item.name for item in fields(kind)} | {"head_dim", "dtype"}
    settings = {key: value for key, value in source.items() if key in known and key != "architectures"}
    if groups > 1:
        settings |= {"partial_rotary_factor": 1.0, "num_mtp_layers": 0}
    config = json.loads(kind(**settings).to_json_string())
    return config | {"architectures": [type(job.target(config)).__name__]}


def _start(job: Job, layer: MoELayer, name: str, shape: torch.Size, group_rows: Tensor | None) -> Tensor:
    def dense(part: str) -> Tensor:
        return job.source.read(f"model.layers.{layer.index}.mlp.{part}_proj.weight")

    if name == layer.expert_names[0]:
        return torch.cat([dense("gate"), dense("up")]).repeat(shape[0], 1, 1)
    if name == layer.expert_names[1]:
        return dense("down").repeat(shape[0], 1, 1)
    if name == layer.selection_bias_name:
        return torch.zeros(shape)
    if name == layer.router_weight_name:
        scale = job.source.read(f"model.layers.{layer.index}.post_attention_layernorm.weight")
        rows = (
            torch.randn(shape, generator=torch.Generator().manual_seed(layer.index)) * _ROW_NOISE / scale.float().norm()
        )
        if group_rows is not None:
            rows += group_rows.repeat_interleave(len(rows) // len(group_rows), 0)
        return rows.to(scale.dtype)
    # A shared expert that the family requires: it reads like the dense MLP, and writes nothing.
    part = name.split(".")[-2].removesuffix("_proj")
    return dense(part)[: shape[0]].clone() if part in ("gate", "up") else dense("down").new_zeros(shape)


def _group_rows(job: Job, indices: list[int]) -> dict[int, Tensor]:
    """For each layer, a row for each domain that is high on its tokens and low on the others'."""
    runner, seen = Runner(job.model), {index: list[Tensor]() for index in indices}
    capacity = CAPTURE_BYTES // (2 * job.text_config.hidden_size * len(indices) * len(job.domains))

    def record(store: Reservoir, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        store.add(args[0].flatten(0, 1)[real_tokens()].bfloat16())

    for examples in job.domains:
        stores = {index: Reservoir(capacity, sum(map(len, examples))) for index in indices}
        with ExitStack() as stack:
            for index, store in stores.items():
                mlp = job.model.get_submodule(f"model.layers.{index}.mlp")
                stack.enter_context(mlp.register_forward_pre_hook(partial(record, store)))
            runner.run(examples, "Reading a domain")
        for index, store in stores.items():
            seen[index].append(store.pop())
    rows = {}
    for index, parts in seen.items():
        domain = torch.eye(len(parts)).repeat_interleave(torch.tensor([len(part) for part in parts]), 0)
        rows[index] = least_squares(torch.cat(parts).float(), _GROUP_LOGIT * (domain - 1 / len(parts)))
    return rows
