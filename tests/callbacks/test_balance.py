import pytest
import torch
from torch.testing import assert_close
from transformers import TrainerCallback

from moe_ft import MoEAdapter, UserError
from moe_ft.callbacks import BalanceCallback, RoutingMonitorCallback
from moe_ft.model.anatomy import find_layers
from tests.callbacks.trainers import fit
from tests.tiny import ROUTING_KINDS, chat_rows, tiny_model


@torch.no_grad()
def collapsed(family="granitemoe"):
    """Every token shares a direction, which in each layer two other experts like."""
    model = tiny_model(family)
    model.get_input_embeddings().weight[:, 0] = 0.1
    for layer in find_layers(model):
        layer.experts.down_proj *= 0.02
        rows = layer.tensor(layer.router_weight_name)
        rows *= 0.3
        rows[2 * layer.index : 2 * layer.index + 2, 0] = 0.5
    return model


def router_gradient(model, folder, balance, kind="Trainer", **settings):
    class Record(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            self.gradient = torch.cat(
                [layer.tensor(layer.router_weight_name).grad.clone() for layer in find_layers(model)]
            )

    record = Record()
    logs = fit(
        model,
        folder,
        [*balance, record],
        kind,
        max_steps=1,
        max_grad_norm=0,
        train_sampling_strategy="sequential",
        **settings,
    )
    return record.gradient, logs[0]["loss"]


@pytest.mark.parametrize("strategy, weight", [("switch", 1), ("kl", 1), ("dynamic", 1), ("bias", 0.02)])
def test_a_collapsed_router_rebalances(strategy, weight, tmp_path):
    def imbalance(*balance):
        adapter = MoEAdapter(collapsed("glm4_moe" if strategy == "bias" else "granitemoe")).unfreeze_routers()
        rate = 1e-6 if strategy == "bias" else 2e-2
        logs = fit(
            adapter.model,
            tmp_path,
            [*balance, RoutingMonitorCallback()],
            max_steps=40,
            logging_steps=5,
            learning_rate=rate,
        )
        return logs[-1]["routing/imbalance"]

    assert imbalance(BalanceCallback(strategy, weight)) < 0.6 * imbalance()


def test_layers_collapsed_onto_different_experts_score_as_collapsed(tmp_path):
    assert fit(collapsed(), tmp_path, [BalanceCallback()], max_steps=1)[0]["balance/loss"] > 2.5


@pytest.mark.parametrize("family", ROUTING_KINDS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_gradient_and_the_loss_excludes_it(family, reentrant, tmp_path):
    plain, plain_loss = router_gradient(tiny_model(family), tmp_path, [])
    expected, loss = router_gradient(tiny_model(family), tmp_path, [BalanceCallback(weight=1)])
    settings = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    assert_close(router_gradient(tiny_model(family), tmp_path, [BalanceCallback(weight=1)], **settings)[0], expected)
    assert loss == plain_loss and not torch.allclose(plain, expected, atol=1e-4)


@pytest.mark.parametrize("kind, accumulation", [("Trainer", 2), ("Trainer", 4), ("SFTTrainer", 1), ("SFTTrainer", 2)])
def test_the_loss_counts_once(kind, accumulation, tmp_path):
    def gradient(kind, accumulation):
        model, balance = tiny_model("mixtral", router_aux_loss_coef=0.5), [BalanceCallback(weight=1, z_loss=0.1)]
        return router_gradient(
            model, tmp_path, balance, kind, rows=chat_rows(8) * 4, gradient_accumulation_steps=accumulation
        )[0]

    assert_close(gradient(kind, accumulation), gradient("Trainer", 1), atol=1e-5, rtol=1e-3)


def test_z_loss_shrinks_logits(tmp_path):
    logs = fit(collapsed(), tmp_path, [BalanceCallback("none", z_loss=1)], max_steps=20)
    assert logs[-1]["balance/z_loss"] < 0.5 * logs[0]["balance/z_loss"]


def test_frozen_routers_are_refused(tmp_path):
    with pytest.raises(UserError, match="routers that train"):
        fit(MoEAdapter(tiny_model()).add_lora().model, tmp_path, [BalanceCallback()])
