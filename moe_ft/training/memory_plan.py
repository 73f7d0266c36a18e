"""Estimates memory from a model's shapes alone, and picks the token budget and checkpointing that fit."""

from dataclasses import dataclass, replace

from moe_ft import ranks
from moe_ft.anatomy.layers import device_of, dtype_of, named_tensors
from moe_ft.compat import attention_implementation
from moe_ft.engine import hardware
from moe_ft.engine.generation.continuous import CACHED_BUDGETS, MOST_ROWS
from moe_ft.engine.generation.padded import BUDGETS_IN_A_BATCH
from moe_ft.engine.state import set_token_budget, state_of
from moe_ft.overlay.model import OverlayModel
from moe_ft.retention.job import ANCHOR_SHARE
from moe_ft.routing.capture import CAPTURE_BYTES
from moe_ft.training.arguments import MoETrainingArguments
from moe_ft.training.shapes import LayerValues, Shapes

GB = 1e9
_MIN_BUDGET = 256
# Float32 tensors the size of a chunk of logits, at the worst moment.
_LOGIT_COPIES = {"loss": 3.5, "anchor": 6, "report": 5}
_PROMPT_TOKENS, _SAMPLE_TOKENS = 80, 256  # of replay
_RECURRENT_AT_ONCE = 0.62  # without gradients, of what a recurrent layer would keep with them
_SHORT_ROWS = 1.5  # a recurrent layer pads each row to whole chunks, and has a state for each
_EAGER_COPIES = 3  # float32 copies of one layer's scores, at the worst moment
_FACTORISING_BYTES = 0.2 * GB


@dataclass(frozen=True)
class Workload:
    profile: hardware.Profile
    float_bytes: int
    expert_bytes: float  # of each frozen expert weight
    tokens: int  # in one pass
    checkpointing: bool = False
    optimizer: str = "adamw"
    retention: bool = False
    shield: bool = False
    skips_held: bool = True  # as one process does, with LoRA that the shield holds at zero
    shards: int = 1
    is_replicated: bool = False  # under DDP, which copies the gradients into buckets
    longest: int = 0  # tokens in one example
    overlay_shards: int = 1  # above 1 where whole layers train, and are sharded as the base is
    is_eager: bool = False  # transformers' eager attention, which holds all of its scores


