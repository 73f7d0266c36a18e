import json

import pytest
import torch
from transformers import TrainerCallback

from moe_ft import MoEAdapter
from moe_ft import callbacks as moe
from moe_ft.anatomy.layers import find_layers
from tests.callbacks.trainers import fit, make_trainer
from tests.tiny import ROUTING_KINDS, chat_rows, logits, tiny_model

KEYS = [
    "routing/noise",
    "routing/top_k",
    "threshold/skipped",
    "balance/loss",
    "capacity/drop_rate",
    "routing/imbalance",
    "experts/dead",
    "router/training",
    "forgetting/mean",
    "anchor/kl",
]


def every_callback():
    other = chat_rows(8, seed=4)
    return [
        moe.RouterNoiseCallback(0.5),
        moe.TopKScheduleCallback(2),
        moe.ExpertThresholdCallback(0.2),
        moe.BalanceCallback(z_loss=1e-3),
        moe.CapacityCallback([1.25, 1.0], patience=1, min_improvement=0.9),
        moe.RoutingMonitorCallback(),
        moe.DeadExpertCallback(3, original=other),
        moe.RouterScheduleCallback(1, learning_rate=1e-3),
        moe.ForgettingCallback({"other": other}, steps=2),
        moe.AnchorCallback(other, tokens_per_step=200),
    ]


class Tracker(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        self.keys = {*getattr(self, "keys", ()), *logs}


@pytest.mark.parametrize("family", ROUTING_KINDS)
@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_figures_reach_trackers_and_the_file_without_an_adapter(kind, family, tmp_path):
    model, tracker = tiny_model(family), Tracker()
    fit(model, tmp_path, [tracker, *every_callback()], kind)
    assert set(KEYS) <= tracker.keys
    assert set(KEYS) <= set(json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[3]))
    assert not getattr(model.config, "output_router_logits", False)
    assert torch.equal(logits(model.train()), logits(model))
    assert model.generate(torch.tensor([[5, 6]]), min_new_tokens=2, max_new_tokens=2).shape == (1, 4)


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_state_survives_a_resume(kind, tmp_path):
    def run(checkpoint):
        adapter = MoEAdapter(tiny_model()).add_lora().unfreeze_routers()
        trainer = make_trainer(
            adapter.model,
            tmp_path,
            every_callback(),
            kind,
            max_steps=8,
            save_strategy="steps",
            save_steps=5,
            logging_steps=2,
        )
        trainer.train(checkpoint)
        return adapter.model.overlay.state_dict(), [
            {key: entry.get(key) for key in KEYS} for entry in trainer.state.log_history
        ]

    unbroken, resumed = run(None), run(str(tmp_path / "checkpoint-5"))
    torch.testing.assert_close(resumed[0], unbroken[0], atol=0, rtol=0)
    assert resumed[1] == unbroken[1]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_monitor_counts_real_training_tokens_once(checkpointing, tmp_path):
    model, monitor = tiny_model(), moe.RoutingMonitorCallback()
    fit(
        model,
        tmp_path,
        [monitor, moe.ForgettingCallback({"x": ["abc"]}, steps=1)],
        max_steps=6,
        activation_checkpointing=checkpointing,
    )
    tokens = sum(len(row["prompt"]) + len(row["completion"]) + 4 for row in chat_rows())
    assert monitor.total.sum(1).tolist() == [tokens * layer.top_k for layer in find_layers(model)]
