"""Times moe_ft beside TRL with PEFT. Contenders take turns, each in its own process.

`default` is LoRA with retention. The other methods run without it.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, TrainerCallback, set_seed

from eval.common import GRANITE, markdown, small_tokenizer
from eval.shapes import PUBLISHED, config_of, random_model
from moe_ft import MoEAdapter, MoETrainer, MoETrainingArguments, load_model
from moe_ft.anatomy.layers import find_layers
from moe_ft.data.encoder import Encoder
from moe_ft.data.suite import built_in_suite
from moe_ft.engine import hardware
from moe_ft.engine.runner import Runner
from moe_ft.example import Example
from moe_ft.loading import load_tokenizer
from moe_ft.routing.usage import measure_usage
from moe_ft.settings import RunSettings
from moe_ft.training.configure import configure

PEERS: dict[str, dict[str, Any]] = {
    "trl-default": {},
    "trl-no-checkpointing": {"gradient_checkpointing": False},
    "trl-grouped": {"gradient_checkpointing": False, "train_sampling_strategy": "group_by_length"},
}
METHODS = ("default", "lora", "plugin", "experts", "last", "full")
COLUMNS = ("Case", "Contender", "Tokens/s", "Whole command, s", "Peak GB", "Of product rate", "Mean loss", "Trainable")


def rows(options: argparse.Namespace, shape: str, kind: str, tokenizer: Any, count: int) -> list[Example]:
    rng = np.random.default_rng(0)
    if shape != "granite":  # random tokens, and no shared prefix
        lengths = rng.integers(40, 120, count) if kind == "chat" else [options.length] * count
        return [
            Example.of(rng.integers(1, config_of(shape).vocab_size, n), n * 3 // 4 if kind == "chat" else 1)
            for n in lengths
        ]
    encoder, source = Encoder(tokenizer), getattr(options, kind)
    examples = encoder.load(source) if source else built_in_suite(encoder)["chat" if kind == "chat" else "prose"]
    if kind == "chat":
        return [examples[int(place)] for place in np.resize(rng.permutation(len(examples)), count)]
    return [Example.of(row) for row in np.resize(np.concatenate([e.ids for e in examples]), (count, options.length))]


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(now())


def now() -> float:
    hardware.synchronize(hardware.default_device())
    return time.perf_counter()


def active_parameters(model: Any) -> int:
    layers = find_layers(model)
    unused = sum(
        p.numel() * (1 - layer.top_k / layer.num_experts) for layer in layers for p in layer.experts.parameters()
    )
    lookup = 0 if model.config.tie_word_embeddings else model.get_input_embeddings().weight.numel()
    return int(model.num_parameters() - unused - lookup)


def work(options: argparse.Namespace, case: str, contender: str, folder: str) -> dict[str, Any]:
    hardware.reuse_freed_memory()
    set_seed(0)
    (shape, kind), device = case.split(":"), hardware.default_device()
    dtype, batch = hardware.default_dtype(device), options.chat_batch if kind == "chat" else options.text_batch
    if shape != "granite":
        model, tokenizer = random_model(shape, options.layers, dtype, device), small_tokenizer()
    else:
        stock = contender in PEERS
        model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=dtype).to(device) if stock else load_model(GRANITE)
        tokenizer = load_tokenizer(GRANITE)
    examples = rows(options, shape, kind, tokenizer, batch * options.steps)
    active, clock = active_parameters(model), Clock()
    settings = {
        "output_dir": folder,
        "max_steps": options.steps,
        "per_device_train_batch_size": batch,
        "learning_rate": options.learning_rate,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "logging_steps": options.steps,
        "report_to": "none",
    }
    if contender in PEERS:
        from eval.peer import peer_trainer

        trainer = peer_trainer(model, tokenizer, examples, **settings | PEERS[contender])
    else:
        adapter = MoEAdapter(model)
        configure(
            adapter.model.overlay,
            RunSettings(),
            "lora" if contender == "default" else contender,
            lambda: measure_usage(Runner.base_of(adapter), examples[:1]),
        )
        adapter.model.rebuild()
        if contender == "plugin":
            adapter.warm_up(examples, tokenizer, replay=None, tokens=256, steps=())
        own = {"default": {"replay": "self"}, "full": {"optim": "adafactor"}}.get(contender, {})
        trainer = MoETrainer(
            adapter.model,
            MoETrainingArguments(**settings | {"replay": "none"} | own),
            examples,
            processing_class=tokenizer,
        )
    trainer.add_callback(clock)
    loss = trainer.train().training_loss
    # The first step pays for fresh memory and compilation. With rows reordered, it counts as an average one.
    first = examples[:batch]
    total = sum(map(len, examples))
    timed = total * (1 - 1 / options.steps) if contender == "trl-grouped" else total - sum(map(len, first))
    speed, memory = timed / (clock.times[-1] - clock.times[0]), hardware.peak_memory(device)
    trainable = sum(tensor.numel() for tensor in trainer.model.parameters() if tensor.requires_grad)
    # Two operations for each active weight going forward, and two for the gradient of its input.
    share = speed * 4 * active / hardware.product_rate(dtype, device)
    return {"speed": speed, "memory": memory, "share": share, "loss": loss, "trainable": trainable}


def _work_quietly(options: argparse.Namespace, case: str, contender: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere:
        for stream in (sys.__stdout__, sys.__stderr__):
            os.dup2(nowhere.fileno(), stream.fileno())
        return work(options, case, contender, folder)


def timed_process(options: argparse.Namespace, case: str, contender: str) -> dict[str, Any] | None:
    """None if it ran out of memory. On a GPU, imports would take longer than the work, so they are done once."""
    context = multiprocessing.get_context("forkserver" if hardware.has_gpu() else "spawn")
    context.set_forkserver_preload(["eval.speed", "eval.peer"])
    start = time.perf_counter()
    with ProcessPoolExecutor(1, context) as pool, suppress(BrokenProcessPool, torch.OutOfMemoryError):
        return pool.submit(_work_quietly, options, case, contender).result() | {"seconds": time.perf_counter() - start}
    return None


def main(arguments: list[str]) -> None:
    on_gpu = hardware.has_gpu()
    shapes = PUBLISHED if on_gpu else ("granite", "8-large", "128-small")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=[f"{s}:{kind}" for s in shapes for kind in ("chat", "text")])
    parser.add_argument("--contenders", nargs="+", default=["lora", *PEERS], choices=[*METHODS, *PEERS])
    parser.add_argument("--chat", help="Granite's chat rows; by default the built-in suite's.")
    parser.add_argument("--text", help="Granite's plain text; by default the built-in suite's.")
    parser.add_argument("--chat_batch", type=int, default=64 if on_gpu else 8)
    parser.add_argument("--text_batch", type=int, default=2 if on_gpu else 1)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=11, help="The first is not timed.")
    parser.add_argument("--layers", type=int, help="Of a random model; by default all of its shape's.")
    parser.add_argument("--learning_rate", type=float, default=1e-4)
    parser.add_argument("--rounds", type=int, default=1, help="The fastest round of each contender counts.")
    options = parser.parse_args(arguments)
    print(markdown([COLUMNS]), end="")
    for case in options.cases:
        rounds = [[timed_process(options, case, name) for name in options.contenders] for _ in range(options.rounds)]
        for name, results in zip(options.contenders, zip(*rounds, strict=True), strict=True):
            best = max(filter(None, results), key=lambda result: result["speed"], default=None)
            row = "{speed:.0f} | {seconds:.0f} | {gb:.1f} | {share:.0%} | {loss:.3f} | {trainable:,}"
            cells = row.format(gb=best["memory"] / 1e9, **best) if best else "out of memory | | | | |"
            print(f"| {case} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
