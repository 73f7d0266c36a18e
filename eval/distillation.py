"""Study's written answers against context distillation: the base's whole predictions, with the page in view.

Both train plain LoRA on the same material, from a generated corpus that `eval.documents` does not use.
"""

import argparse
import gc
from pathlib import Path

import torch
from torch import Tensor, nn

from eval.common import GRANITE, markdown
from eval.corpora import Corpus
from eval.corpora.generated import generated
from eval.documents import answers_of, score
from moe_ft import MoEAdapter, MoETrainer, MoETrainingArguments, load_model
from moe_ft.data.documents.material import items_of
from moe_ft.engine import hardware
from moe_ft.engine.runner import Runner
from moe_ft.example import Example
from moe_ft.files import read_json, write_json, write_text
from moe_ft.loading import load_tokenizer
from moe_ft.retention.teacher import Teacher
from moe_ft.study import prompts

_SEED = 100


class DistillingTrainer(MoETrainer):
    """Pages, restatements and refusals keep their ordinary loss."""

    def read_with_pages(self, corpus: Corpus) -> None:
        encoder, closed_book, open_book = self.job.encoder, [], []
        for item in [item for item in items_of(self.material) if item.kind == "question"]:
            (closed,) = encoder.load([{"prompt": item.question, "completion": item.text}])
            ask = prompts.answer(corpus.pages[Path(item.file).name], item.question)
            prompt = encoder.tokens.encode(encoder.prompt_text(ask.conversation))
            closed_book.append(closed)
            open_book.append(Example.of([*prompt, *closed.ids[closed.labelled]], len(prompt)))
        self.teacher = Teacher.record(Runner.base_of(self.model), open_book, "Reading with the pages")
        self.places = {example.ids.tobytes(): place for place, example in enumerate(closed_book)}

    def training_step(self, model: nn.Module, inputs: dict[str, list[Example]], num_items_in_batch: int = 1) -> Tensor:
        answers = [example for example in inputs["examples"] if example.ids.tobytes() in self.places]
        others = [example for example in inputs["examples"] if example.ids.tobytes() not in self.places]
        total = super().training_step(model, {"examples": others}, num_items_in_batch) if others else torch.zeros(())
        places = [self.places[example.ids.tobytes()] for example in answers]
        for batch in self.runner.batches(answers):
            with self.runner.packing():
                divergence, _ = self.teacher.divergence(places, batch, *self.runner.forward(batch, labelled_only=True))
                self.accelerator.backward(divergence / num_items_in_batch)
            total = divergence.detach() / num_items_in_batch + total
        return total


def _train(kind: type[MoETrainer], options: argparse.Namespace, corpus: Corpus, run: Path) -> None:
    adapter, tokenizer = MoEAdapter(load_model(options.model)).add_lora(), load_tokenizer(options.model)
    args = MoETrainingArguments(str(run), replay="none", save_strategy="no", study_questions=options.questions)
    trainer = kind(adapter.model, args, options.output_dir / "pages", processing_class=tokenizer)
    if isinstance(trainer, DistillingTrainer):
        trainer.read_with_pages(corpus)
    trainer.train()
    adapter.save_pretrained(run)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("results/distillation"))
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--pages", type=int, default=6)
    parser.add_argument("--questions", type=int, default=20_000, help="At most, as for `moe-ft train`.")
    options = parser.parse_args(arguments)
    hardware.prepare_process()
    corpus, table = generated(_SEED, options.pages, asked=6), [["Learns from", "Right", "Invented"]]
    for name, text in corpus.pages.items():
        write_text(options.output_dir / "pages" / name, text)
    for name, kind in {"written answers": MoETrainer, "distillation": DistillingTrainer}.items():
        run, answers = options.output_dir / name, options.output_dir / f"{name}.json"
        if not answers.exists():
            _train(kind, options, corpus, run)
            gc.collect()
            write_json(answers, answers_of(str(run), corpus)["answers"])
        table.append([name, *score(read_json(answers), corpus)])
    print(markdown(table))


if __name__ == "__main__":
    main()
