"""Makes an unmodified transformers model compute with an overlay."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from moe_ft import compat
from moe_ft.anatomy.layers import LayerForward, MoELayer, decoder_layers, device_of, owner_of
from moe_ft.engine.experts import Adaptation, LowRank, adapted, run_experts, use_fast_experts
from moe_ft.engine.hardware import constant
from moe_ft.engine.low_rank import add_low_rank
from moe_ft.overlay.tensors import Overlay
from moe_ft.ranks import is_sharded_tensor

# `grown` is the base model with routers that also score the plug-in experts, which warm-up needs.
Mode = Literal["on", "off", "grown"]


def in_use(tensor: Tensor) -> Tensor:
    """An overlay tensor for the forward pass; a sharded one is gathered, and its gradient averaged over ranks."""
    if not is_sharded_tensor(tensor):
        return tensor
    from torch.distributed.tensor import Partial

    gathered = tensor.full_tensor(grad_placements=[Partial("sum")])
    if gathered.requires_grad:
        gathered.register_hook(lambda grad: grad / tensor.device_mesh.size())
    return gathered


def for_all_experts(factor: Tensor, adapted_ids: Tensor, count: int) -> Tensor:
    """A low-rank factor of the adapted experts, with zeros for the others."""
    return factor.new_zeros(count, *factor.shape[1:]).index_copy(0, adapted_ids, factor)


class OverlayHooks:
    """The stock modules keep doing the work. While a layer runs, overlay values shadow its own attributes."""

    def __init__(self, overlay: Overlay) -> None:
        self.overlay, self.base = overlay, overlay.base
        self.mode: Mode = "on"
        self.idle_low_rank: frozenset[str] = frozenset()  # weights whose update stays zero, and so is not computed
        self._handles: list[RemovableHandle] = []
        self._checkpoints: dict[nn.Module, Callable[..., object]] = {}
        use_fast_experts(self.base)
        for layer in overlay.layers:
            layer.experts.forward = LayerForward(layer, partial(self._experts, layer, layer.experts.forward))
        self.refresh()

    @contextmanager
    def switched(self, mode: Mode) -> Iterator[None]:
        earlier, self.mode = self.mode, mode
        try:
            yield
        finally:
            self.mode = earlier

    def shadowing(self, layer: MoELayer) -> AbstractContextManager[None]:
        """The grown per-expert tensors of a layer's experts module, for running a bank outside the layer."""
        names = [name for name in self.overlay.grown_names(layer) if name.startswith(layer.experts_name)]
        return self._shadowed({name: name for name in names})

    def refresh(self) -> None:
        """Follow a change in the overlay's config."""
        while self._handles:
            self._handles.pop().remove()
        config, growth = self.overlay.config, self.overlay.growth
        for name in config.lora_linears:
            linear, _ = owner_of(self.base, name)
            self._handles.append(linear.register_forward_hook(partial(self._low_rank, name)))
        for layer in self.overlay.layers:
            layer.columns = torch.tensor(growth.order, device=device_of(self.base)).argsort() if growth else None
            if growth and growth.groups > 1:
                self._handles.append(layer.experts.register_forward_pre_hook(self._renumber, prepend=True))
        if growth and getattr(self.base.config.get_text_config(), "output_router_logits", False):
            # The stock balance loss counts the base's experts, and fails on more. `--balance` takes its place.
            self.base.config.get_text_config().output_router_logits = False
        counts = growth.counts if growth else {}
        self._base_counts = {name: getattr(*owner_of(self.base, name)) for name in counts}
        for scope, names in self._shadowed_by_scope().items():
            self._handles.append(scope.register_forward_pre_hook(partial(self._enter, names)))
            self._handles.append(scope.register_forward_hook(partial(self._leave, names), always_call=True))

    def _shadowed_by_scope(self) -> dict[nn.Module, dict[str, str]]:
        """For each decoder layer or lone module: shadowed attribute -> the base name that the overlay knows it by."""
        overlay = self.overlay
        names = {name: name for name in overlay.config.copies}
        first_names: dict[int, str] = {}
        for name, tensor in self.base.named_parameters(remove_duplicate=False):
            first_name = first_names.setdefault(id(tensor), name)
            if first_name in names:  # tied weights share one copy
                names[name] = first_name
        if overlay.growth:
            grown = [name for layer in overlay.layers for name in overlay.grown_names(layer)]
            names |= {name: name for name in (*grown, *overlay.growth.counts)}
        decoders = decoder_layers(self.base)
        scopes: dict[nn.Module, dict[str, str]] = {}
        for name, source in names.items():
            holders = (decoder for prefix, decoder in decoders if name.startswith(f"{prefix}."))
            owner, _ = owner_of(self.base, name)
            scope = next(holders, owner)
            scopes.setdefault(scope, {})[name] = source
        return scopes

    def _enter(self, names: dict[str, str], scope: nn.Module, _: object) -> None:
        if not (getattr(scope, "gradient_checkpointing", False) and scope.training and torch.is_grad_enabled()):
            return self._shadow(names)
        # Checkpointing repeats a layer's forward without its hooks, so the shadows go inside what it repeats.
        checkpoint = self._checkpoints[scope] = compat.checkpoint_function(scope)
        compat.set_checkpoint_function(scope, lambda forward, *args: checkpoint(self._shadowed(names)(forward), *args))

    def _leave(self, names: dict[str, str], scope: nn.Module, *_: object) -> None:
        self._restore(names)
        if scope in self._checkpoints:
            compat.set_checkpoint_function(scope, self._checkpoints.pop(scope))

    @contextmanager
    def _shadowed(self, names: dict[str, str]) -> Iterator[None]:
        self._shadow(names)
        try:
            yield
        finally:
            self._restore(names)

    def _shadow(self, names: dict[str, str]) -> None:
        if self.mode == "off":
            return
        growth = self.overlay.growth
        for name, source in names.items():
            owner, attribute = owner_of(self.base, name)
            value = getattr(owner, attribute)
            if self.mode == "on" and (copy := self.overlay.get("copy", source)) is not None:
                value = in_use(copy).to(value.dtype)
            if growth and name in growth.counts:
                value = growth.counts[name]
            elif growth and name in growth.axes:
                value = growth.grow(name, value, self.overlay.tensor("plugin", name))
            vars(owner)[attribute] = value

    def _restore(self, names: dict[str, str]) -> None:
        for name in names:
            owner, attribute = owner_of(self.base, name)
            if name in self._base_counts:
                vars(owner)[attribute] = self._base_counts[name]
            else:
                vars(owner).pop(attribute, None)

    def _renumber(self, _: object, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Grouped routing interleaves old and new experts. Past the router, old experts keep their numbers."""
        hidden, index, weights = args
        if self.mode != "off" and self.overlay.growth:
            index = constant(index.device, tuple(self.overlay.growth.order))[index]
        return hidden, index, weights

    def _low_rank(self, name: str, _: object, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if self.mode != "on" or name in self.idle_low_rank:
            return output
        config = self.overlay.config
        a, b = (self.overlay.tensor(piece, name) for piece in ("lora_a", "lora_b"))
        return add_low_rank(output, args[0], a, b, config.lora_alpha / config.lora_rank)

    def _expert_low_rank(self, layer: MoELayer) -> LowRank | None:
        config = self.overlay.config
        experts = config.lora_experts.get(layer.index)
        if self.mode != "on" or not experts:
            return None
        up, down = layer.expert_names[:2]
        names = (up,) if down in self.idle_low_rank else (up, down)
        factors = [self.overlay.tensor(piece, name) for name in names for piece in ("lora_a", "lora_b")]
        if len(experts) < layer.num_experts:
            ids = constant(factors[0].device, tuple(experts))
            factors = [for_all_experts(factor, ids, layer.num_experts) for factor in factors]
        return LowRank(tuple(factors), config.lora_alpha / config.lora_rank)

    def _experts(
        self, layer: MoELayer, stock_forward: Callable[..., Tensor], hidden: Tensor, index: Tensor, weights: Tensor
    ) -> Tensor:
        """Give each slot to its bank. Overlay banks run here, outside any expert-parallel dispatch."""

        def base_experts(*routed: Tensor) -> Tensor:
            with adapted(Adaptation(self._expert_low_rank(layer), layer.columns)):
                return stock_forward(*routed)

        config = self.overlay.config
        selected = config.selected_experts.get(layer.index, []) if self.mode == "on" else []
        grown = config.new_experts > 0 and self.mode != "off"
        if not selected and not grown:
            return base_experts(hidden, index, weights)
        banks = {"selected": selected}
        if self.mode == "on" and layer.index in config.plugin_layers:
            banks["plugin"] = list(range(layer.num_experts, layer.width))
        in_base = index < layer.num_experts
        outputs = []
        for piece, members in banks.items():
            if not members:
                continue
            places = [len(members)] * layer.width  # past the bank's end, for the experts that are not in it
            for place, expert in enumerate(members):
                places[expert] = place
            index_in_bank = constant(index.device, tuple(places))[index]
            in_bank = index_in_bank < len(members)
            in_base = in_base & ~in_bank
            outputs.append(self.run_bank(piece, layer, hidden, index_in_bank, weights * in_bank))
        if len(selected) < layer.num_experts:
            outputs.append(base_experts(hidden, index % layer.num_experts, weights * in_base))
        return sum(outputs[1:], outputs[0])

    def run_bank(self, piece: str, layer: MoELayer, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        tensors = [in_use(self.overlay.tensor(piece, name)) for name in layer.expert_names]
        if piece == "selected":
            members = self.overlay.config.selected_experts[layer.index]
        else:
            members = list(range(layer.num_experts, layer.width))
        columns = members if layer.columns is None else layer.columns[constant(layer.columns.device, tuple(members))]
        return run_experts(layer.experts, tensors, hidden, index, weights, members=columns)
