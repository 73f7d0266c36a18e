import json
import shutil
import signal
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from moe_ft import MoEAdapter, UserError
from moe_ft.overlay.config import FORMAT_VERSION
from moe_ft.workflows import train as run_module
from tests.conftest import cli, overlay, train_flags
from tests.tiny import chat_rows, logits, save_tiny, write_rows
from tests.training import faults
from tests.training.processes import run
from tests.training.runs import RESUME, SAVED, assert_identical

FLAGS = "--max_steps 8 --save_steps 2 --report false --learning_rate 1e-2"
kill_at = partial(partial, faults.signal_at, signal.SIGKILL)


@pytest.mark.parametrize(
    "flags, ranks, fault",
    [
        ("--new_experts 2", 1, kill_at(5)),
        ("--method lora --max_forgetting 0.01", 1, partial(faults.kill_while_saving, 6)),
        ("--method plugin", 1, kill_at(0)),
        ("--method lora+plugin", 1, kill_at(7)),
        ("--method experts --router train --router_noise 0.5 --balance switch", 1, kill_at(3)),
        ("--method last", 1, kill_at(5)),
        ("--method full", 1, partial(faults.kill_while_saving, 4)),
        ("--method lora+plugin", 2, kill_at(5)),
        ("--method full --fsdp_size 2", 2, partial(faults.kill_while_saving, 4)),
        ("--method lora+plugin --ep_size 2", 2, kill_at(3)),
    ],
)
@pytest.mark.thinned(3)
def test_a_killed_run_ends_like_an_unbroken_one(flags, ranks, fault, base, data, tmp_path):
    def command(name, *more):
        return train_flags(base, data, tmp_path / name, FLAGS, flags, *more)

    run(command("whole"), tmp_path / "whole.log", ranks)
    run(command("broken"), tmp_path / "broken.log", ranks, fault, status=-signal.SIGKILL)
    log = run(command("broken", RESUME), tmp_path / "resumed.log", ranks)
    assert_identical(tmp_path / "whole", tmp_path / "broken")
    assert "Warm-up," not in log
    first_step = json.loads((tmp_path / "broken/report.json").read_text())["training"]["first_step"]
    assert (first_step > 0) == (fault.args[-1] > 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_before_it_exits(number, base, data, train, tmp_path):
    flags = FLAGS, "--method lora --save_steps 100"
    log = run(
        train_flags(base, data, tmp_path / "a", *flags), tmp_path / "log", 1, partial(faults.signal_at, number, 2), 130
    )
    assert "Stopped after step 3" in log and "Traceback" not in log
    assert train(tmp_path / "a", *flags, RESUME)["training"]["first_step"] == 3
    train(tmp_path / "b", *flags)
    assert_identical(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    "fault, advice",
    [
        (faults.fill_the_disk, "disk is full"),
        (faults.run_out_of_memory, "--token_budget"),
        (faults.diverge, "--learning_rate"),
    ],
)
def test_a_failure_names_its_remedy_and_leaves_the_last_checkpoint(fault, advice, base, data, train, tmp_path):
    flags = FLAGS, "--method lora --replay none"
    log = run(train_flags(base, data, tmp_path / "run", *flags), tmp_path / "log", 1, fault, status=2)
    assert advice in log and "Traceback" not in log
    assert train(tmp_path / "run", *flags, RESUME)["training"]["first_step"] == 2


def test_the_overlay_is_saved_before_evaluation(train, tmp_path, monkeypatch):
    monkeypatch.delattr(run_module, "evaluate_overlay")
    with pytest.raises(NameError):
        train(tmp_path, "--replay none")
    assert MoEAdapter.from_pretrained(tmp_path).trainable_parameters


def test_the_best_checkpoint_is_loaded_at_the_end(train, tmp_path):
    flags = (
        "--method experts --replay none --load_best_model_at_end --eval_strategy steps --eval_steps 2 --save_steps 2"
    )
    train(tmp_path, flags, "--metric_for_best_model loss --greater_is_better true")
    assert_identical(tmp_path, tmp_path / "checkpoint-2")


def test_resuming_something_else_names_the_difference(base, data, train, tmp_path, refused):
    flags = "--replay none --report false"
    train(tmp_path / "run", flags)
    assert "--lora_rank was 8 and is now 4" in refused(
        train_flags(base, data, tmp_path / "run", flags, RESUME, "--lora_rank 4")
    )
    other = write_rows(tmp_path / "other.jsonl", chat_rows(seed=1))
    assert "training data changed" in refused(train_flags(base, other, tmp_path / "run", flags, RESUME))


def test_an_overlay_that_does_not_fit_is_refused(finished_run, tmp_path):
    with pytest.raises(UserError, match="another base"):
        MoEAdapter.from_pretrained(finished_run, save_tiny(tmp_path / "other", seed=1))
    copy = shutil.copytree(finished_run, tmp_path / "run")
    torch.save(overlay(finished_run), copy / "adapter_model.safetensors")
    with pytest.raises(UserError, match="safetensors only"):
        MoEAdapter.from_pretrained(copy)
    config = json.loads((copy / "adapter_config.json").read_text())
    (copy / "adapter_config.json").write_text(json.dumps(config | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(UserError, match="Upgrade moe_ft"):
        MoEAdapter.from_pretrained(copy)


def test_remote_code_runs_only_when_asked_for(base, data, tmp_path, refused):
    model = shutil.copytree(base, tmp_path / "model")
    (model / "config.json").write_text(
        json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}})
    )
    (model / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "--trust_remote_code" in refused(train_flags(model, data, tmp_path / "run"))
    assert not (tmp_path / "ran").exists()


def test_a_run_saved_in_format_1_still_opens(train, tmp_path):
    """Never regenerate `saved_run`: it stands for the runs that users have."""
    saved = shutil.copytree(SAVED, tmp_path / "saved")
    expected = load_file(saved / "expected.safetensors")
    assert_close(
        logits(MoEAdapter.from_pretrained(saved, dtype=torch.float32).model, expected["ids"]),
        expected["logits"],
        atol=1e-4,
        rtol=1e-4,
    )
    assert cli("export", saved, "--to", tmp_path / "export") == 0
    assert "earlier: saved_run" in train(tmp_path / "next", "--method lora", model=saved)["original"]
