"""Nothing of the user's is lost, and an earlier result only once the new one is saved."""

import json
import shutil
import signal
import time
from functools import partial

import pytest
from transformers import TrainerCallback

from moe_ft import MoEAdapter, UserError
from moe_ft.cli.parsing import build
from moe_ft.cli.train import make_parser, parse, training_arguments
from moe_ft.settings import RunSettings
from moe_ft.workflows.train import Run
from tests.conftest import cli, train_flags
from tests.training import faults
from tests.training.processes import run, started
from tests.training.runs import (
    OVERWRITE,
    PLAIN,
    RESUME,
    SAVED,
    add_files,
    assert_identical,
    checkpoints,
    contents,
    drop_record,
    python_trainer,
)

MINE = (
    "report.pdf",
    "adapter_notes.txt",
    "checkpoint-notes",
    "checkpoint-1-best/weights",
    "checkpoint-99/notes.txt",
    "checkpoint-2/notes.txt",
    "checkpoint-20/notes.txt",
    ".checkpoint-notes",
    "base/config.json",
    "private/diary.txt",
    "warm_up/plan.txt",
    "within_budget/costs.txt",
)


@pytest.fixture
def old(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture(scope="module")
def fresh(train, tmp_path_factory):
    """What a PLAIN run leaves in an empty folder."""
    folder = tmp_path_factory.mktemp("fresh")
    train(folder, PLAIN)
    return folder


@pytest.mark.parametrize("recorded", [True, False])
def test_only_the_runs_own_files_are_replaced(recorded, old, fresh, train):
    if not recorded:
        drop_record(old)
    mine = add_files(old, *MINE)
    train(old, PLAIN, OVERWRITE)
    assert mine.items() <= contents(old).items()
    assert contents(old).keys() - mine.keys() == contents(fresh).keys()
    assert_identical(old, fresh)


@pytest.mark.parametrize(
    "choice",
    [
        "--max_forgetting 10",
        "--load_best_model_at_end --eval_strategy steps --eval_steps 2 --metric_for_best_model loss",
    ],
)
def test_rotation_and_the_choice_of_a_step_spare_the_users_files(choice, train, tmp_path):
    mine = add_files(tmp_path, *MINE, "checkpoint-4/optimizer.pt")
    flags = "--method lora --save_steps 2 --save_total_limit 1 --learning_rate 1e-2"
    budget = train(tmp_path, flags, choice, OVERWRITE)["training"]["budget"]
    assert budget["met"] if "forgetting" in choice else budget is None
    assert mine.items() <= contents(tmp_path).items()
    assert [file.parent.name for file in tmp_path.glob("checkpoint-*/trainer_state.json")] == ["checkpoint-6"]


def test_a_format_1_run_keeps_what_is_not_surely_its_own(fresh, train, tmp_path):
    saved = shutil.copytree(SAVED, tmp_path / "saved")
    kept = {name: data for name, data in contents(saved).items() if name.startswith(("base/", "expected"))}
    train(saved, PLAIN, OVERWRITE, model=saved / "base")
    assert kept.items() <= contents(saved).items()
    assert contents(saved).keys() - kept.keys() == contents(fresh).keys()


@pytest.mark.parametrize(
    "name", ["run.yaml", "report.json", "metrics.jsonl", "adapter_config.json", "private", "base/x"]
)
def test_a_users_file_in_the_way_is_refused(name, finished_run, data, tmp_path, refused):
    mine = add_files(tmp_path, name)
    assert "is in the way" in refused(train_flags(finished_run, data, tmp_path, PLAIN, OVERWRITE))
    assert contents(tmp_path) == mine


@pytest.mark.parametrize(
    "flag",
    [
        "--model {run}/checkpoint-20",
        "--model {links}/checkpoint",
        "--data {run}/metrics.jsonl",
        "--data {run}",
        "--data {links}",
        "--eval_data {links}/rows.jsonl",
        "--replay {run}/report.json",
        "--original_data old={run}/private/domains.json",
        "--earlier_runs {run}",
    ],
)
def test_an_input_among_the_replaced_files_is_refused(flag, old, base, data, tmp_path, refused):
    links, before = tmp_path / "links", contents(old)
    links.mkdir()
    (links / "checkpoint").symlink_to(old / "checkpoint-20"), (links / "rows.jsonl").symlink_to(old / "metrics.jsonl")
    assert "is an input" in refused(train_flags(base, data, old, OVERWRITE, flag.format(run=old, links=links)))
    assert contents(old) == before


def test_the_config_file_is_an_input(old):
    parsed, rest = parse(make_parser("train"), [f"--config={old}/run.yaml", f"--output_dir={old}", "--overwrite"])
    with pytest.raises(UserError, match="run.yaml is an input"):
        Run(build(RunSettings, parsed), training_arguments(parsed, rest), parsed.config)


def test_a_run_on_an_earlier_run_is_replaced_with_its_base(finished_run, old, data, train, refused):
    train(old, "--method lora --replay none", OVERWRITE, model=finished_run)
    assert MoEAdapter.from_pretrained(old).config.base_model == str(old / "base")
    assert "is an input" in refused(train_flags(old / "base", data, old, OVERWRITE))
    with pytest.raises(UserError, match="is an input"):
        python_trainer(old / "base", old, overwrite=True).train()
    train(old, PLAIN, OVERWRITE)
    assert not (old / "base").exists()


def test_the_users_model_and_data_may_lie_in_the_folder(old, base, data, train):
    model, rows = shutil.copytree(base, old / "base"), shutil.copy(data, old / "report.jsonl")
    train(old, PLAIN, OVERWRITE, model=model, data=rows)
    assert contents(model) == contents(base) and rows.read_text() == data.read_text()


@pytest.mark.parametrize(
    "fault, status, ranks",
    [
        (partial(faults.signal_at, signal.SIGKILL, 3), -signal.SIGKILL, 1),
        (partial(faults.signal_at, signal.SIGKILL, 3), -signal.SIGKILL, 2),
        (faults.diverge, 2, 1),
    ],
)
@pytest.mark.thinned(2)
def test_the_old_result_outlives_a_broken_overwrite(fault, status, ranks, old, base, data, tmp_path):
    before, log = contents(old), tmp_path / "log"
    run(train_flags(base, data, old, PLAIN, OVERWRITE), log, ranks, fault, status)
    assert contents(old) == before
    run(train_flags(base, data, old, PLAIN, RESUME), log, ranks)
    assert json.loads((old / "report.json").read_text())["training"]["first_step"] == 2
    run(train_flags(base, data, tmp_path / "whole", PLAIN), log, ranks)
    assert contents(old).keys() == contents(tmp_path / "whole").keys()
    assert_identical(old, tmp_path / "whole")


@pytest.mark.parametrize("fault", [partial(faults.kill_after_removing, 3), faults.kill_while_moving_in])
def test_a_kill_during_the_swap_loses_nothing(fault, old, fresh, base, data, train, tmp_path):
    run(train_flags(base, data, old, PLAIN, OVERWRITE), tmp_path / "log", 1, fault, -signal.SIGKILL)
    assert train(old, PLAIN, RESUME)["training"]["first_step"] == 6
    assert contents(old).keys() == contents(fresh).keys()
    assert_identical(old, fresh)


class Crash(TrainerCallback):
    def on_save(self, *_, **__):
        raise RuntimeError("crash")


class OwnLog(TrainerCallback):
    def on_train_end(self, args, *_, **__):
        with open(f"{args.output_dir}/log.txt", "w") as file:
            file.write("new")


def test_overwriting_from_python(base, tmp_path):
    earlier = python_trainer(base, tmp_path, max_steps=8)
    earlier.train(), earlier.save_model()
    mine = add_files(tmp_path, *MINE, "log.txt")
    before = contents(tmp_path)
    with pytest.raises(UserError, match="earlier run"):
        python_trainer(base, tmp_path).train()
    with pytest.raises(RuntimeError, match="crash"):
        python_trainer(base, tmp_path, [Crash()], rank=2, overwrite=True).train()
    assert contents(tmp_path) == before

    trainer = python_trainer(base, tmp_path, [OwnLog()], rank=2)
    trainer.train(True)
    assert trainer._initial_global_step == 2 and trainer.args.output_dir == str(tmp_path)
    assert MoEAdapter.from_pretrained(tmp_path).config.lora_rank == 2
    assert mine.items() <= contents(tmp_path).items() and (tmp_path / "log.txt.1").read_text() == "new"
    assert "8" not in checkpoints(tmp_path) and not (tmp_path / "tokenizer.json").exists()


@pytest.mark.parametrize(
    "command", ["eval --eval_tokens 20 --skill_requests 0 --sample_answers 0 --eval_data", "inspect --data"]
)
def test_a_report_replaces_only_a_report(command, finished_run, data, tmp_path, refused):
    def flags(folder, source=data):
        return command, source, "--model", finished_run, "--overwrite --output_dir", tmp_path / folder

    for name in ("report.json", "report.html"):
        mine = add_files(tmp_path / name, name)
        assert "is in the way" in refused(*flags(name))
        assert contents(tmp_path / name) == mine
    assert cli(*flags("out")) == cli(*flags("out")) == 0
    drop_record(tmp_path / "out")
    assert cli(*flags("out")) == 0
    assert "is an input" in refused(*flags("out", tmp_path / "out/report.json"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_folder_takes_one_run_at_a_time(ranks, base, data, tmp_path, refused):
    folder, sign = tmp_path / "run", tmp_path / "training"
    command = partial(train_flags, base, data, folder, PLAIN)
    with started(command(), tmp_path / "first.log", ranks, partial(faults.hang_at, 3, sign)) as processes:
        while not sign.exists():
            assert processes[0].is_alive()
            time.sleep(0.1)
        before = contents(folder)
        for flags in ("", OVERWRITE, RESUME):
            assert "in use by another run" in refused(command(flags))
        assert "in use by another run" in run(command(RESUME), tmp_path / "second.log", ranks, status=2)
        assert "in use" in refused("inspect --model", base, "--data", data, "--output_dir", folder)
        with pytest.raises(UserError, match="in use by another run"):
            python_trainer(base, folder, overwrite=True).train()
        assert contents(folder) == before
    run(command(RESUME), tmp_path / "resumed.log", ranks)  # the first was killed


def test_a_trainer_holds_the_lock(base, data, tmp_path, refused):
    messages = []

    class Intrude(TrainerCallback):
        def on_train_end(self, *_, **__):
            messages.append(refused(train_flags(base, data, tmp_path, OVERWRITE)))

    python_trainer(base, tmp_path, [Intrude()]).train()
    assert "in use by another run" in messages[0]
