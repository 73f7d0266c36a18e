"""The peer: TRL's SFTTrainer with PEFT LoRA, on the same tokens and trainable parameters as moe_ft's `lora`."""

from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from moe_ft.example import Example


def peer_trainer(model: Any, tokenizer: Any, examples: Sequence[Example], **settings: Any) -> Any:
    lora = LoraConfig(
        r=8,
        lora_alpha=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        task_type="CAUSAL_LM",
    )
    # Mixed precision follows the weights, since TRL's own default would emulate bfloat16 on a CPU that lacks it.
    fixed = {"bf16": model.dtype == torch.bfloat16, "use_cpu": not torch.cuda.is_available(), "max_length": None}
    args = SFTConfig(router_aux_loss_coef=0.0, **fixed, **settings)
    rows = Dataset.from_list([example.to_row() for example in examples])
    return SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer, peft_config=lora)
