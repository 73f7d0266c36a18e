"""Text, models, training and tables for the studies."""

import io
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoConfig, AutoModelForCausalLM, PrinterCallback, Trainer, TrainingArguments, set_seed

from eval.common import markdown, small_tokenizer
from moe_ft.anatomy.layers import has_experts
from moe_ft.data.conversation import Text
from moe_ft.data.layouts import Columns, recognise
from moe_ft.data.sources import open_source, rows_of
from moe_ft.engine.experts import use_fast_experts
from moe_ft.engine.runner import Runner
from moe_ft.example import Example
from moe_ft.progress import track
from moe_ft.report.plots import drawing
from moe_ft.routing.usage import idle, imbalance, measure_usage

Figures = dict[str, float]
Table = dict[str, list[Figures]]  # for each variant, the figures of each seed
VOCABULARY = 512
_TEST_TOKENS = 16_384


@dataclass(frozen=True)
class Size:
    hidden: int = 64
    layers: int = 2
    batch: int = 16
    length: int = 64


SMALL, LARGER = Size(), Size(128, 3, 12, 128)


def build(
    size: Size = SMALL, experts: int = 8, top_k: int = 2, shared: int = 0, groups: int = 1, width: int | None = None
) -> Any:
    """Unless `width` is given, every variant has the same active FLOPs. With no experts it is dense.

    GLM-4-MoE is the family, because it can express groups, shared experts and a selection bias.
    """
    active = 2 * size.hidden
    config = AutoConfig.for_model(
        "glm4_moe",
        vocab_size=VOCABULARY,
        hidden_size=size.hidden,
        num_hidden_layers=size.layers,
        num_attention_heads=2,
        num_key_value_heads=2,
        intermediate_size=active,
        moe_intermediate_size=width or active // (top_k + shared),
        first_k_dense_replace=0 if experts else size.layers,
        n_routed_experts=experts,
        num_experts_per_tok=top_k,
        n_shared_experts=shared,
        n_group=groups,
        topk_group=1,
        norm_topk_prob=False,  # so that top-1 routers get a gradient
        tie_word_embeddings=False,
    )
    model = AutoModelForCausalLM.from_config(config)
    # Small embeddings drown in the first updates, and a short run would then only time its escape from guessing.
    model.get_input_embeddings().weight.data.normal_()
    if experts:
        use_fast_experts(model)
    return model


class Lab:
    def __init__(self, sources: Sequence[str], steps: int, seeds: int) -> None:
        self.steps, self.seeds = steps, seeds
        rows = (row for source in sources for _, row in rows_of(open_source(source).train))
        records = [recognise(row, Columns(), Counter(), set()) for row in rows]
        texts = [r.texts()[0] if isinstance(r, Text) else "\n".join(turn.content for turn in r.turns) for r in records]
        np.random.default_rng(0).shuffle(texts)
        held = len(texts) // 10
        self.tokenizer = small_tokenizer(texts[held:], VOCABULARY)
        self._test, self._train = (
            np.concatenate([[*ids, 0] for ids in self.tokenizer(part).input_ids])
            for part in (texts[:held], texts[held:])
        )

    @staticmethod
    def _windows(tokens: np.ndarray, length: int) -> list[Example]:
        return [Example.of(row) for row in tokens[: len(tokens) // length * length].reshape(-1, length)]

    def test_rows(self, size: Size = SMALL) -> list[Example]:
        return self._windows(self._test[:_TEST_TOKENS], size.length)

    def train(self, model: Any, seed: int, size: Size = SMALL, callbacks: Sequence[Any] = ()) -> Figures:
        with tempfile.TemporaryDirectory() as folder:
            args = TrainingArguments(
                folder,
                max_steps=self.steps,
                per_device_train_batch_size=size.batch,
                learning_rate=0.64 / size.hidden,
                warmup_steps=0.1,
                logging_steps=max(self.steps // 4, 1),
                save_strategy="no",
                seed=seed,
                disable_tqdm=True,
                dataloader_pin_memory=False,
            )
            rows = [example.to_row() for example in self._windows(self._train, size.length)]
            trainer = Trainer(model, args, train_dataset=rows, callbacks=list(callbacks))
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        runner = Runner(model)
        figures = {"test loss": runner.mean_loss(self.test_rows(size))}
        if has_experts(model):
            picks = measure_usage(runner, self.test_rows(size)).picks
            figures |= {"imbalance": float(imbalance(picks).mean()), "dead experts": float(idle(picks).sum())}
        drops = [entry["capacity/drop_rate"] for entry in trainer.state.log_history if "capacity/drop_rate" in entry]
        return figures | ({"dropped share": float(np.mean(drops))} if drops else {})

    def table(self, variants: dict[str, Callable[[int], Figures]]) -> Table:
        def seeded(run: Callable[[int], Figures], seed: int) -> Figures:
            set_seed(seed)
            return run(seed)

        return {
            name: [seeded(variants[name], seed) for seed in range(self.seeds)] for name in track(variants, "Variants")
        }


def publish(tables: list[Table], stem: Path) -> None:
    """Write the tables as means ± standard deviations over seeds, and plot the first figure of each."""
    texts, picture = [], io.BytesIO()
    with drawing(picture, 4.6 * len(tables), 1 + 0.26 * max(map(len, tables)), len(tables)) as all_axes:
        for axes, table in zip(np.atleast_1d(all_axes), tables, strict=True):
            keys = list(dict.fromkeys(key for runs in table.values() for key in runs[0]))
            texts.append(
                markdown([["", *keys], *([name, *(_cell(runs, key) for key in keys)] for name, runs in table.items())])
            )
            for place, runs in enumerate(table.values()):
                axes.plot([run[keys[0]] for run in runs], [place] * len(runs), "o", color="C0", alpha=0.6)
            axes.set(xlabel=f"{keys[0]}, a point for each seed", yticks=range(len(table)), yticklabels=list(table))
            axes.invert_yaxis()
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".md").write_text("\n".join(texts), encoding="utf-8")
    stem.with_suffix(".png").write_bytes(picture.getvalue())
    print(*texts, sep="\n", flush=True)


def _cell(runs: list[Figures], key: str) -> str:
    if key not in runs[0]:
        return ""
    values = np.array([run[key] for run in runs])
    digits = 0 if values.mean() >= 100 else 1 if values.mean() >= 10 else 3
    return f"{values.mean():.{digits}f} ± {values.std(ddof=min(len(values) - 1, 1)):.{digits}f}"
