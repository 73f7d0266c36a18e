import json
import shutil
import subprocess
import sys

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from moe_ft.cli.main import COMMANDS
from tests.conftest import QUICK_DEMO, cli, overlay, train_flags
from tests.tiny import chat_rows, save_tiny, write_rows


@pytest.mark.parametrize("method", ["auto", "lora", "plugin", "experts", "last", "full", "lora+experts+plugin"])
def test_every_method_learns_and_reports(method, train, tmp_path):
    report = train(tmp_path, f"--method {method} --max_steps 12 --learning_rate 1e-2")
    assert report["new"]["nll_after"] < report["new"]["nll_before"]
    assert {"exact_match_before", "exact_match_after", "tokens"} <= set(report["new"])
    assert list(report["original"]) == ["prose", "code", "maths", "chat"]
    assert {"nll_before", "nll_after", "kl", "kl_noise_floor", "top1_agreement", "routing_overlap", "tokens"} <= set(
        report["original"]["code"]
    )
    assert report["training"]["trainable_parameters"] == sum(t.numel() for t in overlay(tmp_path).values())
    assert not any(name.startswith("copy:") and "router" in name for name in overlay(tmp_path))
    assert {"run.yaml", "metrics.jsonl", "report.html"} <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize("flags, method", [("", "lora"), ("--new_experts 2", "lora+plugin")])
def test_auto_adds_experts_only_when_given_their_number(flags, method, train, tmp_path):
    assert train(tmp_path, flags, "--max_steps 1 --report false")["training"]["method"] == method
    assert any(name.startswith("plugin:") for name in overlay(tmp_path)) == ("plugin" in method)


def test_without_a_report_every_row_trains(train, tmp_path):
    report = train(tmp_path, "--replay none --report false --max_steps -1 --num_train_epochs 1")
    assert list(report) == ["training"] and not (tmp_path / "report.html").exists()
    tokens = sum(len(row["prompt"]) + len(row["completion"]) + 4 for row in chat_rows())
    assert {"method": "lora", "examples": 48, "tokens": tokens, "first_step": 0}.items() <= report["training"].items()


def test_run_yaml_repeats_the_run(finished_run, tmp_path):
    assert cli("train --config", finished_run / "run.yaml", "--output_dir", tmp_path) == 0
    assert all(torch.equal(tensor, overlay(finished_run)[name]) for name, tensor in overlay(tmp_path).items())


@pytest.mark.parametrize(
    "flags",
    [
        "--token_budget 20",
        "--per_device_train_batch_size 4 --gradient_accumulation_steps 2",
        "--activation_checkpointing true",
    ],
)
def test_equivalent_settings_give_the_same_result(flags, train, tmp_path):
    common = "--method lora+experts --router train --report false --optim sgd --learning_rate 0.3"
    model = save_tiny(tmp_path / "base", num_experts_per_tok=8)  # all of them, so that rounding cannot change a pick
    train(tmp_path / "a", common, model=model), train(tmp_path / "b", common, flags, model=model)
    torch.testing.assert_close(overlay(tmp_path / "a"), overlay(tmp_path / "b"), atol=1e-5, rtol=1e-4)


def test_yaml_is_type_checked_and_unknown_keys_are_refused(base, data, tmp_path, refused):
    config = tmp_path / "run.yaml"
    config.write_text(f"model: {base}\ndata: {data}\nlearning_rate: 1e-4\nmax_steps: 1\nreport: no\nreplay: none\n")
    assert cli("train --config", config, "--output_dir", tmp_path / "run") == 0
    assert yaml.safe_load((tmp_path / "run/run.yaml").read_text())["learning_rate"] == 1e-4
    config.write_text(config.read_text() + "lernrate: 3\n")
    assert "lernrate" in refused("train --config", config, "--output_dir", tmp_path / "other")


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--method magic", "--method"),
        ("--layers 7", "0-1"),
        ("--lora_rank 0", "--lora_rank"),
        ("--original_data wiki.jsonl", "NAME=FILE"),
        ("--original_data wiki=missing.jsonl", "missing.jsonl does not exist"),
        ("--method experts --experts 0:99", "experts 0-7"),
        ("--fsdp_size 2", "2 processes"),
        ("--keep_expert_count --method plugin", "rules out"),
        ("--replay none --max_forgetting 0.1", "needs replay"),
        ("--router_learning_rate 1e-3", "--router train"),
        ("--method lora --balance switch", "--router train"),
        ("--balance bias", "no selection bias"),
        ("--model ./nowhere", "not a model folder"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(flags, cause, base, data, tmp_path, refused):
    assert cause in refused(train_flags(base, data, tmp_path / "run", flags))
    assert not (tmp_path / "run").exists()


def test_a_dense_model_is_refused(data, tmp_path, refused):
    assert "dense" in refused(train_flags(save_tiny(tmp_path / "dense", "llama"), data, tmp_path / "run"))


def test_a_run_folder_is_replaced_only_on_request(finished_run, train, base, data, tmp_path, refused):
    run = shutil.copytree(finished_run, tmp_path / "run")
    assert "already exists" in refused(train_flags(base, data, run))
    assert overlay(run).keys() == overlay(finished_run).keys()
    train(run, "--overwrite true --replay none --report false")
    assert not (run / "checkpoint-20").exists() and not (run / "report.html").exists()


def test_eval_agrees_for_a_run_and_its_export(finished_run, base, tmp_path, refused):
    test = write_rows(tmp_path / "test.jsonl", chat_rows(9, seed=3))
    assert cli("export", finished_run, "--to", tmp_path / "export") == 0
    common = "--eval_data", test, f"--original_data same={test} --dtype float32 --skill_requests 1 --output_dir"
    assert cli("eval --model", finished_run, *common, tmp_path / "a") == 0
    assert cli("eval --model", tmp_path / "export", "--base", base, *common, tmp_path / "b") == 0
    first, second = (json.loads((tmp_path / name / "report.json").read_text())["original"]["same"] for name in "ab")
    for key in ("nll_before", "nll_after", "kl", "routing_overlap"):
        assert first[key] == pytest.approx(second[key], abs=1e-4)
    assert "--base" in refused("eval --model", tmp_path / "export", "--output_dir", tmp_path / "c")
    assert "already holds a report" in refused("eval --model", finished_run, "--output_dir", tmp_path / "a")
    assert cli("compare", tmp_path / "a", tmp_path / "b", "--to", tmp_path / "both.html") == 0
    assert "data:image/png" in (tmp_path / "both.html").read_text()


def test_eval_takes_an_adapter_from_another_tool(base, tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(tmp_path / "adapter")
    assert (
        cli("eval --model", tmp_path / "adapter", "--eval_tokens 50 --skill_requests 0 --output_dir", tmp_path / "out")
        == 0
    )
    assert json.loads((tmp_path / "out/report.json").read_text())["original"]["chat"]["kl"] > 1e-5


def test_the_demo(base, tmp_path, capsys):
    assert cli("demo --model", base, "--output_dir", tmp_path / "demo", QUICK_DEMO) == 0
    assert "before:" in capsys.readouterr().out and (tmp_path / "demo/report.html").exists()


@pytest.mark.parametrize("command", ["", *COMMANDS])
@pytest.mark.thinned(4)
def test_help_needs_no_torch(command):
    script = "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('moe_ft', run_name='__main__')"
    result = subprocess.run([sys.executable, "-c", script, *command.split(), "--help"], capture_output=True, text=True)
    assert result.returncode == 0 and "usage: moe-ft" in result.stdout
