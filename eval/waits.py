"""Times what users wait for apart from training steps."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from eval.common import GRANITE
from moe_ft import MoEAdapter, load_examples, load_model, measure_forgetting
from moe_ft.anatomy.layers import find_layers
from moe_ft.data.encoder import Encoder
from moe_ft.data.suite import built_in_suite
from moe_ft.engine import hardware
from moe_ft.engine.runner import Runner
from moe_ft.evaluation.forgetting import measured_part
from moe_ft.loading import load_tokenizer
from moe_ft.routing.usage import count_picks, watch_routing


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def _rows(count: int) -> list[dict[str, str]]:
    return [
        {"prompt": f"Signal {n * 7919}?", "completion": f"The ferry at berth {n} is leaving."} for n in range(count)
    ]


def help_text(_: argparse.Namespace) -> str:
    command = [sys.executable, "-m", "moe_ft", "train", "--help"]
    return f"{timed(lambda: subprocess.run(command, capture_output=True, check=True))[1]:.2f} s"


def data(options: argparse.Namespace) -> str:
    tokenizer, rows, results = load_tokenizer(options.model), _rows(1000), []
    for count in options.rows:
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            file.writelines(json.dumps(rows[number % len(rows)]) + "\n" for number in range(count))
            file.flush()
            seconds = timed(lambda: load_examples(file.name, tokenizer))[1]
        results.append(
            f"{count:,} chat rows in {seconds:.1f} s, peak {hardware.peak_memory(torch.device('cpu')) / 1e9:.2f} GB"
        )
    return "; ".join(results)


def evaluation(options: argparse.Namespace) -> str:
    """Against a loop over rows with two stock models, which must give the same KL."""
    tokenizer, device = load_tokenizer(options.model), hardware.default_device()
    rows = measured_part(built_in_suite(Encoder(tokenizer))["chat"], options.tokens)
    adapter = MoEAdapter(load_model(options.model)).add_lora()
    for piece, _, tensor in adapter.model.overlay.items():
        if piece == "lora_b":
            tensor.data.normal_(std=0.01)
    figures, ours = timed(lambda: measure_forgetting(adapter, tokenizer, {"chat": rows})["chat"])
    models = (
        AutoModelForCausalLM.from_pretrained(options.model, dtype=hardware.default_dtype(device)).to(device),
        adapter.merge(),
    )

    @torch.no_grad()
    def loop() -> float:
        total = 0.0
        for row in rows:
            ids = torch.tensor(row.ids, device=device)[None]
            old, new = (model(ids).logits[0, :-1][row.labelled[1:]].float().log_softmax(-1) for model in models)
            total += float((old.exp() * (old - new)).sum())
        return total / figures["tokens"]

    kl, theirs = timed(loop)
    return f"{ours:.1f} s for KL {figures['kl']:.4f}; the plain loop {theirs:.1f} s for KL {kl:.4f}"


def monitoring(options: argparse.Namespace) -> str:
    """The monitor's own work against one training pass, which is too noisy to time twice and subtract."""
    adapter = MoEAdapter(load_model(options.model)).add_lora()
    runner = Runner(adapter)
    batch = runner.batch(load_examples(_rows(16), load_tokenizer(options.model)))

    def step() -> None:
        hidden, head = runner.forward(batch, labelled_only=True)
        head.cross_entropy(hidden, batch.targets).backward()

    with watch_routing(find_layers(adapter)) as latest:
        whole = timed(step)[1]
    width = adapter.layers[0].width
    counting = timed(lambda: [count_picks(picks, weights, batch.uses, width) for _, picks, weights in latest.values()])[
        1
    ]
    return f"{counting / whole:.2%} of a step"


WAITS = {"help": help_text, "data": data, "evaluation": evaluation, "monitoring": monitoring}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WAITS, default=list(WAITS))
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--rows", nargs="+", type=int, default=[10_000, 1_000_000])
    parser.add_argument("--tokens", type=int, default=1000)
    options = parser.parse_args(arguments)
    hardware.reuse_freed_memory()
    for name in options.only:
        print(f"{name}: {WAITS[name](options)}", flush=True)


if __name__ == "__main__":
    main()
