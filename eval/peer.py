"""The peer: TRL's SFTTrainer with PEFT LoRA, with the tokens and starting values of moe_ft's `lora`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel
from trl import SFTConfig, SFTTrainer

from moe_ft.example import Example
from moe_ft.methods import presets
from moe_ft.overlay.config import OverlayConfig
from moe_ft.overlay.tensors import Overlay
from moe_ft.publish.adapters import Adapter


def peer_trainer(model: Any, tokenizer: Any, examples: Sequence[Example], **settings: Any) -> Any:
    overlay = Overlay(model, OverlayConfig())
    presets.add_lora(overlay, 8, 16, presets.DEFAULT_LORA_TARGETS, None, None)
    overlay.rebuild()
    overlay.draw_low_rank(SFTConfig.seed)
    with tempfile.TemporaryDirectory() as folder:
        Adapter(overlay).write_for_peft(Path(folder))
        adapted = PeftModel.from_pretrained(model, folder, is_trainable=True)
    # Mixed precision follows the weights, since TRL's own default would emulate bfloat16 on a CPU that lacks it.
    fixed = {"bf16": model.dtype == torch.bfloat16, "use_cpu": not torch.cuda.is_available(), "max_length": None}
    args = SFTConfig(router_aux_loss_coef=0.0, **fixed, **settings)
    rows = Dataset.from_list([example.to_row() for example in examples])
    return SFTTrainer(adapted, args, train_dataset=rows, processing_class=tokenizer)
