"""Watch routing and hold a TRL run to its base, without MoEAdapter: python recipes/trl_callbacks.py MODEL JSONL OUT"""

import sys

from datasets import load_dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from moe_ft.callbacks import AnchorCallback, RoutingMonitorCallback


def main(model: str, data: str, out: str) -> None:
    trainer = SFTTrainer(
        model,
        SFTConfig(out, num_train_epochs=1, bf16=False, logging_steps=5),
        train_dataset=load_dataset("json", data_files=data, split="train"),
        peft_config=LoraConfig(target_modules=["q_proj", "v_proj"]),
        callbacks=[RoutingMonitorCallback(), AnchorCallback()],
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main(*sys.argv[1:])
