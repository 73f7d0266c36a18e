"""The module that trainers see: a PeftModel whose adapter is the overlay."""

import hashlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from peft import LoraConfig, PeftModelForCausalLM
from peft.utils.constants import DUMMY_TARGET_MODULES
from torch import Tensor

from moe_ft.anatomy.layers import find_layers, stock_model
from moe_ft.errors import UserError
from moe_ft.files import PathLike
from moe_ft.overlay.config import OverlayConfig, absolute_source
from moe_ft.overlay.fold import merged_model
from moe_ft.overlay.hooks import OverlayHooks
from moe_ft.overlay.tensors import Overlay
from moe_ft.ranks import whole
from moe_ft.storage.stacks import StoredStack, weight_sample


def fingerprint(base: Any) -> str:
    """Identifies the weights, whatever their float type, quantisation or sharding."""
    samples = {name: weight_sample(whole(tensor.detach())) for name, tensor in base.named_parameters()}
    samples |= {name: module.sample for name, module in base.named_modules() if isinstance(module, StoredStack)}
    return digest_of(samples)


def digest_of(samples: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(samples):
        digest.update(samples[name].view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


class OverlayModel(PeftModelForCausalLM):
    """Being a PeftModel makes Trainer and SFTTrainer save, resume and disable the overlay alone."""

    def __init__(self, base: Any, config: OverlayConfig | None = None) -> None:
        if any(layer.low_rank for layer in find_layers(base)) or hasattr(base, "peft_config"):
            raise UserError("This model already carries an adapter. Merge that first, or load the model again.")
        identity = fingerprint(base)
        if config is None:
            config = OverlayConfig(
                base_model=absolute_source(base.name_or_path),
                base_revision=getattr(base.config, "_commit_hash", None),
                base_fingerprint=identity,
                quantize=getattr(base, "expert_quantization", None),
            )
        require_base(config, identity)
        super().__init__(base, LoraConfig(target_modules=DUMMY_TARGET_MODULES, task_type="CAUSAL_LM"))
        base.requires_grad_(False)
        self.overlay = Overlay(base, config)
        self.hooks = OverlayHooks(self.overlay)
        self.train(base.training)

    def rebuild(self) -> None:
        self.overlay.rebuild()
        self.hooks.refresh()

    def disable_adapter(self) -> AbstractContextManager[None]:
        return self.hooks.switched("off")

    def save_pretrained(self, save_directory: PathLike, **_: Any) -> None:
        self.overlay.save(save_directory)

    def load_adapter(self, model_id: PathLike, *_: Any, **__: Any) -> None:
        saved = OverlayConfig.read(model_id)
        require_base(saved, self.overlay.config.base_fingerprint)
        for key in ("lora_alpha", "lora_experts", "selected_experts"):  # the rest shows in the tensors' shapes
            if getattr(saved, key) != getattr(self.overlay.config, key):
                raise UserError(f"{model_id} was saved with another {key} than this overlay has.")
        self.overlay.load(model_id)
        self.overlay.config.warmed_up = saved.warmed_up

    def merge_and_unload(self, **_: Any) -> Any:
        return merged_model(self.overlay)


def require_base(config: OverlayConfig, identity: str) -> None:
    if config.base_fingerprint != identity:
        revision = f" at revision {config.base_revision}" if config.base_revision else ""
        raise UserError(
            f"This overlay was trained on another base model: {config.base_model}{revision}, whose weights have "
            f"the fingerprint {config.base_fingerprint}, not {identity}."
        )


def overlay_model_of(model: Any) -> OverlayModel | None:
    """The OverlayModel in an MoEAdapter or a DDP wrapper, if there is one."""
    for candidate in (model, vars(model).get("model"), vars(model).get("_modules", {}).get("module")):
        if isinstance(candidate, OverlayModel):
            return candidate
    return None


def identity_of(model: Any) -> str:
    """Equal for models whose base computes the same function."""
    wrapped = overlay_model_of(model)
    if wrapped is None:
        return fingerprint(stock_model(model))
    return wrapped.overlay.config.base_fingerprint + (wrapped.overlay.config.quantize or "")
