"""What a run will need, from the model's config alone."""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import torch

from moe_ft import ranks
from moe_ft.anatomy.classes import weightless_model
from moe_ft.data.encoder import Limit
from moe_ft.engine.hardware import default_dtype, profile_of
from moe_ft.errors import UserError
from moe_ft.loading import require_attention
from moe_ft.methods import presets
from moe_ft.overlay.config import OverlayConfig, is_overlay
from moe_ft.overlay.tensors import Overlay
from moe_ft.routing.usage import Usage
from moe_ft.settings import LoadSettings, RunSettings
from moe_ft.storage.repository import read_config, take_quantization
from moe_ft.storage.stacks import BYTES_PER_WEIGHT
from moe_ft.training.arguments import MoETrainingArguments
from moe_ft.training.configure import configure, method_of
from moe_ft.training.encoding import length_limit
from moe_ft.training.memory_plan import GB, Footprint, Workload, fitted
from moe_ft.training.shapes import Shapes

Flags = dict[str, Any]
_LEAN_ADAM = "adamw_bnb_8bit"
_PASS_FLAGS = "token_budget", "activation_checkpointing"
_FACTORS = 2, 4, 8, 16, 32, 64
_SHORTEST_ADVISED = 512


def compute_dtype(settings: LoadSettings, device: torch.device) -> torch.dtype:
    return default_dtype(device) if settings.dtype == "auto" else getattr(torch, settings.dtype)


@dataclass
class Plan:
    footprint: Footprint
    settings: RunSettings  # with the economies
    memory: float
    economies: Flags  # what the run adds by itself, since the user left those flags open
    advised: Flags | None = None  # what the user must add so that it fits; None if nothing tried is enough
    last_resort: str = ""  # what to do then

    @property
    def fits(self) -> bool:
        return self.footprint.fits(self.memory)

    @property
    def advice(self) -> str:
        peak = max(self.footprint.peaks(self.memory).values())
        needs = f"The run needs about {peak / GB:.1f} GB of the {self.memory / GB:.1f} GB on each device"
        if self.fits:
            return f"{needs}, so it fits." + (f" For that, it takes {_words(self.economies)}" if self.economies else "")
        remedy = f"Add: {_words(self.advised)}" if self.advised else self.last_resort
        return f"{needs}, which is too much. {remedy}"


def _words(flags: Flags) -> str:
    return " ".join(f"--{name} {str(value).lower()}" for name, value in flags.items())


