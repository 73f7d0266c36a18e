"""Opens what a command's model argument names: a run, a stock PEFT adapter, or a checkpoint."""

from functools import cached_property
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.utils import CHAT_TEMPLATE_FILE

from moe_ft.anatomy.layers import has_experts
from moe_ft.data.encoder import Encoder
from moe_ft.engine.experts import use_fast_experts
from moe_ft.engine.hardware import default_device
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.files import read_json
from moe_ft.loading import (
    base_checkpoint,
    load_model,
    load_served_tokenizer,
    load_tokenizer,
    load_trained,
    require_attention,
    use_attention,
)
from moe_ft.overlay.config import CONFIG_FILE, OverlayConfig, is_overlay
from moe_ft.overlay.model import OverlayModel
from moe_ft.publish.stock_peft import class_of_adapter, load_whole_adapter
from moe_ft.settings import DataSettings, LoadSettings
from moe_ft.storage.checkpoint import Checkpoint
from moe_ft.training.encoding import encoder_for, length_limit
from moe_ft.training.folder.run import RunFolder
from moe_ft.training.planning import compute_dtype


def peft_base(source: str) -> str | None:
    """The base that a stock PEFT adapter folder names, or None if `source` is not one."""
    file = Path(source, CONFIG_FILE)
    return (read_json(file).get("base_model_name_or_path") or "") if file.exists() else None


class Tuned:
    """No weights load until a model or a runner is asked for. Without a base, `checkpoint` is the model's own."""

    def __init__(self, load: LoadSettings, base: str | None = None, needs_base: bool = True) -> None:
        require_attention(load.attn_implementation, default_device())
        self.load, self.is_run = load, is_overlay(load.model)
        adapter_base = None if self.is_run else peft_base(load.model)
        self.is_peft, self._base = adapter_base is not None, base or adapter_base
        if self.is_run:
            self.checkpoint = base_checkpoint(load.model, base, load.trust_remote_code)
        elif self._base or not (needs_base or self.is_peft or RunFolder(load.model).holds_a_run()):
            self.checkpoint = Checkpoint(self._base or load.model, load.revision, load.trust_remote_code)
        elif checkpoints := RunFolder(load.model).checkpoints():
            raise UserError(f"The run in {load.model} has not finished. Name {checkpoints[max(checkpoints)]} instead.")
        else:
            raise UserError(
                f"{load.model} is not a finished moe_ft run, so name the model it was tuned from with --base."
            )

    def encoder(self, data: DataSettings) -> Encoder:
        """With the template that the tuned model is served with."""
        trust = self.load.trust_remote_code
        if self.is_run:
            tokenizer = load_served_tokenizer(self.load.model, trust_remote_code=trust, base=self.checkpoint.folder)
        else:
            tokenizer = load_tokenizer(self.checkpoint.folder, trust_remote_code=trust)
        own_template = Path(self.load.model, CHAT_TEMPLATE_FILE)
        if own_template.exists():
            tokenizer.chat_template = own_template.read_text(encoding="utf-8")
        return encoder_for(tokenizer, data, length_limit(self.checkpoint.config))

    def _loaded(self, checkpoint: Checkpoint, experts_on_disk: bool = False) -> PreTrainedModel:
        load, device = self.load, default_device()
        quantize = load.quantize or (OverlayConfig.read(load.model).quantize if self.is_run else None)
        options = compute_dtype(load, device), device, quantize, load.fsdp_size, load.ep_size
        return load_model(
            checkpoint, *options, experts_on_disk=experts_on_disk, attn_implementation=load.attn_implementation
        )

    @cached_property
    def overlay(self) -> OverlayModel:
        return load_trained(self.load.model, self._loaded(self.checkpoint))

    @cached_property
    def runner(self) -> Runner:
        load = self.load
        if self.is_run:
            return Runner(self.overlay)
        if not self.is_peft:
            own = Checkpoint(load.model, trust_remote_code=load.trust_remote_code) if self._base else self.checkpoint
            return Runner(self._loaded(own))
        # PEFT merges into plain tensors, in float32 so that small updates survive.
        kind = class_of_adapter(load.model, self.checkpoint.config) or type(self.checkpoint.model)
        stock = kind.from_pretrained(self.checkpoint.folder, dtype=torch.float32)
        merged = load_whole_adapter(stock, load.model, "Name the run or a merged export.").merge_and_unload()
        use_fast_experts(merged.to(default_device(), compute_dtype(load, default_device())))
        use_attention(merged, load.attn_implementation)
        return Runner(merged)

    @cached_property
    def base_runner(self) -> Runner:
        if self.is_run:
            return Runner.base_of(self.overlay)
        return Runner(self._loaded(self.checkpoint, experts_on_disk=not has_experts(self.checkpoint.model)))
