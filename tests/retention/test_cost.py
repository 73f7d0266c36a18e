"""The short cuts that make retention cheap give what the plain way gives."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from moe_ft import MoEAdapter, MoETrainer, MoETrainingArguments, load_model
from moe_ft.callbacks import RoutingMonitorCallback
from moe_ft.engine.runner import Runner
from moe_ft.overlay.model import identity_of
from moe_ft.retention.teacher import Teacher
from tests.tiny import chat_rows, tiny_tokenizer


def trained(base, folder, rows=None, dtype=torch.float32, callbacks=None, **settings):
    model = MoEAdapter(load_model(base, dtype)).add_lora().model
    fixed = {"max_steps": 4, "save_strategy": "no", "logging_steps": 1, "replay_tokens": 1500, "optim": "sgd"}
    args = MoETrainingArguments(folder, learning_rate=0.5, overwrite=True, **fixed | settings)
    trainer = MoETrainer(model, args, rows or chat_rows(), None, tiny_tokenizer(), callbacks)
    trainer.train()
    return trainer


@pytest.mark.parametrize("settings", [{}, {"token_budget": 90, "gradient_accumulation_steps": 2}])
def test_replay_in_the_training_pass_gives_the_same_run_in_fewer_passes(settings, skilled, tmp_path, monkeypatch):
    passes, forward = [], Runner.forward

    def counted(*arguments, **options):
        passes.append(torch.is_grad_enabled())
        return forward(*arguments, **options)

    run = partial(trained, skilled, tmp_path, shield=False, **settings)  # the anchor alone
    monkeypatch.setattr(Runner, "forward", counted)
    joined, joined_passes = run(), sum(passes)
    monkeypatch.setattr(RoutingMonitorCallback, "only_watches", False)
    apart = run()
    assert settings or (joined_passes, sum(passes)) == (4, 12)
    assert_close(joined.model.overlay.state_dict(), apart.model.overlay.state_dict(), atol=1e-5, rtol=1e-3)
    for ours, plain in zip(joined.state.log_history[:4], apart.state.log_history, strict=False):
        for figure in ("loss", "anchor/kl", "routing/entropy"):
            assert ours[figure] == pytest.approx(plain[figure], rel=1e-3, abs=1e-6)
    assert ours["anchor/kl"] > 1e-4


def test_an_anchor_pass_of_its_own_is_checkpointed_too(skilled, tmp_path, monkeypatch):
    repeated, checkpoint = [], torch.utils.checkpoint.checkpoint
    monkeypatch.setattr(
        "transformers.modeling_utils.checkpoint", lambda *a, **k: repeated.append(1) or checkpoint(*a, **k)
    )
    trainer = trained(skilled, tmp_path, max_steps=1, top_1_until=5, activation_checkpointing=True)
    assert len(repeated) == 2 * trainer.model.config.num_hidden_layers


def test_the_bases_own_samples_are_read_once_for_all_runs(skilled, tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_FT_CACHE", str(tmp_path / "cache"))
    kinds, record = set(), Teacher.record

    def noting(base, examples, title=None):
        kinds.update(example.kind for example in examples if title)
        return record(base, examples, title)

    def run(**options):
        kinds.clear()
        return trained(skilled, tmp_path / "run", **options).model.overlay.state_dict()

    monkeypatch.setattr(Teacher, "record", noting)
    first = run()
    assert "text" in kinds
    assert_close(run(), first, atol=0, rtol=0)
    assert kinds == {"near"}
    run(rows=chat_rows(seed=5))
    assert kinds == {"near"}
    (file,) = (tmp_path / "cache/readings").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert_close(run(), first, atol=0, rtol=0)
    file.write_bytes(file.read_bytes()[:-400] + bytes(range(200)) * 2)
    assert_close(run(), first, atol=0, rtol=0)
    assert "text" in kinds
    run(dtype=torch.bfloat16)
    assert "text" in kinds


def test_the_same_weights_under_other_settings_share_no_cache(base):
    model = load_model(base)
    identity = identity_of(model)
    model.config.use_cache = not model.config.use_cache
    assert identity_of(model) == identity
    model.config.num_experts_per_tok += 1
    assert identity_of(model) != identity
