"""LoRA with retention, then a stock checkpoint: python recipes/lora.py MODEL DATA OUT"""

import sys

from transformers import AutoTokenizer

from moe_ft import MoEAdapter, MoETrainer, MoETrainingArguments, load_model, measure_forgetting


def main(model: str, data: str, out: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    adapter = MoEAdapter(load_model(model)).add_lora(rank=8)
    args = MoETrainingArguments(out, num_train_epochs=1)
    MoETrainer(adapter.model, args, train_dataset=data, processing_class=tokenizer).train()
    adapter.save_pretrained(out)

    for domain, figures in measure_forgetting(adapter, tokenizer, tokens=1000).items():
        print(f"{domain}: KL {figures['kl']:.4f}")
    adapter.merge().save_pretrained(f"{out}/merged")
    tokenizer.save_pretrained(f"{out}/merged")


if __name__ == "__main__":
    main(*sys.argv[1:])
