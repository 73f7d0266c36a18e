"""Estimates memory from a model's shapes alone, and picks the token budget and checkpointing that fit."""

from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedConfig

from moe_ft import compat, ranks
from moe_ft.anatomy.layers import decoder_layers, device_of, dtype_of, linear_roles, named_tensors, owner_of
from moe_ft.engine import hardware
from moe_ft.engine.state import default_token_budget, set_token_budget
from moe_ft.overlay.model import OverlayModel
from moe_ft.overlay.tensors import Overlay
from moe_ft.training.arguments import MoETrainingArguments

GB = 1e9
USABLE = {"cpu": 0.92, "cuda": 0.98}  # of the memory; the operating system needs its share of a CPU's
_RUNTIME_BYTES = {"cpu": 0.75 * GB, "cuda": 1.0 * GB}  # the interpreter and libraries, or the CUDA context
_LOGIT_BYTES = {"cpu": 0.17 * GB, "cuda": 1.1 * GB}  # a chunk of logits, its softmax and their gradients
_ALLOCATOR_SLACK = 1.15
_MIN_BUDGET = 256


@dataclass(frozen=True)
class Workload:
    device: str
    float_bytes: int
    expert_bytes: float  # of each frozen expert weight
    tokens: int  # in one pass
    checkpointing: bool = False
    optimizer: str = "adamw"
    retention: bool = False
    shards: int = 1
    longest: int = 0  # tokens in one example


