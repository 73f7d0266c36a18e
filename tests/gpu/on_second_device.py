"""Tests that run with the simulated device as the process's accelerator. test_second_device.py starts them."""

import json
from dataclasses import replace

import pytest
import torch

from eval.gpu import simulated, stand_ins
from eval.gpu.__main__ import main as for_a_gpu_machine
from moe_ft import MoEAdapter, load_model
from moe_ft.engine import hardware, trials
from moe_ft.engine.runner import Runner
from tests.conftest import cli, train_flags, words
from tests.engine.test_quantized import publish_quantised
from tests.engine.test_runner import batched_losses, gradients
from tests.tiny import chat_rows, perturb, random_examples, save_tiny, write_rows

simulated.install()
DEVICE = torch.device("gpu:0")
SHORT = "--max_steps 2 --dtype auto"


@pytest.fixture(autouse=True)
def ampere(monkeypatch):
    monkeypatch.setattr(hardware, "GPU", replace(hardware.GPU, sample_answer_tokens=4, timed_product=64))
    simulated.become("ampere")
    for name in ("TEXT_TOKENS", "TURN_TOKENS", "ANSWER_TOKENS", "WHOLE_ANSWER_TOKENS"):
        monkeypatch.setattr(f"moe_ft.retention.sampling.{name}", 9)
    monkeypatch.setattr("moe_ft.routing.fitting._ITERATIONS", 4)


def test_the_device_notices_what_a_gpu_would():
    values = torch.ones(3, device=DEVICE)
    with pytest.raises(RuntimeError, match="two devices"):
        values + torch.ones(3)
    assert torch.empty(2, device=DEVICE).isnan().all()
    simulated.counts.clear()
    values.sum().item(), values[values > 0], torch.tensor([1], device=DEVICE), values * 2
    assert simulated.counts["waits"] == 3
    simulated.become("apple")
    with pytest.raises(TypeError, match="float64"):
        values.double()


def step(folder, device, dtype, plugins=False, **options):
    """One gradient, and what a second step counted."""
    torch.manual_seed(0)
    adapter = MoEAdapter(load_model(folder, dtype, device, **options)).add_lora(rank=4)
    adapter = adapter.add_experts(2).unfreeze_routers() if plugins else adapter
    adapter.model.overlay.draw_low_rank(0)
    runner, examples = Runner(perturb(adapter, 0.02)), random_examples(6)
    gradients(adapter, batched_losses(runner, examples))
    simulated.counts.clear()
    found = gradients(adapter, batched_losses(runner, examples))
    return simulated.counts.copy(), torch.cat([gradient.cpu().flatten() for gradient in found])


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_5_moe_text", "deepseek_v3"])
def test_a_pass_uses_the_fast_kernels_never_waits_and_gives_the_cpus_gradient(family, tmp_path):
    save_tiny(tmp_path, family, intermediate_size=32, num_experts_per_tok=4 if "deepseek" in family else 8)
    if family == "gpt_oss":
        publish_quantised(tmp_path, "mxfp4")
    counts, gradient = step(tmp_path, DEVICE, torch.bfloat16)
    assert all(trials.verdicts.values()) and "a fused norm" in [name for name, _ in trials.verdicts]
    assert counts["product"] and counts["outer"] and counts["_flash_attention_backward"] and not counts["waits"]
    expected = step(tmp_path, torch.device("cpu"), torch.float32)[1]
    assert torch.cosine_similarity(gradient, expected, 0) > 0.97


@pytest.mark.parametrize("kind", ["ampere", "turing", "apple"])
def test_every_piece_has_the_cpus_gradient_in_float32(kind, base):
    simulated.become(kind)
    results = [step(base, device, torch.float32, plugins=True)[1] for device in (DEVICE, torch.device("cpu"))]
    torch.testing.assert_close(*results, atol=2e-4, rtol=2e-3)


def wrong(kernel):
    return lambda *arguments, **options: [2 * part for part in kernel(*arguments, **options)]


def broken(*_, **__):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(
    "kernel, fault, message, instead",
    [
        ("product", wrong, "the Triton experts here, since it differs", "_grouped_mm"),
        ("outer", lambda _: broken, "the Triton experts here, since it failed with no C compiler", "_grouped_mm"),
        ("_flash_attention_backward", wrong, "flash attention here, since it differs", "_softmax_backward_data"),
    ],
)
def test_a_faulty_kernel_gives_way(kernel, fault, message, instead, tmp_path, monkeypatch, capsys):
    save_tiny(tmp_path, num_experts_per_tok=8)
    expected = step(tmp_path, DEVICE, torch.bfloat16)[1]
    simulated.become("ampere")
    monkeypatch.setitem(simulated.KERNELS, kernel, fault(simulated.KERNELS[kernel]))
    counts, gradient = step(tmp_path, DEVICE, torch.bfloat16)
    assert message in capsys.readouterr().err and counts[instead] and not counts[kernel]
    assert torch.cosine_similarity(gradient, expected, 0) > 0.99


