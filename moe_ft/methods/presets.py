"""Methods are presets over the overlay's pieces. Each function here adds one to an overlay's config."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from moe_ft.anatomy.classes import text_names
from moe_ft.anatomy.growth import expert_groups, plan_growth
from moe_ft.anatomy.layers import LayerSpec, MoELayer, choose_layers, decoder_layers, linear_roles, parse_layers
from moe_ft.errors import UserError
from moe_ft.overlay.tensors import Overlay
from moe_ft.routing.usage import shares

_SERVED_MULTIPLE = 4
LORA_TARGETS = ("attention", "shared", "experts", "dense")
DEFAULT_LORA_TARGETS = ("attention", "shared", "experts")
ExpertChoice = Mapping[int, Sequence[int]]


def top_experts(layers: Sequence[MoELayer], scores: Tensor, top_p: float) -> dict[int, list[int]]:
    """In each layer, the fewest experts whose share of `scores` (layers, experts) reaches `top_p`."""
    if not 0 < top_p <= 1:
        raise UserError(f"top_p must be above 0 and at most 1, not {top_p}.")
    chosen = {}
    for layer, row in zip(layers, scores, strict=True):
        ordered, experts = shares(row[: layer.num_experts]).sort(descending=True, stable=True)
        falls_short = ordered.cumsum(0) < top_p - 1e-6
        needed = int(falls_short.sum()) + 1
        chosen[layer.index] = sorted(experts[:needed].tolist())
    return chosen


def _checked(overlay: Overlay, experts: ExpertChoice, layers: LayerSpec) -> dict[int, list[int]]:
    counts = {layer.index: layer.num_experts for layer in overlay.layers}
    for index, ids in experts.items():
        if index not in counts:
            raise UserError(f"Layer {index} has no routed experts.")
        if not all(0 <= expert < counts[index] for expert in ids):
            raise UserError(f"Layer {index} has experts 0-{counts[index] - 1}, so it cannot train {list(ids)}.")
    allowed = parse_layers(layers, len(decoder_layers(overlay.base)))
    return {index: sorted(set(ids)) for index, ids in experts.items() if index in allowed and len(ids)}


def _every_expert(overlay: Overlay) -> ExpertChoice:
    return {layer.index: range(layer.num_experts) for layer in overlay.layers}


def add_lora(
    overlay: Overlay, rank: int, alpha: float, targets: Iterable[str], experts: ExpertChoice | None, layers: LayerSpec
) -> None:
    config, targets = overlay.config, set(targets)
    if config.lora_rank:
        raise UserError("This adapter already has LoRA.")
    if rank < 1 or not targets <= set(LORA_TARGETS):
        raise UserError(f"LoRA needs a rank of at least 1, and targets among {', '.join(LORA_TARGETS)}.")
    roles = linear_roles(overlay.base, parse_layers(layers, len(decoder_layers(overlay.base))))
    linears = [name for name, role in roles.items() if role in targets]
    adapted = _checked(overlay, experts or _every_expert(overlay), layers) if "experts" in targets else {}
    if not linears and not adapted:
        raise UserError(f"The chosen layers have nothing among the LoRA targets {', '.join(sorted(targets))}.")
    config.lora_rank, config.lora_alpha, config.lora_linears, config.lora_experts = rank, alpha, linears, adapted
    _drop_redundant_lora(overlay)


def select_experts(overlay: Overlay, experts: ExpertChoice, layers: LayerSpec = None) -> None:
    selected = overlay.config.selected_experts
    chosen, adapted = _checked(overlay, experts, layers), overlay.config.lora_experts
    if any(set(ids) & set(adapted.get(index, ())) for index, ids in chosen.items()) and overlay.has_learned("lora_b"):
        raise UserError("Training these experts in full would drop what their LoRA learned. Wrap adapter.merge() anew.")
    for index, ids in chosen.items():
        selected[index] = sorted({*selected.get(index, ()), *ids})
    _drop_redundant_lora(overlay)


def _drop_redundant_lora(overlay: Overlay) -> None:
    """An expert that trains in full needs no low-rank update."""
    config = overlay.config
    kept = {}
    for index, adapted in config.lora_experts.items():
        selected = config.selected_experts.get(index, ())
        if remaining := [expert for expert in adapted if expert not in selected]:
            kept[index] = remaining
    config.lora_experts = kept


def _usual_count(overlay: Overlay) -> int:
    """At least two, equally many in each routing group, and a total that servers' kernels take."""
    step = math.lcm(_SERVED_MULTIPLE, expert_groups(overlay.base.config))
    return 2 + -(overlay.layers[0].num_experts + 2) % step


def add_experts(overlay: Overlay, count: int | None, layers: LayerSpec) -> None:
    count = _usual_count(overlay) if count is None else count
    if overlay.config.new_experts:
        raise UserError("This adapter already has plug-in experts. To add more, start a new run from this one.")
    if count < 1:
        raise UserError(f"The number of new experts must be at least 1, not {count}.")
    indices = [layer.index for layer in choose_layers(overlay.base, layers)]
    overlay.growth = plan_growth(overlay.base, count)
    overlay.config.new_experts, overlay.config.plugin_layers = count, indices


def add_copies(overlay: Overlay, names: Iterable[str]) -> None:
    overlay.config.copies = list(dict.fromkeys([*overlay.config.copies, *names]))


def set_routers(overlay: Overlay, layers: LayerSpec, train: bool) -> None:
    names = [name for layer in choose_layers(overlay.base, layers) for name in overlay.router_names(layer)]
    config = overlay.config
    config.frozen = [name for name in config.frozen if name not in names]
    if train:
        return add_copies(overlay, names)
    for name in [name for name in names if name in config.copies]:
        copy = overlay.tensor("copy", name)
        if torch.equal(copy, overlay.base_tensor(name).to(copy)):
            config.copies.remove(name)
        else:
            config.frozen.append(name)


def train_layers(overlay: Overlay, layers: LayerSpec, whole_model: bool = False) -> None:
    """Everything in the chosen decoder layers, and optionally embeddings, final norm and head; never routers."""
    decoders = decoder_layers(overlay.base)
    chosen = tuple(f"{decoders[index][0]}." for index in parse_layers(layers, len(decoders)))
    inside = tuple(f"{name}." for name, _ in decoders)
    text_parts = set(text_names([name for name, _ in overlay.base.named_parameters()]))  # not a vision tower
    excluded = {
        name
        for layer in overlay.layers
        for name in (*layer.expert_names, *overlay.router_names(layer), layer.selection_bias_name)
    }

    def is_wanted(name: str) -> bool:
        if name.startswith(inside):
            return name.startswith(chosen) and name not in excluded
        return whole_model and name in text_parts

    parameters = overlay.base.named_parameters()
    select_experts(overlay, _every_expert(overlay), layers)
    add_copies(overlay, [name for name, tensor in parameters if is_wanted(name) and tensor.is_floating_point()])


def train_shared_experts(overlay: Overlay, layers: LayerSpec) -> None:
    chosen = choose_layers(overlay.base, layers)
    roles = linear_roles(overlay.base, [layer.index for layer in chosen])
    names = [name for name, role in roles.items() if role == "shared"]
    if not names:
        raise UserError("This model has no shared experts. `moe-ft reshape share` adds one.")
    add_copies(overlay, names)
