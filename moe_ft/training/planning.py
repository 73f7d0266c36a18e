"""What a run will need, from the model's config alone."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from moe_ft.anatomy.classes import weightless_model
from moe_ft.data.encoder import Limit
from moe_ft.engine.hardware import default_dtype
from moe_ft.engine.state import default_token_budget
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
from moe_ft.training.memory_plan import GB, Shapes, Workload


def compute_dtype(settings: LoadSettings, device: torch.device) -> torch.dtype:
    return default_dtype(device) if settings.dtype == "auto" else getattr(torch, settings.dtype)


@dataclass
class Plan:
    shapes: Shapes
    work: Workload
    memory: float
    fits: bool
    flags: list[str] | None  # what to add so that it fits; None if nothing tried is enough

    @property
    def total(self) -> float:
        return sum(self.shapes.training(self.work).values())

    @property
    def advice(self) -> str:
        needs = f"Training needs about {self.total / GB:.1f} GB of the {self.memory / GB:.1f} GB on each device"
        if self.fits:
            return f"{needs}, so it fits."
        remedy = (
            f"Add: {' '.join(self.flags)}" if self.flags else "Use more devices with --fsdp_size, or a smaller model."
        )
        return f"{needs}, which is too much. {remedy}"


class Planner:
    def __init__(self, settings: RunSettings, args: MoETrainingArguments, device: torch.device, memory: float) -> None:
        self.settings, self.args, self.device, self.memory = settings, args, device, memory
        source, revision, added = settings.model, settings.revision, 0
        if is_overlay(source):  # an earlier run: its base, with its new experts
            earlier = OverlayConfig.read(source)
            source, revision, added = earlier.base_location(source), earlier.base_revision, earlier.new_experts
        self.config = read_config(source, revision, settings.trust_remote_code)
        self.published = take_quantization(self.config, source, revision).get("quant_method")
        self.model = weightless_model(self.config)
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

    def _work(
        self, shapes: Shapes, settings: RunSettings, optimizer: str, longest: int, step_tokens: int | None
    ) -> Workload:
        args, float_bytes = self.args, compute_dtype(settings, self.device).itemsize
        stored = min(getattr(self.config.dtype, "itemsize", 4), float_bytes)
        budget = args.token_budget or default_token_budget(self.device.type)
        work = Workload(
            device=self.device.type,
            float_bytes=float_bytes,
            expert_bytes=BYTES_PER_WEIGHT.get(settings.quantize or self.published or "", stored),
            tokens=min(budget, step_tokens or budget),
            checkpointing=bool(args.activation_checkpointing),
            optimizer=optimizer,
            retention=args.replay != "none",
            shards=max(settings.fsdp_size, settings.ep_size),
        )
        return shapes.fitted(work, self.memory, longest, args.token_budget is None, args.checkpointing_is_automatic)

    def length_limit(self) -> Limit:
        shapes, optimizer = self._shapes(self.settings), self.args.optimizer_name

        def fits(longest: int) -> bool:
            return shapes.fits(self._work(shapes, self.settings, optimizer, longest, None), self.memory)

        return length_limit(self.config, fits)

    def plan(self, longest: int, step_tokens: int | None = None) -> Plan:
        """`longest` is the longest example, which no pass can be smaller than."""
        settings, optimizer = self.settings, self.args.optimizer_name
        shapes = self._shapes(settings)
        work = self._work(shapes, settings, optimizer, longest, step_tokens)
        plan = Plan(shapes, work, self.memory, shapes.fits(work, self.memory), None)
        flags: dict[str, Any] = {}
        for flag, value in [] if plan.fits else self._savings(shapes.trained_layers):
            flags[flag] = value
            optimizer = flags.get("optim", optimizer)
            settings = replace(settings, **{key: value for key, value in flags.items() if key != "optim"})
            shapes = self._shapes(settings)
            if shapes.fits(self._work(shapes, settings, optimizer, longest, step_tokens), self.memory):
                plan.flags = [f"--{key} {str(value).lower()}" for key, value in flags.items()]
                break
        return plan

    def _savings(self, layers: int) -> list[tuple[str, str | bool]]:
        """From the least loss of quality to the most."""
        settings = self.settings
        whole = {"full", "last"} & set(settings.method.split("+"))
        savings: list[tuple[str, str | bool]] = [("optim", "adafactor" if whole else "adamw_bnb_8bit")]
        if settings.quantize != "nf4" and max(settings.fsdp_size, settings.ep_size) == 1 and not self.published:
            savings += [("quantize", "int8"), ("quantize", "nf4")]
        return savings + [("layers", f"last:{layers // part}") for part in (2, 4, 8) if layers // part]