@dataclass(frozen=True)
class Footprint:
    """Bytes on each device."""

    shapes: Shapes
    work: Workload

    def training(self) -> dict[str, float]:
        shapes, work = self.shapes, self.work
        held = 4 * shapes.held * work.shield
        return {
            "weights": self._weights,
            "overlay and gradients": (2 + work.is_replicated) * self._overlay - held * work.skips_held,
            "optimiser": (self._overlay - held) / 4 * optimizer_bytes(work.optimizer),
            "activations": max(self._activations(), 4 * shapes.damped * work.shield),  # copied around each update
            "retention": self._retention,
            "runtime": work.profile.runtime_bytes,
        }

    def peaks(self, memory: float) -> dict[str, float]:
        """Of each phase of a run."""
        shapes, work = self.shapes, self.work
        held = self._weights + self._overlay + work.profile.runtime_bytes
        # A tensor is read in pieces, joined and copied. On a GPU, only quantising needs room beside the weights.
        copies = 3 if not work.profile.is_gpu else 1.5 * (work.expert_bytes < 2)
        peaks = {"loading": held - self._overlay + copies * 2 * shapes.largest_tensor}
        if work.retention:
            peaks["sampling"] = held + self._sampling(max(memory - held, 0))
            reading = 4 * shapes.moments + max(self._inference(_SHORT_ROWS), _FACTORISING_BYTES)
            peaks["reading replay"] = held + reading + self._captured_routers
        peaks["training"] = sum(self.training().values())
        peaks["report"] = held + self._retention + max(self._inference(), self._logits("report")) + 2 * self._states
        return peaks

    def fits(self, memory: float) -> bool:
        return max(self.peaks(memory).values()) <= self.work.profile.usable_share * memory

    def tokens_a_second(self, product_rate: float) -> float:
        """Of training on each device, given its FLOP/s in a large product."""
        shapes, work = self.shapes, self.work
        forward = 2 * (shapes.active + shapes.attending * work.longest)
        trained_share = len(shapes.layers) / shapes.depth
        # Going backward takes as much again for the inputs' gradients, and for those of whole matrices that train.
        passes = 1 + trained_share * (1 + work.checkpointing + (shapes.copied > shapes.dense / 2))
        with_anchor = 1 + ANCHOR_SHARE * work.retention
        return work.profile.training_share * product_rate / (forward * passes * with_anchor)

    def serving(self) -> dict[str, float]:
        """In bfloat16."""
        shapes, tokens = self.shapes, self.work.tokens
        return {
            "weights x 1.2": (shapes.dense + shapes.experts) * 2 * 1.2,
            "activations": tokens * shapes.layers[-1].kept * 2,
            "KV cache": tokens * shapes.cached_per_token * 2,
        }

    @property
    def _weights(self) -> float:
        work = self.work
        whole = self.shapes.dense * work.float_bytes + self.shapes.experts * work.expert_bytes
        # The head and two layers are gathered at once.
        gathered = self.shapes.vocabulary * self.shapes.hidden * 2 * work.float_bytes + 2 * whole / self.shapes.depth
        return whole if work.shards == 1 else min(whole / work.shards + gathered, whole)

    @property
    def _overlay(self) -> float:
        return 4 * self.shapes.trainable / self.work.overlay_shards

    @property
    def _captured_routers(self) -> float:
        return CAPTURE_BYTES * self.shapes.routers_captured

    @property
    def _retention(self) -> float:
        return 4 * self.shapes.axes + self._captured_routers if self.work.retention else 0.0

    @property
    def _states(self) -> float:
        return self.work.tokens * self.shapes.hidden * self.work.float_bytes

    def _logits(self, use: str) -> float:
        chunk = min(self.work.profile.chunk_logits, self.work.tokens * self.shapes.vocabulary)
        return 4 * chunk * _LOGIT_COPIES[use]

    def _kept(self, layer: LayerValues) -> float:
        work = self.work
        float32 = layer.kept_float32 + (0 if work.profile.is_gpu else layer.kept_unless_fused)
        values = work.tokens * ((layer.kept + layer.scores * work.longest) * work.float_bytes + 4 * float32)
        return values + self._eager_scores * (4 + work.float_bytes)  # the softmax's float32, and its cast

    @property
    def _eager_scores(self) -> int:
        """Of one layer."""
        return self.work.is_eager * self.shapes.heads * self.work.tokens * self.work.longest

    def _passing(self) -> float:
        """On a CPU, experts run one at a time."""
        work, layers = self.work, self.shapes.layers
        all_experts = work.tokens * work.float_bytes * max(layer.passing for layer in layers)
        values = all_experts if work.profile.is_gpu else max(map(self._kept, layers))
        return max(values, 4 * _EAGER_COPIES * self._eager_scores)

    def _activations(self) -> float:
        work, kept = self.work, [self._kept(layer) for layer in self.shapes.layers]
        head = 4 * self._states + self._logits("anchor" if work.retention else "loss")
        if work.checkpointing:
            total = len(kept) * self._states + max(max(kept) + self._passing(), head)
        else:
            total = sum(kept) + max(self._passing(), head)
        casts = self.shapes.copied * work.float_bytes if work.float_bytes < 4 else 0  # of float32 copies
        return total * work.profile.allocator_slack + casts / (self.shapes.depth if work.checkpointing else 1)

    def _inference(self, recurrent_factor: float = 1.0) -> float:
        recurrent = (
            recurrent_factor
            * _RECURRENT_AT_ONCE
            * 4
            * self.work.tokens
            * max(layer.kept_float32 for layer in self.shapes.layers)
        )
        return max(self._passing(), recurrent) * self.work.profile.allocator_slack

    def _sampling(self, free: float) -> float:
        """The keys and values take what is free, up to a limit."""
        shapes, work = self.shapes, self.work
        tokens = min(CACHED_BUDGETS * work.tokens, MOST_ROWS * _SAMPLE_TOKENS)
        cached = tokens * shapes.cached_per_token * work.float_bytes
        if shapes.recurrent_state:  # in padded batches
            rows = min(work.profile.padded_rows, free / 3 / (4 * shapes.recurrent_state))
            passes = min(BUDGETS_IN_A_BATCH, rows * _PROMPT_TOKENS / work.tokens)
            return rows * 4 * shapes.recurrent_state + max(passes, 0.25) * self._inference(_SHORT_ROWS)
        return min(cached, free / 2) + self._inference()


