"""Teach a new language with new experts: python recipes/plugin_experts.py MODEL DATA OUT"""

import sys

from transformers import AutoTokenizer

from moe_ft import MoEAdapter, MoETrainer, MoETrainingArguments, load_model


def main(model: str, data: str, out: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    adapter = MoEAdapter(load_model(model)).add_experts(2)
    adapter.warm_up(data, tokenizer)
    args = MoETrainingArguments(out, num_train_epochs=1)
    MoETrainer(adapter.model, args, train_dataset=data, processing_class=tokenizer).train()
    adapter.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
