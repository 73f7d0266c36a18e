import pytest
import torch
from torch.testing import assert_close
from transformers import TrainerCallback

from moe_ft import MoEAdapter, MoETrainer, MoETrainingArguments, UserError
from moe_ft.anatomy.layers import find_layers
from moe_ft.callbacks import BalanceCallback, RoutingMonitorCallback
from moe_ft.engine.runner import Runner
from moe_ft.routing.usage import measure_usage
from tests.callbacks.trainers import fit
from tests.tiny import ROUTING_KINDS, chat_rows, tiny_model, tiny_tokenizer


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
@pytest.mark.thinned(3)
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


class RouterGradients(TrainerCallback):
    def __init__(self, adapter):
        self.routers, self.by_step = list(adapter.model.overlay.parameters()), []

    def on_pre_optimizer_step(self, *_, **__):
        self.by_step.append(torch.cat([router.grad.flatten() for router in self.routers]))


def side_gradients(kind, folder, rows, balance, family="granitemoe", **settings):
    """For each step, what `balance` adds to the routers' gradient. The rate is too small to move them."""
    settings = {"learning_rate": 1e-30, "max_grad_norm": 0, "train_sampling_strategy": "sequential"} | settings

    def gradients(*callbacks):
        adapter = MoEAdapter(tiny_model(family, router_aux_loss_coef=0.0)).unfreeze_routers()
        record = RouterGradients(adapter)
        if kind == "MoETrainer":
            moe_trainer(adapter, folder, rows, [*callbacks, record], **settings).train()
        else:
            fit(adapter.model, folder, [*callbacks, record], kind, rows=rows, **settings)
        return torch.stack(record.by_step)

    return gradients(balance) - gradients()


def moe_trainer(adapter, folder, rows, callbacks, **settings):
    args = MoETrainingArguments(folder, replay="none", save_strategy="no", disable_tqdm=True, **settings)
    return MoETrainer(adapter.model, args, rows, processing_class=tiny_tokenizer(), callbacks=callbacks)


SHORT_ANSWERS = [{"prompt": "a long question " * length, "completion": "y" * (5 - length)} for length in (1, 2, 3, 4)]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_routing_counts_cover_the_prompt_in_the_last_layer(checkpointing, tmp_path):
    adapter, monitor = MoEAdapter(tiny_model("gpt_oss")).add_lora(), RoutingMonitorCallback()
    trainer = moe_trainer(
        adapter, tmp_path, SHORT_ANSWERS, [monitor], max_steps=1, activation_checkpointing=checkpointing
    )
    expected = measure_usage(Runner(adapter), trainer.train_dataset).picks
    skipped = []
    adapter.layers[-1].experts.register_forward_hook(lambda _, args, __: skipped.append((args[2] == 0).any()))
    trainer.train()
    assert monitor.total.sum(1).tolist() == [2 * trainer.train_dataset.lengths.sum()] * 2
    assert_close(monitor.total.float(), expected)
    assert skipped and all(skipped)


def test_the_balance_loss_covers_the_prompt_in_the_last_layer(tmp_path):
    packed, padded = (
        side_gradients(kind, tmp_path, SHORT_ANSWERS, BalanceCallback(weight=1), "gpt_oss", max_steps=1)
        for kind in ("MoETrainer", "Trainer")
    )
    assert_close(packed, padded, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    "split", [{"token_budget": 40}, {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}]
)
def test_each_token_of_a_step_weighs_the_same(split, tmp_path):
    whole, parts = (
        side_gradients("MoETrainer", tmp_path, SHORT_ANSWERS, BalanceCallback("none", z_loss=1), max_steps=1, **more)
        for more in ({}, split)
    )
    assert_close(parts, whole, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("kind", ["MoETrainer", "Trainer", "SFTTrainer"])
def test_a_short_last_step_gets_the_whole_balance_gradient(kind, tmp_path):
    settings = {"max_steps": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    steps = side_gradients(kind, tmp_path, chat_rows(2) * 5, BalanceCallback(weight=1), **settings)
    assert steps[0].abs().max() > 1e-2
    assert_close(steps, steps[:1].expand_as(steps), atol=1e-5, rtol=1e-3)
