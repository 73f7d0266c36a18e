"""DPO with TRL's trainer and retention: python recipes/dpo.py MODEL PAIRS_JSONL OUT

Rows have a `prompt`, a `chosen` and a `rejected`. To go on from a run, use `MoEAdapter.from_pretrained(run)`.
"""

import sys

from datasets import load_dataset
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer

from moe_ft import MoEAdapter, load_model, protect


def main(model: str, data: str, out: str) -> None:
    adapter = MoEAdapter(load_model(model)).add_lora()
    trainer = DPOTrainer(
        adapter.model,
        args=DPOConfig(out, num_train_epochs=1, learning_rate=1e-4, adam_beta1=0.6, bf16=False),
        train_dataset=load_dataset("json", data_files=data, split="train"),
        processing_class=AutoTokenizer.from_pretrained(model),
    )
    protect(trainer).train()
    adapter.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
