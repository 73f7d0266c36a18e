"""GRPO with a checkable reward and retention: python recipes/grpo.py MODEL JSONL OUT

Rows have a `prompt`, and the `completion` that an answer should come close to.
"""

import sys
from difflib import SequenceMatcher

from datasets import load_dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from moe_ft import MoEAdapter, load_model, protect


def as_request(row: dict[str, str]) -> dict[str, object]:
    return {"prompt": [{"role": "user", "content": row["prompt"]}], "wanted": row["completion"]}


def closeness(completions: list[list[dict[str, str]]], wanted: list[str], **_: object) -> list[float]:
    answers = [turns[-1]["content"] for turns in completions]
    return [SequenceMatcher(None, answer, goal).ratio() for answer, goal in zip(answers, wanted, strict=True)]


def main(model: str, data: str, out: str) -> None:
    adapter = MoEAdapter(load_model(model)).add_lora()
    rows = load_dataset("json", data_files=data, split="train").map(as_request, remove_columns="completion")
    args = GRPOConfig(out, max_steps=20, num_generations=4, max_completion_length=16, learning_rate=1e-4, bf16=False)
    trainer = GRPOTrainer(
        adapter.model, closeness, args, train_dataset=rows, processing_class=AutoTokenizer.from_pretrained(model)
    )
    protect(trainer).train()
    adapter.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
