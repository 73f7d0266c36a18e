from pathlib import Path

import pytest
import yaml

from moe_ft import UserError
from moe_ft.cli.parsing import build
from moe_ft.cli.train import make_parser, parse, training_arguments
from moe_ft.settings import RunSettings
from tests.conftest import cli

RELEASED_RUN = Path(__file__).parent.parent / "training/saved_run"


def read(folder, text, *flags):
    (folder / "config.yaml").write_text(text)
    parsed, rest = parse(make_parser("train"), ["--config", str(folder / "config.yaml"), *flags])
    return vars(build(RunSettings, parsed)) | vars(training_arguments(parsed, rest))


@pytest.mark.parametrize(
    "line, value",
    [
        ("save_strategy: no", "no"),
        ("eval_strategy: no", "no"),
        ("include_num_input_tokens_seen: false", "no"),
        ("report: no", False),
        ("resume_from_checkpoint: no", False),
        ("experts: [1:3]", ["1:3"]),
        ("experts: 1:30", ["1:30"]),
        ("experts: [1:3,5,2:0, 7]", ["1:3,5", "2:0", "7"]),
        ("experts:\n- 1:3,5\n- 7", ["1:3,5", "7"]),
        ("lora_targets: [attention,dense]", ["attention", "dense"]),
        ("layers: 010", "010"),
        ("revision: 1.10", "1.10"),
        ("text_column: on", "on"),
        ("domain_name: 'null'", "null"),
        ("lora_rank: null", 8),
        ("max_grad_norm: .inf", float("inf")),
        ("report_to: [wandb, tensorboard]", ["wandb", "tensorboard"]),
        ("original_data: {no: 007}", ["no=007"]),
        ("lr_scheduler_kwargs: {min_lr: 1e-6, mode: no, steps: 3}", {"min_lr": 1e-6, "mode": "no", "steps": 3}),
    ],
)
def test_a_value_is_the_text_that_was_written(line, value, tmp_path):
    assert read(tmp_path, line)[line.partition(":")[0]] == value


@pytest.mark.parametrize(
    "text, cause", [("experts: [1: 3]", "line 1: experts"), ("config: other.yaml", "include"), ("- a", "name: value")]
)
def test_a_file_that_cannot_be_flags_is_refused(text, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, text)


def test_a_flag_overrides_the_file_under_either_name(tmp_path):
    text = "activation_checkpointing: false\nlora_targets: [dense]"
    values = read(tmp_path, text, "--gradient_checkpointing", "--lora-targets", "shared")
    assert values["activation_checkpointing"] and values["lora_targets"] == ["shared"]


@pytest.fixture
def released(data, tmp_path):
    paths = "--model", RELEASED_RUN / "base", "--data", data, "--output_dir", tmp_path / "run"
    return "train --config", RELEASED_RUN / "run.yaml", *paths, "--max_steps 1"


def test_the_released_run_yaml_works_as_it_is(released, capsys):
    assert cli(*released) == 0
    assert "no effect" not in capsys.readouterr().err


def test_a_recorded_value_without_effect_gets_a_note(released, tmp_path, capsys, refused):
    changes = "--method experts --replay none --report false"
    assert "--lora_rank has no effect" in refused(*released, changes, "--lora_rank 2")
    assert cli(*released, changes) == 0
    assert capsys.readouterr().err.count("From --config: --replay_tokens has no effect with --replay none.") == 1
    assert cli("train --config", tmp_path / "run/run.yaml", "--output_dir", tmp_path / "again") == 0


def test_a_written_value_without_effect_is_refused(tmp_path, refused_early):
    (tmp_path / "config.yaml").write_text("top_p: 0.5")
    assert "--top_p has no effect" in refused_early("--config", tmp_path / "config.yaml")


def test_run_yaml_leaves_automatic_checkpointing_open(finished_run):
    assert yaml.safe_load((finished_run / "run.yaml").read_text())["activation_checkpointing"] is None