@dataclass(frozen=True)
class Shapes:
    """Parameter counts of a model with its overlay."""

    dense: int
    experts: int
    active: int
    trainable: int
    copied: int  # trainable outside the experts, which the forward pass casts
    saved_per_token: int  # in one layer: values in the model's type that the backward pass needs
    saved_float32_per_token: int
    trained_layers: int
    hidden: int
    layer_experts: int
    cached_per_token: int  # keys and values, over all layers
    captures: int  # kinds of activation that retention keeps
    score_heads: int  # heads whose attention scores exist in full, for want of a fused kernel

    @classmethod
    def of(cls, overlay: Overlay) -> "Shapes":
        base, layers, config = overlay.base, overlay.layers, overlay.base.config.get_text_config()
        names = {name for layer in layers for name in layer.expert_names}
        experts = sum(getattr(*owner_of(base, name)).shape.numel() for name in names)
        dense = sum(tensor.numel() for name, tensor in base.named_parameters() if name not in names)
        last = layers[-1]
        up = getattr(last.experts, last.expert_tensors[0]).shape[2 if last.experts.is_transposed else 1]
        linear_outputs = sum(getattr(*owner_of(base, name)).shape[0] for name in linear_roles(base, [last.index]))
        hidden, decoders = config.hidden_size, decoder_layers(base)
        trained = [name for _, name, tensor in overlay.items() if tensor.requires_grad]
        is_trained = [any(name.startswith(f"{prefix}.") for name in trained) for prefix, _ in decoders]
        lowest = is_trained.index(True) if any(is_trained) else 0
        capturing = [count for count in (overlay.config.new_experts, overlay.config.lora_rank) if count]
        return cls(
            dense=dense,
            experts=experts,
            active=dense + experts * last.top_k // last.num_experts,
            trainable=sum(tensor.numel() for _, _, tensor in overlay.items() if tensor.requires_grad),
            copied=sum(tensor.numel() for piece, _, tensor in overlay.items() if piece == "copy"),
            saved_per_token=last.top_k * up + 2 * hidden + linear_outputs,
            saved_float32_per_token=2 * hidden,
            trained_layers=len(decoders) - lowest,
            hidden=hidden,
            layer_experts=experts // len(layers),
            cached_per_token=sum(map(_cached_values, config.per_layer_config)),
            captures=len(capturing),
            score_heads=0 if compat.supports_sdpa(base) else config.per_layer_config[-1].num_attention_heads,
        )

    def training(self, work: Workload) -> dict[str, float]:
        """Bytes on each device."""
        return {
            "weights": (self.dense * work.float_bytes + self.experts * work.expert_bytes) / work.shards,
            "overlay and gradients": self.trainable * 8,
            "optimiser": self.trainable * _optimizer_bytes(work.optimizer),
            "activations": self._activations(work),
            "retention": 0.5 * GB * self.captures if work.retention else 0.0,
            "runtime": _RUNTIME_BYTES.get(work.device, GB),
        }

    def _activations(self, work: Workload) -> float:
        saved = work.tokens * (self.saved_per_token * work.float_bytes + self.saved_float32_per_token * 4)
        scores_and_softmax = 2 * work.tokens * work.longest * self.score_heads * work.float_bytes
        per_layer = saved + scores_and_softmax
        if work.checkpointing:
            layer_inputs = work.tokens * self.hidden * work.float_bytes * self.trained_layers
            kept = layer_inputs + per_layer
        else:
            kept = per_layer * self.trained_layers
        total = (kept + per_layer) * _ALLOCATOR_SLACK + _LOGIT_BYTES.get(work.device, 0)
        if work.device == "cuda" and work.expert_bytes < work.float_bytes:
            total += self.layer_experts * work.float_bytes  # a whole layer's experts are expanded at once
        if work.float_bytes < 4:
            total += self.copied * work.float_bytes  # float32 copies are cast to the model's type
        return total

    def serving(self, float_bytes: int, tokens: int) -> dict[str, float]:
        return {
            "weights x 1.2": (self.dense + self.experts) * float_bytes * 1.2,
            "activations": tokens * self.saved_per_token * float_bytes,
            "KV cache": tokens * self.cached_per_token * float_bytes,
        }

    def fits(self, work: Workload, memory: float) -> bool:
        return sum(self.training(work).values()) <= USABLE.get(work.device, 0.9) * memory

    def fitted(self, work: Workload, memory: float, longest: int, may_split: bool, may_checkpoint: bool) -> Workload:
        """Smaller passes cost little, so they come before checkpointing, which repeats the forward pass."""
        floor = max(longest, _MIN_BUDGET)
        choices = [work.checkpointing, True] if may_checkpoint else [work.checkpointing]
        for checkpointing in choices:
            trial = replace(work, checkpointing=checkpointing, tokens=max(work.tokens, longest), longest=longest)
            while may_split and trial.tokens > floor and not self.fits(trial, memory):
                trial = replace(trial, tokens=max(trial.tokens // 2, floor))
            if self.fits(trial, memory):
                break
        return trial


def _cached_values(layer: PreTrainedConfig) -> int:
    heads = layer.num_attention_heads
    head_size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return 2 * (getattr(layer, "num_key_value_heads", None) or heads) * head_size


def _optimizer_bytes(optimizer: str) -> int:
    """Of state, for each trained parameter."""
    if "8bit" in optimizer:
        return 2
    if "adafactor" in optimizer or "sgd" in optimizer:
        return 0
    return 8  # Adam's two moments in float32


def memory_per_rank(device: torch.device, local_ranks: int) -> float:
    return hardware.total_memory(device) / (local_ranks if device.type == "cpu" else 1)


class LoadedPlan:
    """The memory of a model that is already loaded."""

    def __init__(self, model: OverlayModel, args: MoETrainingArguments) -> None:
        device = device_of(model)
        self.args, self.shapes = args, Shapes.of(model.overlay)
        self.memory = memory_per_rank(device, ranks.world_size())
        stored = sum(tensor.nbytes for layer in model.overlay.layers for _, tensor in named_tensors(layer.experts))
        self.asked = Workload(
            device=device.type,
            float_bytes=dtype_of(model).itemsize,
            expert_bytes=stored / self.shapes.experts,
            tokens=args.token_budget or default_token_budget(device.type),
            checkpointing=bool(args.activation_checkpointing),
            optimizer=args.optimizer_name,
            retention=args.replay != "none",
            shards=ranks.world_size() if ranks.is_sharded(model) else 1,
        )

    def work(self, longest: int) -> Workload:
        may_split, may_checkpoint = self.args.token_budget is None, self.args.checkpointing_is_automatic
        return self.shapes.fitted(self.asked, self.memory, longest, may_split, may_checkpoint)

    def fits(self, longest: int) -> bool:
        return self.shapes.fits(self.work(longest), self.memory)


def fit_to_memory(model: OverlayModel, args: MoETrainingArguments, longest: int) -> bool:
    """Give the model a token budget that fits, and say whether activations must be checkpointed as well."""
    work = LoadedPlan(model, args).work(longest)
    set_token_budget(model, args.token_budget or work.tokens)
    # Gathered copies of sharded layers would otherwise stay until the backward pass.
    gathers = any(ranks.is_sharded_tensor(tensor) for tensor in model.overlay.parameters())
    return work.checkpointing or (gathers and args.checkpointing_is_automatic)