class Planner:
    def __init__(self, settings: RunSettings, args: MoETrainingArguments, device: torch.device, memory: float) -> None:
        self.settings, self.args, self.device, self.memory = settings, args, device, memory
        source, revision, added = settings.model, settings.revision, 0
        if is_overlay(source):  # an earlier run: its base, with its new experts
            earlier = OverlayConfig.read(source)
            source, revision, added = earlier.base_location(source), earlier.base_revision, earlier.new_experts
        self.config = read_config(source, revision, settings.trust_remote_code)
        self.published = take_quantization(self.config, source, revision).get("quant_method")
        if self.published and settings.sharded:
            raise UserError("A checkpoint published in FP8 or MXFP4 cannot be sharded. Use DDP, or its bf16 version.")
        require_attention(settings.attn_implementation, device)
        self.model, self._known_shapes = weightless_model(self.config), dict[str, Shapes]()
        if added:
            overlay = Overlay(self.model, OverlayConfig())
            presets.add_experts(overlay, added, None)
            self.model = overlay.growth.weightless(self.model) if overlay.growth else self.model

    def _shapes(self, settings: RunSettings) -> Shapes:
        overlay = Overlay(self.model, OverlayConfig())
        # Without data, assume an even load, which selects more experts than any real one.
        even = torch.ones(len(overlay.layers), overlay.layers[0].num_experts)
        configure(overlay, settings, method_of(settings), lambda: Usage(even, even))
        overlay.rebuild()
        return Shapes.of(overlay)

    def _footprint(self, flags: Flags, longest: int, step_tokens: int | None) -> Footprint:
        settings, args, profile = self._with(flags), copy(self.args), profile_of(self.device)
        vars(args).update({name: flags[name] for name in _PASS_FLAGS if name in flags})
        float_bytes, shards = compute_dtype(settings, self.device).itemsize, max(settings.fsdp_size, settings.ep_size)
        stored = min(getattr(self.config.dtype, "itemsize", 4), float_bytes)
        budget = args.token_budget or profile.token_budget
        gathers = shards > 1 and self.settings.trains_whole_layers
        work = Workload(
            profile=profile,
            float_bytes=float_bytes,
            expert_bytes=BYTES_PER_WEIGHT.get(settings.quantize or self.published or "", stored),
            tokens=min(budget, step_tokens or budget),
            checkpointing=bool(args.activation_checkpointing) or (gathers and args.checkpointing_is_automatic),
            optimizer=flags.get("optim", args.optimizer_name),
            retention=args.retains,
            shield=args.retains and args.shield,
            skips_held=max(shards, ranks.world_size()) == 1,
            shards=shards,
            is_replicated=ranks.world_size() > shards,
            overlay_shards=shards if gathers else 1,
            is_eager=settings.attn_implementation == "eager",
        )
        if (key := repr(settings)) not in self._known_shapes:
            self._known_shapes[key] = self._shapes(settings)
        return fitted(self._known_shapes[key], work, self.memory, longest, args)

    def _with(self, flags: Flags) -> RunSettings:
        return replace(self.settings, **{name: value for name, value in flags.items() if hasattr(self.settings, name)})

    def length_limit(self) -> Limit:
        return length_limit(self.config, lambda longest: self._footprint({}, longest, None).fits(self.memory))

    def plan(self, longest: int, step_tokens: int | None = None) -> Plan:
        """`longest` is the longest example, which no pass can be smaller than."""
        plan = self._with_economies({}, longest, step_tokens)
        if not plan.fits:
            savings = _cumulative(self._savings(plan.footprint.shapes.depth, longest))[1:]
            plan.advised = next((f for f in savings if self._with_economies(f, longest, step_tokens).fits), None)
            plan.last_resort = "" if plan.advised else self._last_resort(longest, step_tokens)
        return plan

    def _with_economies(self, given: Flags, longest: int, step_tokens: int | None) -> Plan:
        """The first that fits, or else the one without any."""
        plans = []
        for own in _cumulative(self._economies(given)):
            footprint = self._footprint(given | own, longest, step_tokens)
            plans.append(Plan(footprint, self._with(given | own), self.memory, own))
            if plans[-1].fits:
                return plans[-1]
        return plans[0]

    def _last_resort(self, longest: int, step_tokens: int | None) -> str:
        def first_that_fits(remedies: Iterable[tuple[str, Flags, int]]) -> list[str]:
            for words, flags, length in remedies:
                if self._with_economies(flags, length, step_tokens).fits:
                    return [words]
            return []

        lengths = [longest // part for part in _FACTORS if longest // part >= _SHORTEST_ADVISED]
        remedies = first_that_fits((f"shorter rows (--max_length {length})", {}, length) for length in lengths)
        if not (self.published or self.settings.quantize):
            remedies += first_that_fits(
                (f"{count} devices (--fsdp_size {count})", {"fsdp_size": count, "ep_size": 1}, longest)
                for count in _FACTORS
            )
        return f"It needs {', or '.join([*remedies, 'a larger device or a smaller model'])}."

    def _economies(self, given: Flags) -> list[tuple[str, str | int]]:
        """On a GPU, flags that cost little and that the user has not named."""
        settings, args = self.settings, self.args
        if not profile_of(self.device).is_gpu or method_of(settings) != "lora":
            return []
        economies: list[tuple[str, str | int]] = [("optim", _LEAN_ADAM)] if find_spec("bitsandbytes") else []
        economies += [("lora_rank", settings.lora_rank // 2)] * (settings.lora_rank > 1)
        return [(name, value) for name, value in economies if name in args.open_flags and name not in given]

    def _savings(self, layers: int, longest: int) -> list[tuple[str, str | int]]:
        """From the least loss of quality to the most."""
        settings, savings = self.settings, list[tuple[str, str | int]]()
        if (self.args.token_budget or 0) > longest:
            savings.append(("token_budget", longest))
        if not (self.args.checkpointing_is_automatic or self.args.activation_checkpointing):
            savings.append(("activation_checkpointing", True))
        if "optim" not in dict(self._economies({})) and not (settings.sharded and settings.trains_whole_layers):
            savings.append(("optim", "adafactor" if self.settings.trains_whole_layers else _LEAN_ADAM))
        if settings.quantize != "nf4" and not settings.sharded and not self.published:
            savings += [("quantize", "int8"), ("quantize", "nf4")]
        return savings + [("layers", f"last:{layers // part}") for part in (2, 4, 8) if layers // part]


def _cumulative(steps: list[tuple[str, str | int]]) -> list[Flags]:
    """None of the steps, then the first, then the first two, and so on."""
    return [dict(steps[:count]) for count in range(len(steps) + 1)]
