import json

import pytest
import torch

from moe_ft import MoEAdapter, measure_forgetting
from moe_ft.callbacks import AnchorCallback
from moe_ft.data.encoder import Encoder
from moe_ft.data.suite import built_in_suite
from moe_ft.engine.runner import Runner
from moe_ft.report.verdict import forgetting
from moe_ft.retention.job import Job
from moe_ft.retention.moments import SecondMoments
from moe_ft.retention.replay import gather_replay
from moe_ft.retention.selection import unlike
from moe_ft.retention.shield import Damper
from moe_ft.retention.teacher import Teacher
from tests.callbacks.trainers import fit
from tests.conftest import cli, train_flags
from tests.tiny import logits, perturb, random_examples, tiny_model, write_rows

DIGITS = [{"text": str(7**power)} for power in range(20, 60)]


def test_replay_grows_with_the_run(tokenizer):
    def replay_budget(steps):
        return Job(Encoder(tokenizer).load(DIGITS), Encoder(tokenizer), steps).replay_tokens

    assert replay_budget(10) < replay_budget(100_000) < replay_budget(10**10) == replay_budget(10**11)


def test_what_is_measured_is_never_replayed(tokenizer):
    encoder = Encoder(tokenizer)
    own = encoder.load(
        [built_in_suite(encoder)["prose"][0], "a passage that is also measured", "only ever replayed, 123"]
    )
    job = Job(encoder.load(DIGITS), encoder, measured=[encoder.load(["See a passage that is also measured."])])
    replay = gather_replay(tiny_model(), job, 5000, [own])
    assert [any(sample.ids.tolist() == row.ids.tolist() for sample in replay) for row in own] == [False, False, True]


def test_samples_like_the_new_data_are_left_out(tokenizer):
    encoder = Encoder(tokenizer)
    alike, other = encoder.load([str(3**70), "Quite another kind of text."])
    assert unlike([alike, other], encoder.load([*DIGITS, "+"])[:40]) == [other]


def test_cached_states_give_the_plain_kl():
    adapter, examples = perturb(MoEAdapter(tiny_model()).add_lora()), random_examples()
    total = 0
    for example in examples:
        ids = torch.tensor(example.ids)[None]
        tuned, base = (logits(model, ids)[0, :-1].log_softmax(-1) for model in (adapter.model, tiny_model()))
        total += float((base.exp() * (base - tuned)).sum(-1)[example.labelled[1:]].sum())
    measured = Teacher.record(Runner.base_of(adapter), examples).mean_divergence(Runner(adapter))
    assert measured == pytest.approx(total / sum(example.label_count for example in examples), rel=1e-2)


def test_the_anchor_works_in_a_stock_trainer(tokenizer, tmp_path):
    def moved(*callbacks):
        model = tiny_model()
        fit(model, tmp_path, list(callbacks), max_steps=20)
        return measure_forgetting(model, tokenizer, {"digits": DIGITS[30:]}, tiny_model())["digits"]["kl"]

    assert moved(AnchorCallback(DIGITS[:30])) < 0.5 * moved()


def test_the_damper_spares_quiet_directions():
    samples = torch.randn(4000, 8, generator=torch.Generator().manual_seed(0)) * torch.tensor([30.0, *[1] * 7])
    moments = SecondMoments.empty(8, samples.device)
    moments.add(samples)
    gains = Damper.fit(moments)(torch.eye(8)).diagonal()
    assert gains[0] < 0.2 and gains[1:].min() > 0.9


def test_the_budget_is_kept(train, skilled, tmp_path):
    flags = "--method lora --max_steps 24 --learning_rate 1e-2"
    free = train(tmp_path / "free", flags, "--max_forgetting 100", model=skilled)["training"]["budget"]
    limit = free["kl"] / 3
    tight = train(tmp_path / "tight", flags, f"--max_forgetting {limit}", model=skilled)
    assert tight["training"]["budget"]["met"] and tight["training"]["budget"]["kl"] <= limit
    # The anchor was steered, so even the last step forgot less.
    assert tight["history"][-2]["forgetting/held_out_replay"] < 0.75 * free["kl"]


@pytest.mark.parametrize("method", ["lora", "plugin", "full"])
@pytest.mark.thinned(3)
def test_an_update_is_scaled_back_where_steering_is_not_enough(method, train, skilled, tmp_path, capsys):
    flags = f"--method {method} --max_steps 2 --learning_rate 3e-2 --max_forgetting"
    free = train(tmp_path / "free", flags, "100", model=skilled)
    limit = min(entry["forgetting/held_out_replay"] for entry in free["history"][:2]) / 4
    tight = train(tmp_path / "tight", flags, str(limit), model=skilled)
    budget = tight["training"]["budget"]
    assert (
        0 < budget["scale"] < 1 and 0.5 * limit < budget["kl"] <= limit and "% of its update" in capsys.readouterr().err
    )
    assert tight["new"]["nll_after"] == pytest.approx(budget["loss"]) != budget["unscaled_loss"]  # it was saved so


def test_a_budget_that_never_binds_is_not_blamed_and_does_not_weaken_the_anchor(train, tmp_path):
    report = train(tmp_path, "--method lora --max_forgetting 1000 --learning_rate 1e-7 --anchor_weight 2")
    assert report["training"]["budget"]["met"] and report["verdict"]["ready"] is not True
    assert {entry["anchor/weight"] for entry in report["history"] if "anchor/weight" in entry} == {2}


def test_an_impossible_budget_holds_and_is_said(train, tmp_path, capsys):
    report = train(tmp_path, "--method lora --max_forgetting 1e-12")
    assert not report["training"]["budget"]["met"] and report["verdict"]["ready"] is False and forgetting(report) < 1e-6
    assert "Nothing that it learned fits" in capsys.readouterr().out


def test_replay_that_is_all_measured_is_refused(base, data, tmp_path, refused):
    digits = write_rows(tmp_path / "digits.jsonl", DIGITS)
    assert "must differ" in refused(
        train_flags(base, data, tmp_path / "run", "--replay", digits, f"--original_data d={digits}")
    )


@pytest.mark.parametrize("from_export", [False, True])
def test_a_run_builds_on_an_earlier_one(from_export, finished_run, train, tmp_path):
    assert cli("export", finished_run, "--to", tmp_path / "first") == 0
    model, flags = (tmp_path / "first", ["--earlier_runs", finished_run]) if from_export else (finished_run, [])
    report = train(
        tmp_path / "next", "--method plugin", *flags, model=model, data=write_rows(tmp_path / "digits.jsonl", DIGITS)
    )
    earlier = json.loads((finished_run / "report.json").read_text())["new"]
    assert report["original"]["earlier: run"]["nll_before"] == pytest.approx(earlier["nll_after"], abs=1e-3)
    assert cli("export", (tmp_path / "next").rename(tmp_path / "moved"), "--to", tmp_path / "second") == 0
    assert json.loads((tmp_path / "second/config.json").read_text())["num_local_experts"] == 8 + 4 + 4


@pytest.mark.parametrize(
    "flags, rate",
    [("--max_steps 4", 3e-3), ("--max_steps 32", 2e-3), ("--max_steps 130", 1e-3), ("--replay none", 1e-3)],
)
def test_only_short_shielded_runs_raise_the_rate(flags, rate, train, tmp_path):
    assert train(tmp_path, "--method lora --report false", flags)["training"]["learning_rate"] == pytest.approx(rate)
