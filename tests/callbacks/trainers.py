"""The trainers that callbacks must work in."""

from datasets import Dataset
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from moe_ft import load_examples
from tests.tiny import chat_rows, tiny_tokenizer

SETTINGS = {
    "max_steps": 4,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
    "learning_rate": 1e-2,
}


def make_trainer(model, folder, callbacks, kind="Trainer", rows=None, **settings):
    tokenizer = tiny_tokenizer()
    data = Dataset.from_list([example.to_row() for example in load_examples(rows or chat_rows(), tokenizer)])
    common = {"train_dataset": data, "processing_class": tokenizer, "callbacks": callbacks}
    if kind == "SFTTrainer":
        return SFTTrainer(model, SFTConfig(folder, bf16=False, **SETTINGS | settings), **common)
    return Trainer(model, TrainingArguments(folder, **SETTINGS | settings), DataCollatorForSeq2Seq(tokenizer), **common)


def fit(*arguments, **settings):
    """Train, and return the entries logged during training."""
    trainer = make_trainer(*arguments, **settings)
    trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry]
