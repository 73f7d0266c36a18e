"""A resume goes on from the right place, and no further than the run should."""

import json
import shutil
import signal
from functools import partial

import pytest
import yaml
from torch.testing import assert_close
from transformers import EarlyStoppingCallback

from moe_ft import UserError
from tests.conftest import cli, overlay, train_flags
from tests.tiny import chat_rows, save_tiny, write_rows
from tests.training import faults
from tests.training.processes import run
from tests.training.runs import (
    PLAIN,
    RESUME,
    SAVED,
    assert_identical,
    checkpoints,
    contents,
    drop_record,
    python_trainer,
)


@pytest.fixture(scope="module")
def whole(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    train(folder, PLAIN)
    return folder


@pytest.fixture
def unfinished(whole, tmp_path):
    """As if killed after its last checkpoint."""
    folder = shutil.copytree(whole, tmp_path / "run")
    for name in ("adapter_config.json", "adapter_model.safetensors", "report.json"):
        (folder / name).unlink()
    return folder


def truncate(file):
    file.write_bytes(file.read_bytes()[:-10])


@pytest.mark.parametrize("saving", ["--save_steps 100", "--save_strategy no --save_steps 100"])
@pytest.mark.parametrize("ending, steps", [("--max_steps 4", 4), ("--stop_at_forgetting 1e-9 --forgetting_steps 3", 3)])
def test_a_run_that_ended_trains_no_further(ending, steps, saving, train, tmp_path):
    train(tmp_path, PLAIN, ending, saving)
    before = overlay(tmp_path)
    report = train(tmp_path, PLAIN, ending, saving, RESUME)["training"]
    assert report["first_step"] == report["steps"] == steps
    assert_close(overlay(tmp_path), before, atol=0, rtol=0)


def test_a_stop_holds_when_the_result_is_lost_or_more_steps_are_asked(train, tmp_path):
    flags = PLAIN, "--stop_at_forgetting 1e-9 --forgetting_steps 3"
    train(tmp_path, *flags)
    assert train(tmp_path, *flags, RESUME, "--max_steps 9")["training"]["steps"] == 3
    truncate(tmp_path / "adapter_model.safetensors")
    assert train(tmp_path, *flags, RESUME)["training"]["steps"] == 3
    assert_identical(tmp_path, tmp_path / "checkpoint-3")


def test_a_finished_run_gets_its_missing_report(finished_run, tmp_path):
    folder = shutil.copytree(finished_run, tmp_path / "run")
    (folder / "report.html").unlink(), (folder / "report.json").unlink()
    assert cli("train --config", folder / "run.yaml", "--output_dir", folder, RESUME) == 0
    first, second = (json.loads((path / "report.json").read_text()) for path in (finished_run, folder))
    assert first.keys() == second.keys() and first["history"] == second["history"]
    assert second["new"]["nll_after"] == pytest.approx(first["new"]["nll_after"], abs=1e-6)


@pytest.mark.parametrize("stops_early", [True, False])
def test_a_trainer_that_ended_trains_no_further(stops_early, base, tmp_path):
    def trained(resume):
        callbacks = [EarlyStoppingCallback(1, early_stopping_threshold=100)] if stops_early else []
        settings = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss", "save_steps": 100}
        trainer = python_trainer(base, tmp_path, callbacks, max_steps=5, lr_scheduler_type="constant", **settings)
        assert trainer.train(resume).global_step == (2 if stops_early else 5)
        return trainer.model.overlay.state_dict()

    assert_close(trained(False), trained(True), atol=0, rtol=0)


def test_a_trainer_does_not_start_over_on_a_result(base, tmp_path):
    trainer = python_trainer(base, tmp_path, save_strategy="no", save_steps=100)
    trainer.train(), trainer.save_model()
    with pytest.raises(UserError, match="no checkpoint to resume"):
        python_trainer(base, tmp_path).train(True)


@pytest.mark.parametrize(
    "short, long",
    [
        ("--max_steps 4", "--max_steps 12"),
        ("--max_steps -1 --num_train_epochs 1", "--max_steps -1 --num_train_epochs 2"),
    ],
)
def test_a_longer_run_goes_on(short, long, base, data, train, tmp_path, refused):
    flags = PLAIN, "--lr_scheduler_type constant"
    first = train(tmp_path / "run", *flags, short)["training"]
    second = train(tmp_path / "run", *flags, long, RESUME)["training"]
    assert (second["first_step"], second["steps"]) == (first["steps"], 12)
    train(tmp_path / "whole", *flags, long)
    assert_identical(tmp_path / "run", tmp_path / "whole")
    assert f"{long.split()[-2]} was" in refused(train_flags(base, data, tmp_path / "run", *flags, short, RESUME))


def test_added_steps_follow_the_longer_schedule(unfinished, train):
    train(unfinished, PLAIN, RESUME, "--max_steps 8 --logging_steps 1")
    logged = [json.loads(line) for line in (unfinished / "metrics.jsonl").read_text().splitlines()]
    rates = [entry["learning_rate"] for entry in logged if "loss" in entry and entry["step"] > 6]
    assert rates == pytest.approx([1e-2 * 2 / 8, 1e-2 * 1 / 8])


def test_paths_may_be_spelled_otherwise(base, data, train, tmp_path, monkeypatch, refused):
    shutil.copytree(base, tmp_path / "base"), write_rows(tmp_path / "replay.jsonl", [{"text": "some other words"}])
    monkeypatch.chdir(tmp_path)
    flags = PLAIN, "--replay replay.jsonl"
    train(tmp_path / "run", *flags, "--max_steps 2", model="base")
    assert train(tmp_path / "run", *flags, "--max_steps 3", RESUME, model="base/")["training"]["first_step"] == 2
    (tmp_path / "elsewhere").mkdir(), monkeypatch.chdir(tmp_path / "elsewhere")
    flags = PLAIN, "--replay ../replay.jsonl", RESUME
    assert train(tmp_path / "run", *flags, model=tmp_path / "base")["training"]["first_step"] == 3
    other = save_tiny(tmp_path / "other", seed=1)
    assert "--model was" in refused(train_flags(other, data, tmp_path / "run", *flags))


def test_a_finished_format_1_run_resumes_to_itself(tmp_path):
    saved, rows = shutil.copytree(SAVED, tmp_path / "saved"), write_rows(tmp_path / "rows.jsonl", chat_rows(20))
    flags = "--model", saved / "base", "--data", rows, "--output_dir", saved, RESUME
    assert cli("train --config", saved / "run.yaml", *flags) == 0
    assert_identical(saved, SAVED)
    assert (saved / "report.html").exists()


def test_an_unfinished_format_1_run_resumes(unfinished, whole, train):
    drop_record(unfinished), shutil.rmtree(unfinished / "checkpoint-6")
    notes, settings = unfinished / "private/notes.json", unfinished / "run.yaml"
    notes.write_text(json.dumps({key: json.loads(notes.read_text())[key] for key in ("identity", "method")}))
    values = yaml.safe_load(settings.read_text()) | {"a_flag_since_removed": 1, "max_length": 999}
    del values["save_minutes"], values["shield"]
    settings.write_text(yaml.safe_dump(values))
    assert train(unfinished, PLAIN, RESUME)["training"]["first_step"] == 4
    assert_identical(unfinished, whole)


@pytest.mark.parametrize("harm", [truncate, lambda file: file.unlink()], ids=["truncated", "missing"])
@pytest.mark.thinned(2)
def test_a_damaged_checkpoint_gives_way(harm, unfinished, whole, train, tmp_path, capsys):
    names = sorted(contents(unfinished / "checkpoint-6"))
    assert len(names) == 6
    for name in names:
        folder = shutil.copytree(unfinished, tmp_path / name)
        harm(folder / "checkpoint-6" / name)
        assert train(folder, PLAIN, RESUME)["training"]["first_step"] == 4
        assert f"Going back to checkpoint-4: in {folder / 'checkpoint-6'}, {name} is" in capsys.readouterr().err
        assert_identical(folder, whole), assert_identical(folder / "checkpoint-6", whole)


def test_a_named_checkpoint_gives_way_and_none_whole_is_refused(
    unfinished, whole, base, data, train, tmp_path, refused
):
    truncate(unfinished / "checkpoint-6/optimizer.pt")
    report = train(tmp_path / "other", PLAIN, "--resume_from_checkpoint", unfinished / "checkpoint-6")
    assert report["training"]["first_step"] == 4
    assert_identical(tmp_path / "other", whole)
    truncate(unfinished / "checkpoint-4/scheduler.pt")
    assert "No checkpoint can be resumed" in refused(train_flags(base, data, unfinished, PLAIN, RESUME))


def test_a_damaged_cache_and_warm_up_are_rebuilt(base, data, train, tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_FT_CACHE", str(tmp_path / "cache"))
    flags = "--method plugin --report false"
    train(tmp_path / "whole", flags)
    sound = contents(tmp_path / "cache")
    killed = partial(faults.signal_at, signal.SIGKILL, 1)
    run(train_flags(base, data, tmp_path / "run", flags), tmp_path / "log", 1, killed, -signal.SIGKILL)
    first, second, *_ = (tmp_path / "cache/replay").iterdir()
    truncate(first), second.write_text('[["words"]]'), truncate(tmp_path / "run/warm_up/adapter_model.safetensors")
    train(tmp_path / "run", flags, RESUME)
    assert contents(tmp_path / "cache") == sound
    assert_identical(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize(
    "flags, ranks, saved",
    [
        ("", 1, {"3", "6", "8"}),
        ("", 2, {"3", "6", "8"}),
        ("--save_minutes 20", 1, {"5", "8"}),
        ("--save_strategy no", 1, set()),
    ],
)
def test_checkpoints_follow_the_clock(flags, ranks, saved, base, data, tmp_path):
    """At 4 minutes a step, a fourth step would put 16 minutes at risk."""
    command = train_flags(
        base, data, tmp_path / "run", PLAIN, "--max_steps 8 --save_steps 100 --save_total_limit 9", flags
    )
    run(command, tmp_path / "log", ranks, partial(faults.run_the_last_ranks_clock, 4))
    assert checkpoints(tmp_path / "run") == saved
