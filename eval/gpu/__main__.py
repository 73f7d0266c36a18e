"""Everything to run on a GPU, on published models' shapes with random weights. It needs no network.

Each part is meant to take under eight minutes: `check` compares the kernels with the plain path, `run` is a whole
default run beside its plan, and `speed` times training beside TRL with PEFT. Without a part, all run in that order.
"""

import argparse
import gc
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from eval import speed
from eval.common import markdown, small_tokenizer
from eval.shapes import PUBLISHED, SHAPES, quantised_like, random_model
from moe_ft import MoEAdapter
from moe_ft.anatomy.layers import find_layers
from moe_ft.cli.main import main as moe_ft
from moe_ft.data.encoder import Encoder
from moe_ft.data.suite import built_in_suite
from moe_ft.engine import hardware, trials
from moe_ft.engine.runner import Runner
from moe_ft.engine.state import state_of
from moe_ft.example import Example
from moe_ft.files import read_json, write_json

_CHECKED_LAYERS = 4  # the fewest that have every kind of layer
_LEAST_SIMILARITY = 0.98
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def _gradient(adapter: MoEAdapter, examples: list[Example]) -> torch.Tensor:
    runner = Runner(adapter)
    adapter.model.zero_grad()
    for batch in runner.batches(examples):
        with runner.packing():
            hidden, head = runner.forward(batch, labelled_only=True)
            head.cross_entropy(hidden, batch.targets).backward()
    return torch.cat([tensor.grad.flatten() for tensor in adapter.model.overlay.parameters()])


def _hold_routing(adapter: MoEAdapter) -> None:
    """Random routers are nearly tied, so rounding would change their picks. Here a pick follows the position."""

    def by_position(_: object, arguments: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        hidden, picks, weights = arguments
        slots = torch.arange(picks.numel(), device=picks.device).view_as(picks)
        return hidden, slots % (layer.num_experts - 1), weights

    for layer in find_layers(adapter):
        layer.experts.register_forward_pre_hook(by_position)


def check(options: argparse.Namespace) -> bool:
    rng, rows, device = np.random.default_rng(0), [], hardware.default_device()
    shared = rng.integers(1, 300, 40)
    examples = [Example.of([*shared, *rng.integers(1, 300, length)], 30) for length in (7, 60, 61, options.length)]
    for shape in options.shapes:
        model = random_model(shape, min(_CHECKED_LAYERS, SHAPES[shape][1]), torch.bfloat16, device)
        quantised_like(model, SHAPES[shape][2])
        adapter = MoEAdapter(model).add_lora()
        for b in adapter.model.overlay.of_piece("lora_b").values():
            b.data.normal_(std=0.01)
        _hold_routing(adapter)
        fast = _gradient(adapter, examples)
        state_of(model).keeps_stock_attention = True
        with patch.object(hardware, "has_fast_kernels", lambda _: False):
            rows.append([shape, round(float(torch.cosine_similarity(fast, _gradient(adapter, examples), 0)), 4)])
    print(markdown([["Shape", "Gradient's cosine to the plain path's"], *rows]))
    kernels = [[name, "right" if is_right else "gave way"] for (name, _), is_right in trials.verdicts.items()]
    print(markdown([["Kernel", "On first use"], *kernels]))
    return all(trials.verdicts.values()) and all(similarity > _LEAST_SIMILARITY for _, similarity in rows)


def run(options: argparse.Namespace) -> bool:
    tokenizer, shape = small_tokenizer(), options.shapes[0]
    tokenizer.chat_template = _TEMPLATE
    words = tokenizer.decode(built_in_suite(Encoder(tokenizer))["prose"][0].ids).split()
    texts = [" ".join(np.random.default_rng(seed).choice(words, 40)) for seed in range(options.rows)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        random_model(shape, options.layers, torch.bfloat16, hardware.default_device()).cpu().save_pretrained(
            folder / "base"
        )
        tokenizer.save_pretrained(folder / "base")
        write_json(folder / "rows.json", [{"prompt": text, "completion": text.split()[0]} for text in texts])
        flags = [f"--model={folder / 'base'}", f"--data={folder / 'rows.json'}", f"--output_dir={folder / 'run'}"]
        gc.collect()
        started = time.perf_counter()
        with patch.dict("os.environ", MOE_FT_CACHE=name):
            if moe_ft(["plan", *flags]) or moe_ft(["train", *flags, "--num_train_epochs=1", *options.flags]):
                return False
        report, seconds = read_json(folder / "run/report.json"), time.perf_counter() - started
    figures = {"Seconds": seconds, "Of those, training": report["training"]["seconds"]}
    figures |= {"Peak GB": report["training"]["peak_memory_bytes"] / 1e9}
    figures |= {"Loss before": report["new"]["nll_before"], "Loss after": report["new"]["nll_after"]}
    print(markdown([list(figures), [f"{value:.2f}" for value in figures.values()]]))
    return figures["Loss after"] < figures["Loss before"]


def time_training(options: argparse.Namespace) -> bool:
    cases = [f"{shape}:{kind}" for shape in options.shapes for kind in ("chat", "text")]
    sizes = [f"--layers={options.layers}", f"--length={options.length}"]
    speed.main([*sizes, "--cases", *cases, "--contenders", "lora", "trl-default", "trl-grouped"])
    return True


PARTS = {"check": check, "run": run, "speed": time_training}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `moe-ft train`.")
    parser.add_argument("part", nargs="?", choices=PARTS)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=PUBLISHED, help="`run` takes the first.")
    parser.add_argument("--layers", type=int, default=8, help="Few enough for TRL to fit on 80 GB as well.")
    parser.add_argument("--length", type=int, default=2048, help="Of a text.")
    parser.add_argument("--rows", type=int, default=800, help="That the default run trains on.")
    options, options_for_train = parser.parse_known_args(arguments)
    options.flags = options_for_train
    if not hardware.has_gpu():
        raise SystemExit("This needs a GPU. `python -m eval.gpu.count` counts the same path without one.")
    failed = [name for name, part in PARTS.items() if options.part in (None, name) and not part(options)]
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
