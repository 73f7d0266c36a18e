import json
import signal
from functools import partial

import pytest
from transformers import AutoModelForCausalLM

from moe_ft import UserError
from moe_ft.data.encoder import Encoder
from moe_ft.data.mix import load_data
from tests.conftest import cli, train_flags
from tests.tiny import chat_rows, write_rows
from tests.training import faults
from tests.training.processes import run
from tests.training.runs import RESUME, assert_identical

PAIRS = [{"prompt": row["prompt"], "chosen": "yes", "rejected": "no"} for row in chat_rows()]
MORE_PAIRS = [{"prompt": row["prompt"], "chosen": "yes", "rejected": "no"} for row in chat_rows(42, seed=1)]
RATED = [
    {"prompt": row["prompt"], "completion": ("no", "yes")[n % 3 > 0], "label": n % 3 > 0}
    for n, row in enumerate(chat_rows(90))
]
LEARN = "--method lora --learning_rate 1e-2 --logging_steps 1"


@pytest.fixture
def pairs(tmp_path):
    return write_rows(tmp_path / "pairs.jsonl", PAIRS)


@pytest.mark.parametrize("rows, objective", [(PAIRS + MORE_PAIRS, "dpo"), (RATED, "kto")])
def test_preferences_are_recognised_learned_reported_and_exported(rows, objective, train, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", rows)
    report = train(tmp_path / "run", LEARN, "--max_steps 10 --eval_strategy steps --eval_steps 5", data=data)
    assert report["training"]["objective"] == objective and report["training"]["tokens"] > 0
    assert report["preference"]["accuracy"] == 1 and report["preference"]["margin"] > 0
    assert "learned the preference" in capsys.readouterr().out
    assert all(any(key in entry for entry in report["history"]) for key in ("anchor/kl", "eval_loss"))
    assert "Preference accuracy" in (tmp_path / "run/report.html").read_text()
    assert not list((tmp_path / "run").rglob("README.md")) + list((tmp_path / "run").rglob("training_args.bin"))
    assert cli("export", tmp_path / "run", "--to", tmp_path / "export") == 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "export").config.num_local_experts == 8
    for name, flags in (("own", []), ("given", ["--eval_data", data])):
        quick = "--eval_tokens 50 --skill_requests 0 --output_dir"
        assert cli("eval --model", tmp_path / "run", *flags, quick, tmp_path / name) == 0
        figures = json.loads((tmp_path / name / "report.json").read_text())["preference"]
        assert figures["accuracy"] == 1 and figures["count"] == (len(rows) if flags else report["preference"]["count"])


@pytest.mark.parametrize("rows", [PAIRS, [*RATED[1::3], RATED[0], RATED[3]]])
def test_kto_is_evaluated_on_both_kinds_and_on_unseen_prompts(rows, tokenizer):
    data = load_data(Encoder(tokenizer), [rows], most_held_out=100, objective="kto")
    trained, held = ({e.ids[: e.last_answer.start].tobytes() for e in part} for part in (data.train, data.test))
    assert not trained & held and set(data.test.desirable) == {True, False} and len(trained) > 5 * len(held)


def test_a_judges_rationale_goes_into_neither_answer(tokenizer):
    with pytest.raises(UserError, match="--ignore_columns rationale"):
        Encoder(tokenizer).load([PAIRS[0] | {"rationale": "The first wins."}], objective="dpo")


def test_dpo_after_a_run_starts_from_a_margin_of_zero(finished_run, pairs, train, tmp_path):
    history = train(tmp_path / "run", "--logging_steps 1", model=finished_run, data=pairs)["history"]
    assert history[0]["rewards/margins"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.thinned(2)
def test_a_killed_dpo_run_ends_like_an_unbroken_one(ranks, base, pairs, tmp_path):
    def command(name, *more):
        return train_flags(base, pairs, tmp_path / name, "--method lora+plugin --report false --save_steps 2", *more)

    run(command("whole"), tmp_path / "whole.log", ranks)
    run(command("broken"), tmp_path / "broken.log", ranks, partial(faults.kill_while_saving, 4), -signal.SIGKILL)
    run(command("broken", RESUME), tmp_path / "resumed.log", ranks)
    assert_identical(tmp_path / "whole", tmp_path / "broken")


def test_data_shows_a_rejected_answer_as_such(base, pairs, capsys):
    assert cli("data --model", base, "--data", pairs, "--json --show 2") == 0
    chosen, rejected = json.loads(capsys.readouterr().out)["examples"]
    assert (chosen["trained"], rejected["trained"], rejected["rejected"]) == (["yes<|end|>"], [], ["no<|end|>"])


def test_sft_on_pairs_imitates_the_chosen_answers(pairs, train, tmp_path):
    report = train(tmp_path / "run", "--objective sft --replay none", data=pairs)
    assert report["training"]["objective"] == "sft" and "preference" not in report


def test_mistakes_are_named(base, data, pairs, tmp_path, refused):
    def message(source, *flags):
        return refused(train_flags(base, source, tmp_path / "run", *flags))

    assert "line 1: --objective dpo needs `chosen` and `rejected`" in message(data, "--objective dpo")
    assert "--beta has no effect" in message(data, "--beta 0.3")
    assert "pairs.jsonl holds preference pairs" in message(data, "--data", pairs)
    assert "at least 2" in message(pairs, "--objective kto --per_device_train_batch_size 1")
