import json
import os
import subprocess
import sys

import psutil
import pytest
from torch.testing import assert_close

from tests.conftest import cli, overlay, train_flags, words
from tests.tiny import save_tiny, write_rows
from tests.training import faults
from tests.training.processes import run

ROUTES = ["", "--fsdp_size 2", "--ep_size 2"]
# Plain gradient descent, since Adam turns a rounding difference in a tiny gradient into a whole step.
FLAGS = "--max_steps 3 --optim sgd --learning_rate 0.3 --logging_steps 1"


def report(folder):
    return json.loads((folder / "report.json").read_text())


def on_two_ranks(route, model, data, folder, *flags, batch=4):
    command = train_flags(model, data, folder, FLAGS, route, f"--per_device_train_batch_size {batch}", *flags)
    run(command, folder.with_suffix(".log"), 2, faults.require_half_of_each_expert_stack if route else None)
    return report(folder)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "flags",
    [
        "--method lora+experts --router train --forgetting_steps 2 --dead_expert_window 2",
        "--method full",
        "--method last --top_1_until 1",
    ],
)
@pytest.mark.thinned(4)
def test_two_ranks_give_the_result_of_one(route, flags, base, data, train, tmp_path):
    flags += " --sample_answers 0"  # they take a third of the time, and the test of warm-up writes some
    one, two = train(tmp_path / "one", FLAGS, flags), on_two_ranks(route, base, data, tmp_path / "two", flags)
    assert_close(overlay(tmp_path / "two"), overlay(tmp_path / "one"), atol=1e-4, rtol=1e-3)
    assert two["training"]["tokens"] == one["training"]["tokens"]
    assert two["new"]["nll_after"] == pytest.approx(one["new"]["nll_after"], abs=1e-4)
    assert two["original"]["code"]["kl"] == pytest.approx(one["original"]["code"]["kl"], abs=1e-5)
    assert two["history"][0]["routing/imbalance"] == pytest.approx(one["history"][0]["routing/imbalance"])
    dispatches = "ep" in route and "lora" in flags  # experts that train whole are gathered instead
    assert any(0 < entry.get("parallel/all_to_all_share", 0) < 1 for entry in two["history"]) == dispatches


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.thinned(3)
def test_warm_up_sampling_and_export_on_two_ranks(route, train, tmp_path, monkeypatch):
    base, flags = save_tiny(tmp_path / "base", "deepseek_v3"), "--method plugin"
    data = write_rows(tmp_path / "digits.jsonl", [{"text": str(7**power)} for power in range(20, 60)])
    monkeypatch.setenv("MOE_FT_CACHE", str(tmp_path / "first cache"))
    two = on_two_ranks(route, base, data, tmp_path / "two", flags)
    monkeypatch.setenv("MOE_FT_CACHE", str(tmp_path / "second cache"))
    one = train(tmp_path / "one", FLAGS, flags, model=base, data=data)
    samples = [
        {file.name: file.read_text() for file in (tmp_path / f"{name} cache/replay").iterdir()}
        for name in ("first", "second")
    ]
    assert samples[0] == samples[1]
    # Warm-up runs L-BFGS and Adam, which magnify rounding, so here the losses are compared.
    assert two["new"]["nll_after"] == pytest.approx(one["new"]["nll_after"], abs=5e-3)
    assert two["training"]["warm_up"]["rows"] == pytest.approx(one["training"]["warm_up"]["rows"], abs=0.05)
    run(words("export", tmp_path / "two", "--to", tmp_path / "export"), tmp_path / "export.log", 2)
    quick = "--eval_tokens 20 --skill_requests 0 --sample_answers 0"
    assert cli("eval --model", tmp_path / "export", "--base", base, quick, "--output_dir", tmp_path / "out") == 0


@pytest.mark.parametrize("route", ROUTES)
def test_ranks_that_use_disjoint_experts(route, base, train, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [token] * 2} for token in (40, 41)])
    flags = "--method lora+experts --router train --balance switch --replay none --report false"
    on_two_ranks(route, base, data, tmp_path / "two", flags, batch=1)
    train(tmp_path / "one", FLAGS, flags, "--per_device_train_batch_size 1 --gradient_accumulation_steps 2", data=data)
    assert_close(overlay(tmp_path / "two"), overlay(tmp_path / "one"), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    "flags, cause",
    [("--quantize nf4", "do not work on a sharded"), ("--method full --optim adafactor", "cannot train sharded")],
)
def test_combinations_that_cannot_work_are_refused(flags, cause, base, data, tmp_path):
    assert cause in run(
        train_flags(base, data, tmp_path / "run", "--fsdp_size 2", flags), tmp_path / "log", 2, status=2
    )


def starve_the_second_rank():
    memory = psutil.virtual_memory()
    psutil.virtual_memory = lambda: memory._replace(total=1000) if os.environ["RANK"] == "1" else memory


def test_all_ranks_plan_for_the_least_memory(base, data, tmp_path):
    """Otherwise the first would go on alone."""
    run(train_flags(base, data, tmp_path / "run"), tmp_path / "log", 2, starve_the_second_rank, status=2)
    assert not (tmp_path / "run").exists()


@pytest.mark.exhaustive
def test_torchrun(base, data, train, tmp_path):
    flags = FLAGS, "--replay none --report false"
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local_addr=127.0.0.1",
        "--nproc_per_node=2",
        "-m",
        "moe_ft",
    ]
    subprocess.run(
        [*launcher, *train_flags(base, data, tmp_path / "two", *flags, "--per_device_train_batch_size 4")],
        check=True,
        timeout=200,
    )
    train(tmp_path / "one", *flags)
    assert_close(overlay(tmp_path / "two"), overlay(tmp_path / "one"), atol=1e-5, rtol=1e-3)
