import re

import pytest
from transformers import AutoConfig

from moe_ft.engine import hardware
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


def test_the_advised_flags_fit_a_30b_model_on_a_24_gb_card(qwen3_30b, capsys):
    command = "plan --model", qwen3_30b, "--memory 24GiB --token_budget 4096"
    assert cli(*command) == 0
    text = capsys.readouterr().out
    assert figure("total", text) == pytest.approx(30.5e9, rel=0.01) and figure(
        "active for each token", text
    ) == pytest.approx(3.3e9, rel=0.03)
    flags = text.partition("Add: ")[2]
    assert "--quantize nf4" in flags
    assert cli(*command, flags) == 0 and "so it fits" in capsys.readouterr().out


def test_train_checks_the_plan_before_loading(base, data, tmp_path, refused, monkeypatch):
    monkeypatch.setattr(hardware, "total_memory", lambda _: 1e8)
    assert "too much" in refused(train_flags(base, data, tmp_path / "run"))
    assert not (tmp_path / "run").exists()
