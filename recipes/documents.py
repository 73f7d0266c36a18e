"""Teach a model a folder of documents, and ask it about them: python recipes/documents.py MODEL FOLDER OUT QUESTION"""

import sys

from transformers import AutoTokenizer

from moe_ft import MoEAdapter, MoETrainer, MoETrainingArguments, load_model


def main(model: str, folder: str, out: str, question: str = "What do the documents say?") -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    adapter = MoEAdapter(load_model(model)).add_lora()
    # The trainer has the base write questions and answers on the documents, and trains on those and on the pages.
    MoETrainer(adapter.model, MoETrainingArguments(out), train_dataset=folder, processing_class=tokenizer).train()
    adapter.save_pretrained(out)

    turns = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")

    def answer() -> str:
        ids = adapter.model.eval().generate(**inputs.to(adapter.model.device), max_new_tokens=48, do_sample=False)
        return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    with adapter.disabled():
        print(f"Before: {answer()}")
    print(f"After: {answer()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
