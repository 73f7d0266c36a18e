import os
import re

import pytest
import torch
from transformers import AutoConfig

from moe_ft import MoETrainingArguments
from moe_ft.engine import hardware
from moe_ft.settings import RunSettings
from moe_ft.training.planning import Planner
from tests.conftest import cli, train_flags
from tests.tiny import tiny_model


def figure(name, text):
    return float(re.search(rf"{name}\s*│\s*([\d,.]+)", text)[1].replace(",", ""))


@pytest.fixture
def qwen3_30b(tmp_path):
    shape = {
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_local_experts": 128,
        "head_dim": 128,
    }
    AutoConfig.for_model("qwen3_moe", dtype="bfloat16", **shape).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("method", ["lora", "plugin", "last", "full"])
def test_the_counts_are_those_of_the_run(method, base, train, tmp_path, capsys):
    trained = train(tmp_path, f"--method {method} --replay none --report false --max_steps 1")["training"][
        "trainable_parameters"
    ]
    capsys.readouterr()
    assert cli("plan --model", base, "--method", method) == 0
    text = capsys.readouterr().out
    assert (figure("total", text), figure("trainable", text)) == (tiny_model().num_parameters(), trained)


def test_a_30b_model_fits_a_24_gb_card_with_one_flag(qwen3_30b, capsys):
    command = "plan --model", qwen3_30b, "--memory 24GiB"
    assert cli(*command) == 0
    text = capsys.readouterr().out
    assert figure("total", text) == pytest.approx(30.5e9, rel=0.01)
    assert figure("active for each token", text) == pytest.approx(3.3e9, rel=0.03)
    assert text.endswith("Add: --quantize nf4\n")
    assert cli(*command, "--quantize nf4") == 0
    assert "so it fits. For that, it takes --optim adamw_bnb_8bit --lora_rank 4" in capsys.readouterr().out
    assert cli(*command, "--quantize nf4 --lora_rank 8 --optim adamw_torch_fused") == 0  # what is named stays
    assert "too much" in capsys.readouterr().out


def test_whole_layers_are_divided_between_shards(qwen3_30b, capsys):
    for shards, verdict in ((1, "too much"), (8, "so it fits")):
        assert cli("plan --model", qwen3_30b, f"--memory 80GiB --method full --fsdp_size {shards}") == 0
        assert verdict in capsys.readouterr().out


def test_the_time_follows_the_rate_and_the_method(qwen3_30b, capsys):
    def speed(flags):
        assert cli("plan --model", qwen3_30b, "--memory 1000GB", flags) == 0
        return float(re.search(r"about ([\d,]+) tokens a second", capsys.readouterr().out)[1].replace(",", ""))

    plain = speed("--tflops 100 --replay none")
    assert plain == pytest.approx(0.35 * 100e12 / (4 * (3.35e9 + 48 * 4096 * 2048)), rel=0.02)
    assert speed("--tflops 200") == pytest.approx(2 * plain / 1.15, rel=0.01)


def test_train_checks_the_plan_before_loading(base, data, tmp_path, refused, monkeypatch):
    monkeypatch.setattr(hardware, "total_memory", lambda _: 1e8)
    assert "too much" in refused(train_flags(base, data, tmp_path / "run"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "flags, advice",
    [
        (
            "--memory 80GiB --token_budget 65536 --activation_checkpointing false",
            "Add: --token_budget 2048",
        ),
        ("--memory 80GiB --max_length 32768 --activation_checkpointing false", "Add: --activation_checkpointing true"),
        ("--memory 16GiB", "It needs 8 devices (--fsdp_size 8), or a larger device or a smaller model."),
        ("--memory 16GiB --quantize nf4", "It needs a larger device or a smaller model."),
        (
            "--memory 80GiB --max_length 32768 --quantize nf4 --attn_implementation eager",
            "It needs shorter rows (--max_length 8192), or a larger device or a smaller model.",
        ),
    ],
)
def test_the_advice_starts_with_what_costs_least(flags, advice, qwen3_30b, capsys):
    assert cli("plan --model", qwen3_30b, flags) == 0
    assert capsys.readouterr().out.endswith(f"too much. {advice}\n")


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--fsdp_size 8 --ep_size 3", "multiple of --ep_size"),
        ("--max_length 1", "at least 2"),
        ("--attn_implementation paged|eager", "invalid choice"),
        ("--attn_implementation flex_attention --device cpu", "needs a GPU"),
    ],
)
def test_what_train_would_refuse_gets_no_plan(flags, cause, base, refused):
    assert cause in refused("plan --model", base, flags)


def test_ddps_buckets_are_a_third_copy_of_the_overlay(base, monkeypatch):
    def planned():
        planner = Planner(
            RunSettings(model=str(base)), MoETrainingArguments(replay="none"), torch.device("cpu"), 10**11
        )
        return planner.plan(64).footprint.training()["overlay and gradients"]

    alone = planned()
    monkeypatch.setattr("moe_ft.ranks.world_size", lambda: 2)
    assert planned() == 1.5 * alone


def test_the_allocator_is_set_before_trainers_arguments_touch_a_gpu(base, data, tmp_path, monkeypatch):
    def stop(*_):
        raise SystemExit(os.environ.get("PYTORCH_ALLOC_CONF"))

    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    monkeypatch.setattr("moe_ft.cli.train.training_arguments", stop)
    with pytest.raises(SystemExit, match="expandable_segments"):
        cli(*train_flags(base, data, tmp_path / "run"))
