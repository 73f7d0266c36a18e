"""Train the experts that a task relies on, and later their routers: python recipes/busiest_experts.py MODEL DATA OUT"""

import sys

from transformers import AutoTokenizer

from moe_ft import MoEAdapter, MoETrainer, MoETrainingArguments, load_model


def main(model: str, data: str, out: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    adapter = MoEAdapter(load_model(model)).select_experts(data, tokenizer, top_p=0.2).unfreeze_routers()
    args = MoETrainingArguments(out, num_train_epochs=1, router_unfreeze_at=0.5, router_learning_rate=1e-5)
    MoETrainer(adapter.model, args, train_dataset=data, processing_class=tokenizer).train()
    adapter.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
