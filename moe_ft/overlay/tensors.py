"""The overlay's tensors: everything that trains, in float32, apart from the frozen base."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_ft import compat, ranks
from moe_ft.anatomy.classes import text_name
from moe_ft.anatomy.growth import DORMANT_BIAS, Growth, is_bias, plan_growth
from moe_ft.anatomy.layers import MoELayer, device_of, find_layers, named_tensors, owner_of
from moe_ft.errors import UserError
from moe_ft.files import PathLike, atomic, write_json
from moe_ft.overlay.config import CONFIG_FILE, WEIGHTS_FILE, OverlayConfig
from moe_ft.storage.stacks import StoredStack


class _Spec(NamedTuple):
    """One tensor that the config asks for."""

    piece: str
    name: str  # of the base tensor
    shape: tuple[int, ...]
    start: Callable[[], Tensor]  # makes its starting value
    trains: bool


def _key(piece: str, name: str) -> str:
    return f"{piece}:{name}".replace(".", "/")  # a parameter's name cannot hold a dot


class Overlay(nn.Module):
    """Tensors keyed by a piece and the name of the base tensor that they change.

    The pieces are `lora_a` and `lora_b` (a low-rank update), `copy` (a replacement), `selected` (replacements for
    some experts of a stack) and `plugin` (the new experts' slices of any tensor with an expert axis).
    """

    base: PreTrainedModel

    def __init__(self, base: PreTrainedModel, config: OverlayConfig, device: torch.device | None = None) -> None:
        super().__init__()
        vars(self)["base"] = base  # not a submodule
        self.config = config
        self.layers = find_layers(base)
        self._use_own_names()
        self.growth: Growth | None = None
        self._device = device
        self.rebuild()

    def _use_own_names(self) -> None:
        """The overlay may have been trained with a vision tower in the model, or without."""
        config, own = self.config, {text_name(name): name for name, _ in named_tensors(self.base)}
        for names in (config.lora_linears, config.copies, config.frozen):
            names[:] = [own.get(text_name(name), name) for name in names]

    def get(self, piece: str, name: str) -> Tensor | None:
        return self._parameters.get(_key(piece, name))

    def tensor(self, piece: str, name: str) -> Tensor:
        """One that the config is known to ask for."""
        tensor = self.get(piece, name)
        assert tensor is not None, f"the overlay has no {piece} for {name}"
        return tensor

    def base_tensor(self, name: str) -> Tensor:
        """A base tensor in full, however it is stored."""
        stored = getattr(*owner_of(self.base, name))
        return stored.dense(torch.float32) if isinstance(stored, StoredStack) else ranks.whole(stored.detach())

    def items(self) -> Iterator[tuple[str, str, Tensor]]:
        for key, tensor in self._parameters.items():
            assert tensor is not None
            piece, _, name = key.partition(":")
            yield piece, name.replace("/", "."), tensor

    def rebuild(self) -> None:
        """Make the tensors match the config. Those that exist keep their values."""
        added = self.growth.new_count - self.growth.old_count if self.growth else 0
        if added != self.config.new_experts:
            self.growth = plan_growth(self.base, self.config.new_experts) if self.config.new_experts else None
        earlier = dict(self._parameters)
        self._parameters.clear()
        for spec in self._layout():
            key = _key(spec.piece, spec.name)
            parameter = earlier.get(key)
            if parameter is None or parameter.shape != tuple(spec.shape):
                parameter = self._new_parameter(spec)
            if spec.piece == "copy":  # routers can be frozen and unfrozen
                parameter.requires_grad_(spec.trains)
            self._parameters[key] = parameter

    def _new_parameter(self, spec: _Spec) -> nn.Parameter:
        device = self._device or getattr(*owner_of(self.base, spec.name)).device
        if device_of(self.base).type == "meta":  # a weightless base has no values to start from
            value = torch.empty(spec.shape, device=device)
        else:
            value = spec.start().to(device, torch.float32, copy=True)
        return nn.Parameter(self._placed(spec.piece, spec.name, value.contiguous()), requires_grad=spec.trains)

    def of_piece(self, wanted: str) -> dict[str, Tensor]:
        return {name: tensor for piece, name, tensor in self.items() if piece == wanted}

    def starting_values(self, *pieces: str) -> Iterator[tuple[Tensor, Tensor]]:
        for spec in self._layout():
            if spec.piece in pieces:
                yield self.tensor(spec.piece, spec.name), spec.start().float()

    @torch.no_grad()
    def has_learned(self, *pieces: str) -> bool:
        """Whether a tensor of these pieces has left its starting value."""
        for spec in self._layout():
            if spec.piece in pieces:
                tensor = ranks.whole(self.tensor(spec.piece, spec.name))
                if not torch.equal(tensor, spec.start().to(tensor)):
                    return True
        return False

    @torch.no_grad()
    def restart(self, wanted: str) -> None:
        for spec in self._layout():
            if spec.piece == wanted:
                ranks.assign(self.tensor(spec.piece, spec.name), spec.start())

    @torch.no_grad()
    def draw_low_rank(self, seed: int) -> None:
        """While every B is zero, A has no effect. Drawn here, it depends on the run's seed and on nothing else."""
        if not self.has_learned("lora_b"):
            generator = torch.Generator().manual_seed(seed)
            for a in self.of_piece("lora_a").values():
                a.copy_(_random_rows(a.shape, generator))

    @contextmanager
    def replaced_by(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """Compute with other values, keyed as in `state_dict`. The tensors that train are not touched."""
        own = dict(self._parameters)
        self._parameters.update(tensors)  # type: ignore[arg-type]
        try:
            yield
        finally:
            self._parameters.update(own)

    def _placed(self, piece: str, name: str, value: Tensor) -> Tensor:
        """Shard what would otherwise put a whole copy of a sharded model on every rank."""
        whole_layers = piece == "copy" or (piece == "selected" and len(value) == self.layers[0].num_experts)
        in_router = any(name in self.router_names(layer) or name == layer.selection_bias_name for layer in self.layers)
        if not (ranks.is_sharded(self.base) and whole_layers and value.ndim > 1) or in_router:
            return value
        from torch.distributed.tensor import Shard, distribute_tensor

        return distribute_tensor(value, compat.device_mesh(self.base)["fsdp"], [Shard(0)], src_data_rank=None)

    @property
    def head_name(self) -> str:
        """Of the output matrix, or of the embedding where the two are tied."""
        weight = self.base.get_output_embeddings().weight
        return next(name for name, tensor in self.base.named_parameters() if tensor is weight)

    def router_names(self, layer: MoELayer) -> list[str]:
        """The router's trainable tensors. A selection bias gets no gradient, so it is not among them."""
        names = [name for name, _ in layer.router.named_parameters(layer.router_name)]
        return [name for name in names if name != layer.selection_bias_name]

    def grown_names(self, layer: MoELayer) -> list[str]:
        """The layer's tensors with an expert axis, other than the experts' own matrices and biases."""
        axes = self.growth.axes if self.growth else {}
        return [name for name in axes if name.startswith(f"{layer.block_name}.") and name not in layer.expert_names]

    def _shape(self, name: str) -> torch.Size:
        return getattr(*owner_of(self.base, name)).shape

    def _layout(self) -> Iterator[_Spec]:
        config = self.config
        frozen = {*config.frozen, *(layer.selection_bias_name for layer in self.layers)}
        for name in config.lora_linears:
            yield from self._low_rank(name, (), *self._shape(name))
        for name in config.copies:
            yield _Spec("copy", name, self._shape(name), partial(self.base_tensor, name), name not in frozen)
        for layer in self.layers:
            if adapted := config.lora_experts.get(layer.index):
                for name in layer.expert_names[:2]:
                    _, rows, columns = self._shape(name)
                    outputs, inputs = (columns, rows) if layer.experts.is_transposed else (rows, columns)
                    yield from self._low_rank(name, (len(adapted),), outputs, inputs)
            if selected := config.selected_experts.get(layer.index):
                for name in layer.expert_names:
                    size = (len(selected), *self._shape(name)[1:])
                    yield _Spec("selected", name, size, partial(self._experts_of, name, selected), trains=True)
            if self.growth:
                yield from self._plugin(layer, self.growth)

    def _low_rank(self, name: str, experts: tuple[int, ...], outputs: int, inputs: int) -> Iterator[_Spec]:
        a_shape, b_shape = (*experts, self.config.lora_rank, inputs), (*experts, outputs, self.config.lora_rank)
        yield _Spec("lora_a", name, a_shape, partial(_random_rows, a_shape), trains=True)
        yield _Spec("lora_b", name, b_shape, partial(torch.zeros, b_shape), trains=True)

    def _experts_of(self, name: str, experts: list[int]) -> Tensor:
        return self.base_tensor(name)[experts]

    def _plugin(self, layer: MoELayer, growth: Growth) -> Iterator[_Spec]:
        count, trains = self.config.new_experts, layer.index in self.config.plugin_layers
        if trains:
            clones = [expert % layer.num_experts for expert in range(count)]
            for name in layer.expert_names:
                size = (count, *self._shape(name)[1:])
                yield _Spec("plugin", name, size, partial(self._experts_of, name, clones), trains=True)
        for name in self.grown_names(layer):
            shape = list(self._shape(name))
            shape[growth.axes[name]] = count
            start = partial(torch.full, shape, DORMANT_BIAS) if is_bias(name) else partial(self.mean_slices, name)
            yield _Spec("plugin", name, tuple(shape), start, trains and name == layer.router_weight_name)

    def mean_slices(self, name: str) -> Tensor:
        """The average old expert's slice, once for each new expert. An average router row is hardly ever picked."""
        assert self.growth
        axis = self.growth.axes[name]
        old = self.base_tensor(name).float().narrow(axis, 0, self.growth.old_count)
        return old.mean(axis, keepdim=True).repeat_interleave(self.config.new_experts, axis)

    def save(self, folder: PathLike) -> None:
        """Write the weights, then the config that marks them complete. Every rank calls this; the first writes."""
        tensors = {}
        for piece, name, tensor in self.items():
            gathered = ranks.whole(tensor.detach())
            if ranks.rank() == 0:
                tensors[f"{piece}:{name}"] = gathered.cpu()
        if ranks.rank() == 0:
            with atomic(Path(folder, WEIGHTS_FILE)) as staged:
                save_file(tensors, staged, {"format": "pt"})
            write_json(Path(folder, CONFIG_FILE), self.config.to_dict())

    def load(self, folder: PathLike) -> None:
        """Read saved values into this overlay. A missing, unused or misshapen tensor is an error."""
        path = Path(folder, WEIGHTS_FILE)
        mine = {f"{piece}:{text_name(name)}": tensor for piece, name, tensor in self.items()}
        try:
            with safe_open(path, "pt") as saved:
                keys = {text_name(key): key for key in saved.keys()}  # noqa: SIM118
                theirs = {name: tuple(saved.get_slice(key).get_shape()) for name, key in keys.items()}
                for key in sorted(mine.keys() | theirs.keys()):
                    expected = tuple(mine[key].shape) if key in mine else None
                    if expected != theirs.get(key):
                        raise UserError(
                            f"{path} does not fit this overlay: {key} is {theirs.get(key, 'missing')} there "
                            f"and {expected or 'unused'} here."
                        )
                for key, tensor in mine.items():
                    ranks.assign(tensor, saved.get_tensor(keys[key]))
        except (FileNotFoundError, SafetensorError) as error:
            raise UserError(f"Cannot read {path}; overlays load from safetensors only. {error}") from error


def _random_rows(shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
    return (2 * torch.rand(*shape, generator=generator) - 1) / math.sqrt(shape[-1])
