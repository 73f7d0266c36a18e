"""Learn a domain with new experts, merge back to the original size, learn another, and report on every stage.

python recipes/lifelong.py MODEL FIRST_DATA SECOND_DATA OUT [flags for train]
"""

import sys

from transformers import AutoTokenizer

from moe_ft import load_model, measure_forgetting, reshape
from moe_ft.anatomy.layers import find_layers
from moe_ft.cli.main import main as moe_ft
from moe_ft.data.encoder import Encoder
from moe_ft.data.examples import Examples
from moe_ft.data.suite import built_in_suite
from moe_ft.engine.runner import Runner
from moe_ft.overlay.model import identity_of
from moe_ft.retention.job import MIN_REPLAY_TOKENS
from moe_ft.retention.sampling import broad_sample
from moe_ft.retention.writer import Writer
from moe_ft.training.folder.run import RunFolder


def run(*arguments: str) -> None:
    if moe_ft(list(arguments)):
        raise SystemExit(2)


def main(model: str, first: str, second: str, out: str, *flags: str) -> None:
    tokenizer, base = AutoTokenizer.from_pretrained(model), load_model(model)
    run("train", "--model", model, "--data", first, "--output_dir", f"{out}/first", "--method", "plugin", *flags)
    run("export", f"{out}/first", "--to", f"{out}/grown")

    # The merge must keep both the first domain and ordinary text, for which the base's own samples stand.
    writer = Writer(Runner(base), Encoder(tokenizer), identity_of(base))
    general = Examples.store(broad_sample(writer, MIN_REPLAY_TOKENS).samples)
    learned = RunFolder(f"{out}/first").domains()["first"]["train"]
    reshape.merge(f"{out}/grown", f"{out}/merged", find_layers(base)[0].num_experts, data=(learned, general))

    options = "--output_dir", f"{out}/second", "--earlier_runs", f"{out}/first"
    run("train", "--model", f"{out}/merged", "--data", second, *options, *flags)
    run("export", f"{out}/second", "--to", f"{out}/final")

    domains = {name: parts["test"] for name, parts in RunFolder(f"{out}/second").domains().items()}
    domains |= built_in_suite(Encoder(tokenizer))
    for stage in ("grown", "merged", "final"):
        for name, row in measure_forgetting(load_model(f"{out}/{stage}"), tokenizer, domains, base, tokens=500).items():
            print(f"{stage:7}{name:7} loss {row['nll_before']:.3f} -> {row['nll_after']:.3f}, KL {row['kl']:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
