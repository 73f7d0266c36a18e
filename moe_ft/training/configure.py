"""From method flags to an overlay. `train` and `plan` both build theirs here."""

from collections.abc import Callable
from functools import cache

from moe_ft.anatomy.layers import decoder_layers, parse_layers
from moe_ft.errors import UserError
from moe_ft.methods import presets
from moe_ft.overlay.tensors import Overlay
from moe_ft.routing.usage import Usage
from moe_ft.settings import RunSettings


def method_of(settings: RunSettings) -> str:
    """`auto` is LoRA, which learns most in the benchmarks and serves wherever the base does."""
    if settings.method != "auto":
        return settings.method
    return "lora+plugin" if settings.new_experts and not settings.keep_expert_count else "lora"


def configure(overlay: Overlay, settings: RunSettings, method: str, profile: Callable[[], Usage]) -> None:
    methods, layers, profile = method.split("+"), settings.layers, cache(profile)

    def busiest(top_p: float) -> presets.ExpertChoice:
        return presets.top_experts(overlay.layers, profile().by(settings.expert_score), top_p)

    if "experts" in methods:
        presets.select_experts(overlay, _listed_experts(overlay, settings) or busiest(settings.top_p), layers)
    if "lora" in methods:
        experts = busiest(settings.lora_top_p) if settings.lora_top_p < 1 else None
        alpha = settings.lora_alpha or 2 * settings.lora_rank
        presets.add_lora(overlay, settings.lora_rank, alpha, settings.lora_targets, experts, layers)
    if "plugin" in methods:
        presets.add_experts(overlay, settings.new_experts, layers)
    if "shared" in methods:
        presets.train_shared_experts(overlay, layers)
    if "full" in methods:
        presets.train_layers(overlay, layers, whole_model=layers is None)
    if "last" in methods:
        last = parse_layers(layers, len(decoder_layers(overlay.base)))[-settings.last_layers :]
        presets.train_layers(overlay, last)
        layers = layers if len(methods) > 1 else ",".join(map(str, last))
    if settings.router == "train":
        presets.set_routers(overlay, layers, train=True)


def _listed_experts(overlay: Overlay, settings: RunSettings) -> presets.ExpertChoice:
    chosen: dict[int, list[int]] = {}
    all_layers = range(len(decoder_layers(overlay.base)))
    excluded = set(all_layers) - set(parse_layers(settings.layers, len(all_layers)))
    for entry in settings.experts:
        layer, _, ids = entry.rpartition(":")
        try:
            indices, experts = (
                [int(layer)] if layer else [other.index for other in overlay.layers],
                list(map(int, ids.split(","))),
            )
        except ValueError as error:
            raise UserError(f"--experts takes LAYER:ID,ID or ID,ID, such as 3:0,5; not {entry}.") from error
        if layer and int(layer) in excluded:
            raise UserError(f"--experts {entry} is outside --layers {settings.layers}.")
        for index in indices:
            chosen.setdefault(index, []).extend(experts)
    return chosen
