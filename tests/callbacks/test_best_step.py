import random

import pytest

from moe_ft.retention.job import Job
from tests.conftest import overlay
from tests.tiny import chat_rows, write_rows
from tests.training.runs import assert_identical

OVERFIT = "--method lora --replay none --learning_rate 1e-2 --max_steps 60 --logging_steps 2 --sample_answers 0"


@pytest.fixture
def overfit(train, skilled, tmp_path):
    """The answers have a form to learn, and then only noise."""
    rng = random.Random(0)
    rows = [
        {"prompt": f"{number}?", "completion": "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=4))}
        for number in range(16)
    ]
    data, held = write_rows(tmp_path / "a.jsonl", rows[:8]), write_rows(tmp_path / "b.jsonl", rows[8:])
    return lambda name, *flags: train(tmp_path / name, OVERFIT, "--eval_data", held, *flags, model=skilled, data=data)


def test_a_run_ends_on_its_best_step(overfit):
    best, last = overfit("best"), overfit("last", "--keep_best_step false")
    watched = {entry["step"]: entry["held_out_loss"] for entry in best["history"] if "held_out_loss" in entry}
    assert best["training"]["best_step"] == min(watched, key=watched.get) < best["training"]["steps"] == 60
    assert best["new"]["nll_after"] == pytest.approx(min(watched.values()), rel=1e-4)
    assert best["new"]["nll_after"] < 0.9 * last["new"]["nll_after"]


def test_a_sample_that_misleads_does_not_take_a_run_back(overfit, tmp_path, monkeypatch):
    overfit("last", "--keep_best_step false")
    # The training rows stand for all the others, on which the last step is best.
    monkeypatch.setattr(Job, "final_probe", property(lambda job: list(job.examples)))
    assert overfit("run")["training"]["best_step"] == 60
    assert all(tensor.equal(overlay(tmp_path / "last")[key]) for key, tensor in overlay(tmp_path / "run").items())


def test_duplicates_of_held_out_rows_are_no_further_evidence(train, tmp_path):
    files = [write_rows(tmp_path / f"{times}.jsonl", chat_rows(2, seed=1) * times) for times in (1, 4)]
    once, often = (train(file.with_suffix(""), "--replay none --eval_data", file) for file in files)
    assert often["new"]["nll_change_interval"] == pytest.approx(once["new"]["nll_change_interval"], abs=1e-4)
    assert often["new"]["distinct_examples"] == 2 and often["verdict"]["learned"] is None


def test_patience_stops_the_run(overfit):
    training = overfit("run", "--early_stopping_patience 2")["training"]
    assert training["steps"] == training["best_step"] + 2 * 6 < 60


def test_a_resumed_run_goes_back_to_a_step_before_its_checkpoint(overfit, tmp_path):
    overfit("whole")
    overfit("resumed", "--save_steps 50")
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    report = overfit("resumed", "--save_steps 50 --max_steps 64 --resume_from_checkpoint true")
    assert report["training"]["first_step"] == 60 and report["training"]["best_step"] < 50
    assert all(tensor.equal(overlay(tmp_path / "whole")[key]) for key, tensor in overlay(tmp_path / "resumed").items())