def test_a_failed_compile_gives_way(base, monkeypatch, capsys):
    monkeypatch.setattr(trials, "compile_once", lambda _: broken)
    counts, gradient = step(base, DEVICE, torch.bfloat16)
    assert "Not using torch.compile" in capsys.readouterr().err and counts["product"] and gradient.isfinite().all()


def test_a_named_attention_is_left_to_transformers(base):
    counts, _ = step(base, DEVICE, torch.bfloat16, attn_implementation="eager")
    assert counts["product"] and not counts["_flash_attention_forward"]


def test_a_default_run_and_every_command_on_it(base, data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(simulated.card, "count", 4)
    run = tmp_path / "run"
    assert cli(*train_flags(base, data, run, SHORT, "--save_steps 1")) == 0
    assert "torchrun --nproc_per_node 4" in capsys.readouterr().err and simulated.counts["product"]
    assert json.loads((run / "report.json").read_text())["new"]["nll_after"] > 0
    commands = [
        train_flags(base, data, run, SHORT, "--max_steps 3 --resume_from_checkpoint true"),
        words("export", run, "--to", tmp_path / "export"),
        words("chat", run, "--prompt Hello --compare --max_new_tokens 4"),
        words("eval --model", tmp_path / "export", "--base", base, "--output_dir", tmp_path / "eval")
        + words("--eval_tokens 50 --skill_requests 0 --sample_answers 0"),
        words("inspect --model", base, "--data", data, "--output_dir", tmp_path / "inspect"),
        words("plan --model", base),
        words("data --model", base, "--data", data),
        words("reshape merge --experts 4 --tokens 300 --model", base, "--data", data, "--to", tmp_path / "merged"),
    ]
    assert [cli(*command) for command in commands] == [0] * len(commands)


@pytest.mark.parametrize(
    "kind, flags",
    [
        ("ampere", "--method lora+plugin+experts --router train --balance switch --max_forgetting 0.5 --report false"),
        ("ampere", "--method full --replay none --report false --activation_checkpointing true"),
        ("apple", "--method lora+plugin"),
    ],
)
def test_other_methods_train(kind, flags, base, data, tmp_path):
    simulated.become(kind)
    assert cli(*train_flags(base, data, tmp_path, SHORT, flags)) == 0
    assert json.loads((tmp_path / "report.json").read_text())["training"]["final_loss"] < 7
    assert simulated.counts["launches"] > 1000


def test_a_run_that_would_not_fit_lowers_its_rank_and_says_so(base, data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("moe_ft.training.planning.find_spec", lambda _: None)
    monkeypatch.setattr("moe_ft.training.memory_plan.Footprint.fits", lambda self, _: self.shapes.trainable < 15_000)
    assert cli(*train_flags(base, data, tmp_path, SHORT, "--replay none --report false")) == 0
    assert "it takes --lora_rank 4" in capsys.readouterr().err and "lora_rank: 4" in (tmp_path / "run.yaml").read_text()
    assert json.loads((tmp_path / "adapter_config.json").read_text())["lora_rank"] == 4


def test_preferences_train(base, tmp_path):
    rows = [{"prompt": row["prompt"], "chosen": "yes", "rejected": "no"} for row in chat_rows(16)]
    data = write_rows(tmp_path / "pairs.jsonl", rows)
    assert cli(*train_flags(base, data, tmp_path / "run", SHORT, "--report false")) == 0
    assert simulated.counts["outer"]


def test_the_command_for_a_gpu_machine(capsys, monkeypatch):
    flags = ["--shapes", "tiny", "--layers", "2", "--length", "80", "--rows", "24"]
    for_a_gpu_machine(["check", *flags])
    assert "| the Triton experts | right |" in capsys.readouterr().out
    quick = "--replay_tokens 500 --eval_tokens 50 --skill_requests 0 --sample_answers 0 --learning_rate 1e-2"
    for_a_gpu_machine(["run", *flags, *quick.split()])
    assert "| Seconds |" in capsys.readouterr().out
    monkeypatch.setitem(simulated.KERNELS, "outer", lambda *arguments: -stand_ins.outer(*arguments))
    with pytest.raises(SystemExit, match="Failed: check"):  # after its trial, so that only the whole gradient shows it
        for_a_gpu_machine(["check", *flags])
