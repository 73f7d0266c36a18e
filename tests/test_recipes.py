import json
from importlib import import_module
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from tests.conftest import QUICK, overlay
from tests.tiny import chat_rows, write_rows

RECIPES = Path(__file__).parent.parent / "recipes"


@pytest.mark.parametrize("name", sorted({path.stem for path in RECIPES.glob("*.py")} - {"lifelong"}))
def test_a_recipe_trains_and_saves(name, base, data, tmp_path, monkeypatch):
    monkeypatch.setattr("moe_ft.retention.job.MIN_REPLAY_TOKENS", 500)
    if name == "dpo":
        pairs = [{"prompt": row["prompt"], "chosen": "yes", "rejected": "no"} for row in chat_rows()]
        data = write_rows(tmp_path / "pairs.jsonl", pairs)
    if name == "documents":
        data = tmp_path / "page.md"
        data.write_text("Staff get 27 days.")
    import_module(f"recipes.{name}").main(str(base), str(data), str(tmp_path))
    assert any(tensor.any() for name, tensor in overlay(tmp_path).items() if "lora_a" not in name.lower())
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["train_runtime"] > 0


def test_the_lifelong_recipe_reports_every_domain_at_each_stage(base, data, tmp_path, capsys):
    digits = write_rows(tmp_path / "digits.jsonl", [{"text": str(7**power)} for power in range(20, 60)])
    import_module("recipes.lifelong").main(
        str(base), str(data), str(digits), str(tmp_path), *QUICK.split(), "--max_steps=4"
    )
    assert json.loads((tmp_path / "merged/config.json").read_text())["num_local_experts"] == 8
    lines = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert all(
        [stage, domain] in lines for stage in ("grown", "merged", "final") for domain in ("first", "second", "code")
    )


@pytest.mark.parametrize("name, processes", [("one_gpu", 1), ("one_node", 8), ("several_nodes", 16)])
def test_accelerate_reads_the_launch_configs(name, processes):
    assert load_config_from_file(str(RECIPES / f"launch/{name}.yaml")).num_processes == processes
