import math

import pytest
import torch
from transformers import TrainerCallback

from moe_ft import MoEAdapter, MoETrainer, MoETrainingArguments, load_examples
from moe_ft import callbacks as moe
from moe_ft.anatomy.layers import find_layers
from moe_ft.callbacks.routed import RoutedCallback
from moe_ft.routing.capacity import within_capacity
from tests.callbacks.test_balance import router_gradient
from tests.callbacks.trainers import fit
from tests.tiny import ROUTING_KINDS, chat_rows, tiny_model


class Spy(RoutedCallback):
    def __init__(self):
        self.seen = []

    def routed(self, place, layer, picks, weights):
        real = self.uses(picks) > 0
        self.seen.append((picks[real], weights[real].detach()))


@pytest.mark.parametrize("seed", range(20))
def test_capacity_keeps_each_experts_best(seed):
    generator = torch.Generator().manual_seed(seed)
    weights, picks = torch.rand(30, 6, generator=generator).pow(torch.arange(1, 7)).topk(2)
    kept = within_capacity(picks, weights, torch.ones_like(picks, dtype=torch.bool), 6, 1.1)
    for expert in range(6):
        assert sorted(weights[kept & (picks == expert)]) == sorted(weights[picks == expert])[-11:]


def test_dropped_tokens_match_an_independent_count(tmp_path, capsys):
    before, after = Spy(), Spy()
    logs = fit(tiny_model(), tmp_path, [before, moe.CapacityCallback(1.0), after], max_steps=1)
    overflow = sum(
        int((picks.flatten().bincount() - math.ceil(picks.numel() / 8)).clamp(min=0).sum()) for picks, _ in before.seen
    )
    assert logs[0]["capacity/dropped"] == overflow == sum(int((weights == 0).sum()) for _, weights in after.seen) > 0
    assert "Warning: capacity" in capsys.readouterr().err


def test_capacity_steps_down_on_a_plateau(tmp_path):
    logs = fit(
        tiny_model(), tmp_path, [moe.CapacityCallback([1.25, 1.1, 1.0], 2, 0.5)], max_steps=8, learning_rate=1e-9
    )
    assert [entry["capacity/factor"] for entry in logs] == [1.25] * 3 + [1.1] * 3 + [1.0] * 2


@pytest.mark.parametrize("family", ROUTING_KINDS)
def test_top_1_comes_first_and_still_trains_the_router(family, tmp_path):
    spy = Spy()
    fit(tiny_model(family), tmp_path, [moe.TopKScheduleCallback(0.5), spy], max_steps=2)
    assert [set((weights != 0).sum(1).tolist()) for _, weights in (spy.seen[0], spy.seen[-1])] == [{1}, {2}]
    assert router_gradient(tiny_model(family), tmp_path, [moe.TopKScheduleCallback(5)])[0].abs().max() > 1e-5


def test_a_router_without_a_gradient_is_reported(tmp_path, tokenizer, capsys):
    adapter = MoEAdapter(tiny_model(num_experts_per_tok=1)).unfreeze_routers()
    MoETrainer(adapter.model, MoETrainingArguments(tmp_path), chat_rows(), processing_class=tokenizer)
    assert "cannot train its routers" in capsys.readouterr().err


def test_noise_changes_picks_until_it_is_annealed(tmp_path):
    quiet, noisy = Spy(), Spy()
    fit(tiny_model(), tmp_path, [quiet], learning_rate=0.0)
    fit(tiny_model(), tmp_path, [moe.RouterNoiseCallback(1.0, until=0.5), noisy], learning_rate=0.0)
    assert [torch.equal(a[0], b[0]) for a, b in zip(quiet.seen, noisy.seen, strict=True)] == [False] * 4 + [True] * 4


def test_checkpointing_repeats_the_same_noise(tmp_path):
    plain, repeated = (
        router_gradient(tiny_model(), tmp_path, [moe.RouterNoiseCallback(1.0, 9)], activation_checkpointing=on)[0]
        for on in (False, True)
    )
    torch.testing.assert_close(plain, repeated)


def test_the_threshold_skips_weak_experts_and_measures_its_cost(tmp_path, tokenizer):
    spy = Spy()
    logs = fit(
        tiny_model(),
        tmp_path,
        [moe.ExpertThresholdCallback(0.4, load_examples(chat_rows(), tokenizer)), spy],
        max_steps=1,
    )
    weights = torch.cat([weights for _, weights in spy.seen])
    assert weights[weights != 0].min() >= 0.4
    assert logs[0]["threshold/skipped"] == pytest.approx(float((weights == 0).float().mean()))
    assert logs[0]["threshold/loss_cost"] != 0 and logs[0]["threshold/speed_gain"] > 0


def test_routers_move_only_in_their_window_and_at_their_rate(tmp_path):
    model, rows = tiny_model(), []

    class Record(TrainerCallback):
        def on_step_begin(self, *_, **__):
            rows.append(torch.stack([layer.router.weight.detach().clone() for layer in find_layers(model)]))

    schedule = moe.RouterScheduleCallback(2, 3, layers=1, learning_rate=1e-4)
    fit(model, tmp_path, [schedule, Record()], max_steps=5, weight_decay=0.1, lr_scheduler_type="constant")
    moved = torch.stack(rows).diff(dim=0).abs().amax((2, 3))
    assert moved[:, 1].tolist() == [0, 0, pytest.approx(1e-4, rel=0.1), 0] and (moved[:, 0] > 1e-3).all()


@pytest.mark.parametrize("family", ["deepseek_v3", "ernie4_5_moe"])
def test_frozen_routers_are_bit_identical_after_weight_decay(family, tmp_path):
    adapter = MoEAdapter(tiny_model(family)).train_everything()
    fit(adapter.model, tmp_path, [], weight_decay=0.5)
    for old, new in zip(find_layers(tiny_model(family)), find_layers(adapter.merge()), strict=True):
        torch.testing.assert_close(new.router.state_dict(), old.router.state_dict(), atol=0, rtol=0)
        assert not torch.equal(new.experts.down_proj, old.experts.down_proj)


@pytest.mark.parametrize("revive", ["noise", "reset"])
def test_a_dead_expert_gets_traffic_again(revive, tmp_path):
    model, monitor = tiny_model("glm4_moe"), moe.RoutingMonitorCallback()
    find_layers(model)[0].router.e_score_correction_bias[3] = -9
    callback = moe.DeadExpertCallback(2, revive, chat_rows(seed=2))
    logs = fit(model, tmp_path, [callback, monitor])
    assert logs[1]["experts/dead"] == logs[1]["experts/revived"] == 1
    assert logs[3]["experts/dead"] == 0 and monitor.total[0, 3] > 10


def test_an_expert_that_the_original_domain_uses_is_never_reset(tmp_path):
    def run(original):
        callback = moe.DeadExpertCallback(2, "reset", original)
        fit(tiny_model(), tmp_path, [callback], rows=["aaaa"] * 8, learning_rate=1e-6)
        return callback.revived

    assert run(["aaaa"]) > 0 == run(None)


def test_forgetting_is_logged_and_can_stop_the_run(tmp_path):
    logs = fit(tiny_model(), tmp_path, [moe.ForgettingCallback({"x": ["some text"]}, 2, stop_above=1e-3)], max_steps=20)
    assert logs[-1]["step"] == 2 and logs[-1]["forgetting/x"] > 1e-3
