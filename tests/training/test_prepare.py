"""The command line, MoETrainer, the documented flow and `protect` prepare a run in one way."""

from dataclasses import asdict

import pytest
import torch
from torch.testing import assert_close

from moe_ft import MoEAdapter, MoETrainer, MoETrainingArguments, UserError, load_model, measure_forgetting
from moe_ft.cli.main import main
from moe_ft.engine.runner import Runner
from moe_ft.retention import job as job_module
from tests.conftest import overlay
from tests.tiny import IDS, chat_rows, logits, perturb, tiny_model

QUIET = {"save_strategy": "no", "disable_tqdm": True}


@pytest.mark.parametrize("method", ["lora", "plugin", "lora+plugin"])
@pytest.mark.parametrize("replay_tokens", [900, None])
@pytest.mark.thinned(5)
def test_every_way_in_ends_with_the_same_tensors(method, replay_tokens, base, data, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(job_module, "MIN_REPLAY_TOKENS", 500)
    monkeypatch.setattr(job_module, "_REPLAY_SHARE", 2.0)  # so that even this run's replay outgrows the least
    settings = {"max_steps": 6, "seed": 3} | ({"replay_tokens": replay_tokens} if replay_tokens else {})
    flags = settings | {"model": base, "data": data, "method": method, "report": False, "dtype": "float32"}
    assert main(["train", f"--output_dir={tmp_path}/command", *(f"--{key}={flags[key]}" for key in flags)]) == 0
    for warms_up_first in {False, "plugin" in method}:
        adapter, folder = MoEAdapter(load_model(base, torch.float32)), tmp_path / str(warms_up_first)
        if "lora" in method:
            adapter.add_lora()
        if "plugin" in method:
            adapter.add_experts(4)
        if warms_up_first:
            adapter.warm_up(data, tokenizer)
        MoETrainer(adapter.model, MoETrainingArguments(folder, **settings, **QUIET), data, None, tokenizer).train()
        adapter.save_pretrained(folder)
        assert_close(overlay(folder), overlay(tmp_path / "command"), atol=0, rtol=0)


def test_a_warm_up_on_the_runs_own_replay_is_not_repeated(tokenizer, tmp_path, capsys):
    adapter = MoEAdapter(tiny_model()).add_experts(2)
    adapter.warm_up(chat_rows(), tokenizer, replay_tokens=600)
    args = MoETrainingArguments(tmp_path, max_steps=1, **QUIET)
    MoETrainer(adapter.model, args, chat_rows(), None, tokenizer).train()
    assert capsys.readouterr().err.count("Warm-up, rows") == 1


def test_arguments_come_back_as_they_were_given(tokenizer, tmp_path):
    args = MoETrainingArguments(tmp_path, max_steps=1, replay="none", **QUIET)
    before, rates = asdict(args), []
    for add in (MoEAdapter.add_lora, MoEAdapter.train_everything):
        trainer = MoETrainer(add(MoEAdapter(tiny_model())).model, args, chat_rows(), None, tokenizer)
        trainer.train()
        rates.append(trainer.optimizer.param_groups[0]["initial_lr"])
    assert rates == [1e-3, 2e-5] and asdict(args) == before


def test_no_pass_of_a_run_is_over_the_token_budget(train, tmp_path, monkeypatch):
    oversized, forward = [], Runner.forward

    def watched(runner, batch, *rest, **options):
        if len(batch.members) > 1 and len(batch.uses) > 100:
            oversized.append(len(batch.uses))
        return forward(runner, batch, *rest, **options)

    monkeypatch.setattr(Runner, "forward", watched)
    flags = "--method lora+plugin+experts --max_forgetting 1 --forgetting_steps 3 --dead_expert_window 3"
    train(tmp_path, flags, "--expert_threshold 0.1 --token_budget 100 --per_device_train_batch_size 16")
    assert not oversized


def test_measuring_leaves_the_users_models_as_they_were(tokenizer):
    def traces(model):
        hooks = [(len(m._forward_hooks), len(m._forward_pre_hooks), sorted(vars(m))) for m in model.modules()]
        return model.config._attn_implementation, model.config._experts_implementation, model.training, hooks

    tuned, base = tiny_model(seed=1).train(), tiny_model()
    logits(tuned), logits(base), tuned.train()
    before = traces(tuned), traces(base)
    assert measure_forgetting(tuned, tokenizer, {"rows": chat_rows()}, base)["rows"]["kl"] > 0
    assert (traces(tuned), traces(base)) == before and Runner(base).traits.packs


def test_a_router_that_was_frozen_again_stays_frozen(base, tmp_path):
    adapter = perturb(MoEAdapter(load_model(base, torch.float32)).unfreeze_routers()).freeze_routers(layers=0)
    adapter.save_pretrained(tmp_path)
    reloaded = MoEAdapter.from_pretrained(tmp_path, dtype=torch.float32)
    assert [tensor.requires_grad for tensor in reloaded.model.overlay.parameters()] == [False, True]
    assert_close(logits(reloaded.model), logits(adapter.model))
    assert all(tensor.requires_grad for tensor in reloaded.unfreeze_routers().model.overlay.parameters())


def test_predict_gives_the_first_choices_and_the_loss(tokenizer, tmp_path):
    model = perturb(MoEAdapter(tiny_model()).add_lora()).model
    trainer = MoETrainer(model, MoETrainingArguments(tmp_path), chat_rows(), None, tokenizer)
    rows = chat_rows(5, seed=1)
    predictions, labels, metrics = trainer.predict(rows)
    assert metrics["test_loss"] == pytest.approx(trainer.evaluate(rows)["eval_loss"])
    for example, predicted, wanted in zip(trainer.job.encoder.load(rows), predictions, labels, strict=True):
        plain = logits(model, torch.tensor(example.ids)[None])[0, :-1].argmax(-1)[example.labelled[1:]]
        assert predicted[wanted != -100].tolist() == plain.tolist()
        assert wanted[wanted != -100].tolist() == example.ids[example.labelled].tolist()


def test_merging_in_place_changes_the_base_until_it_is_undone():
    original = tiny_model().to(torch.bfloat16).state_dict()
    adapter = perturb(MoEAdapter(tiny_model().to(torch.bfloat16)).add_lora().unfreeze_routers())
    base, untuned = adapter.model.get_base_model(), logits(tiny_model().to(torch.bfloat16))
    merged = {name: tensor.clone() for name, tensor in adapter.merge().state_dict().items()}
    adapter.model.merge_adapter()
    assert_close(base.state_dict(), merged, atol=0, rtol=0)
    with adapter.disabled():
        assert_close(logits(adapter.model, IDS), untuned, atol=0.02, rtol=0)
    assert_close(base.state_dict(), merged, atol=0, rtol=0)
    adapter.model.unmerge_adapter()
    assert_close(base.state_dict(), original, atol=0, rtol=0)
    with pytest.raises(UserError, match="number of experts"):
        adapter.add_experts(2).model.merge_adapter()


def test_a_run_prints_its_phases_and_aligned_lines(train, tmp_path, capsys):
    train(tmp_path, "--method lora+plugin --logging_steps 2")
    printed = capsys.readouterr()
    lines = printed.err.splitlines()
    titles = [line for line in lines if line.startswith("[")]
    assert titles == ["[1/5] Loading", "[2/5] Replay", "[3/5] Warm-up", "[4/5] Training", "[5/5] Report"]
    header, *rows = lines[lines.index(titles[3]) + 1 : lines.index(titles[4])]
    assert rows.pop(2).split()[:3] == ["4/6", "held-out", "loss"]
    assert header.split() == ["step", "loss", "replay", "KL", "gradient", "rate", "left"]
    assert [row.split()[0] for row in rows] == ["2/6", "4/6", "6/6"] and {len(row) for row in rows} == {len(header)}
    assert "{'loss'" not in printed.out + printed.err and "\r" not in printed.err