def fitted(shapes: Shapes, work: Workload, memory: float, longest: int, args: MoETrainingArguments) -> Footprint:
    """With the token budget and the checkpointing that fit, as far as `args` leave those open.

    Smaller passes cost little, so they come before checkpointing, which repeats the forward pass.
    """
    floor, may_split = max(longest, _MIN_BUDGET), args.token_budget is None
    for checkpointing in [work.checkpointing, True] if args.checkpointing_is_automatic else [work.checkpointing]:
        trial = replace(work, checkpointing=checkpointing, tokens=max(work.tokens, longest), longest=longest)
        while may_split and trial.tokens > floor and not Footprint(shapes, trial).fits(memory):
            trial = replace(trial, tokens=max(trial.tokens // 2, floor))
        if Footprint(shapes, trial).fits(memory):
            break
    return Footprint(shapes, trial)


def optimizer_bytes(optimizer: str) -> int:
    """Of state, for each trained parameter."""
    if "8bit" in optimizer:
        return 2
    if "adafactor" in optimizer or "sgd" in optimizer:
        return 0
    return 8  # Adam's two moments in float32


class LoadedPlan:
    """The memory of a model that is already loaded."""

    def __init__(self, model: OverlayModel, args: MoETrainingArguments) -> None:
        device = device_of(model)
        self.args, self.shapes, self.memory = args, Shapes.of(model.overlay), hardware.total_memory(device)
        stored = sum(tensor.nbytes for layer in model.overlay.layers for _, tensor in named_tensors(layer.experts))
        shards = ranks.world_size() if ranks.is_sharded(model) else 1
        # Gathered copies of sharded layers would stay until the backward pass, but for checkpointing.
        gathers = any(ranks.is_sharded_tensor(tensor) for tensor in model.overlay.parameters())
        attention = attention_implementation(model.overlay.base.config)
        self.asked = Workload(
            profile=hardware.profile_of(device),
            float_bytes=dtype_of(model).itemsize,
            expert_bytes=stored / self.shapes.experts,
            tokens=args.token_budget or hardware.profile_of(device).token_budget,
            checkpointing=bool(args.activation_checkpointing) or (gathers and args.checkpointing_is_automatic),
            optimizer=args.optimizer_name,
            retention=args.retains,
            shield=args.retains and args.shield,
            skips_held=ranks.world_size() == 1 and not model.overlay.has_learned("lora_b"),
            shards=shards,
            is_replicated=ranks.world_size() > shards,
            overlay_shards=shards if gathers else 1,
            is_eager=state_of(model).keeps_stock_attention and attention == "eager",
        )

    def footprint(self, longest: int) -> Footprint:
        return fitted(self.shapes, self.asked, self.memory, longest, self.args)

    def fits(self, longest: int) -> bool:
        return self.footprint(longest).fits(self.memory)


def fit_to_memory(model: OverlayModel, args: MoETrainingArguments, longest: int) -> bool:
    """Give the model a token budget that fits, and say whether activations must be checkpointed as well."""
    work = LoadedPlan(model, args).footprint(longest).work
    set_token_budget(model, args.token_budget or work.tokens)
    return work.checkpointing
