"""Each part of retention, at its default strength, against the same run without it."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, set_seed

from moe_ft import MoEAdapter, MoETrainer, MoETrainingArguments, load_examples, load_model, measure_forgetting, protect
from moe_ft.callbacks import AnchorCallback, ShieldCallback, SilenceCallback
from moe_ft.engine.runner import Runner
from moe_ft.retention.lora_pairs import lora_pairs
from moe_ft.retention.readings import read_replay
from moe_ft.training.prepare import Start
from tests.callbacks.trainers import make_trainer
from tests.skilled import language_rows
from tests.tiny import chat_rows, tiny_tokenizer

KNOWN = language_rows(40, seed=1)
REPLAY = {"replay_tokens": 2000}


def forgetting(model):
    return measure_forgetting(model, tiny_tokenizer(), {"known": KNOWN})["known"]["kl"]


def trainer_for(adapter, folder, **settings):
    args = MoETrainingArguments(folder, **{"max_steps": 20, "save_strategy": "no", "logging_steps": 5} | settings)
    return MoETrainer(adapter.model, args, chat_rows(), None, tiny_tokenizer())


def outcome(trainer):
    """Forgetting, once it is sure that the run learned."""
    before = trainer.evaluate(chat_rows(8, seed=2))["eval_loss"]
    trainer.train()
    assert trainer.evaluate(chat_rows(8, seed=2))["eval_loss"] < 0.8 * before
    return forgetting(trainer.model)


@pytest.mark.parametrize("add", [MoEAdapter.add_lora, MoEAdapter.train_layers, MoEAdapter.train_everything])
@pytest.mark.thinned(3)
def test_the_anchor(add, skilled, tmp_path):
    def run(**settings):
        adapter = add(MoEAdapter(load_model(skilled, torch.float32)))
        return outcome(trainer_for(adapter, tmp_path, learning_rate=3e-3, shield=False, adam_beta1=0.6, **settings))

    assert run(**REPLAY) < 0.5 * run(replay="none")


def test_the_shield(skilled, tmp_path):
    def run(shield, seed):
        adapter = MoEAdapter(load_model(skilled, torch.float32)).add_lora()
        settings = {"learning_rate": 3e-3, "anchor_weight": 0, "shield": shield, "seed": seed}
        return outcome(trainer_for(adapter, tmp_path, **settings, **REPLAY))

    # In so small a model, rounding alone moves one run's figure by a quarter.
    shielded, free = (sum(run(shield, seed) for seed in range(6)) for shield in (True, False))
    assert shielded < 0.5 * free


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": ["q_proj", "v_proj", "o_proj"]},
        {"target_modules": ["v_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ],
)
@pytest.mark.thinned(2)
def test_both_work_on_a_peft_model(targets, skilled, tmp_path):
    def run(**options):
        return sum(run_with(seed, **options) for seed in range(3))

    def run_with(seed, **options):
        set_seed(seed)
        model = get_peft_model(
            AutoModelForCausalLM.from_pretrained(skilled), LoraConfig(task_type="CAUSAL_LM", **targets)
        )
        trainer = protect(make_trainer(model, tmp_path, [], "SFTTrainer", max_steps=20, seed=seed), **options)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        assert losses[-1] < 0.8 * losses[0]
        return forgetting(model)

    unprotected = run(replay="none")
    assert run(shield=False, **REPLAY) < 0.5 * unprotected and run(anchor_weight=0, **REPLAY) < 0.5 * unprotected


def test_each_part_of_the_shield(skilled, tmp_path, monkeypatch):
    monkeypatch.setattr("moe_ft.retention.job.MIN_REPLAY_TOKENS", 2000)

    def one_step(shield):
        """How far A and B move. B is not zero, so that A has a gradient and is not aimed."""
        set_seed(0)
        model = MoEAdapter(load_model(skilled, torch.float32)).add_lora().model
        for pair in lora_pairs(model):
            pair.b.data.normal_(std=0.01)
        before = {pair.name: (pair.a.clone(), pair.b.clone()) for pair in lora_pairs(model)}
        # Unclipped, since the shield leaves what it holds out of the norm.
        make_trainer(model, tmp_path, shield, optim="sgd", max_steps=1, learning_rate=1.0, max_grad_norm=0).train()
        return {pair.name: (pair.a - before[pair.name][0], pair.b - before[pair.name][1]) for pair in lora_pairs(model)}

    shield = ShieldCallback()
    free, shielded = one_step([]), one_step([shield])
    learning = [name for name in free if not any(part in name for part in ("q_proj", "k_proj", "down_proj"))]
    dampers = dict(zip(learning, (damper for _, damper in shield.damped), strict=True))
    for name, (a_step, b_step) in free.items():
        wanted = (0.5 * dampers[name](dampers[name](a_step)), b_step) if name in dampers else (0 * a_step, 0 * b_step)
        torch.testing.assert_close(shielded[name], wanted, atol=1e-6, rtol=1e-3)


def test_lora_that_is_held_at_zero_is_not_computed_which_changes_nothing(skilled, tmp_path):
    class Computing(ShieldCallback):
        def on_step_begin(self, *_, **__):
            self.model.hooks.idle_low_rank = frozenset()

    def run(kind):
        adapter = MoEAdapter(load_model(skilled, torch.float32)).add_lora()
        adapter.model.overlay.draw_low_rank(0)
        dampers = read_replay(Runner.base_of(adapter), known, lora_pairs(adapter)).dampers
        shield, reached = kind(dampers), set()
        for pair in lora_pairs(adapter):
            pair.b.register_hook(lambda _, name=pair.name: reached.add(name))
        settings = {"optim": "sgd", "learning_rate": 1.0, "max_steps": 3, "max_grad_norm": 0.01}
        make_trainer(adapter.model, tmp_path, [shield], **settings).train()
        assert not adapter.model.hooks.idle_low_rank
        return adapter.model.overlay.of_piece("lora_b"), reached

    known = list(load_examples(KNOWN, tiny_tokenizer()))
    (skipping, fewer), (computing, every) = run(ShieldCallback), run(Computing)
    torch.testing.assert_close(skipping, computing, atol=1e-7, rtol=1e-3)
    assert fewer == {name for name, b in computing.items() if b.any()} < every == set(computing)


@pytest.mark.parametrize(
    "targets", [{"target_modules": ["q_proj"]}, {"target_modules": [], "target_parameters": ["experts.down_proj"]}]
)
def test_the_shield_never_holds_all_that_could_learn(targets, skilled, tmp_path):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(skilled), LoraConfig(task_type="CAUSAL_LM", **targets))
    protect(make_trainer(model, tmp_path, [], "SFTTrainer", max_steps=2), replay_tokens=500).train()
    assert all(pair.b.any() for pair in lora_pairs(model))


@pytest.mark.parametrize(
    "add, settings, weight",
    [
        (MoEAdapter.add_lora, {}, 1.5),
        (MoEAdapter.add_lora, {"shield": False}, 4),
        (MoEAdapter.add_lora, {"anchor_weight": 7}, 7),
        (lambda adapter: adapter.add_lora().unfreeze_routers(), {}, 4),
    ],
)
def test_the_anchor_is_lighter_where_the_shield_covers_all(add, settings, weight, skilled, tmp_path):
    trainer = trainer_for(add(MoEAdapter(load_model(skilled))), tmp_path, replay_tokens=500, **settings)
    assert [one.weight for one in trainer.prepare(Start()).callbacks if isinstance(one, AnchorCallback)] == [weight]


def test_aiming_turns_a_towards_the_new_data(skilled, tmp_path):
    def ratio(shield):
        """How much larger A x is on the new data than on what the model knows."""
        model = MoEAdapter(load_model(skilled, torch.float32)).add_lora().model
        trainer = trainer_for(MoEAdapter(model), tmp_path, max_steps=1, learning_rate=1e-9, shield=shield, **REPLAY)
        trainer.train()
        pair, sizes = next(pair for pair in reversed(lora_pairs(model)) if "v_proj" in pair.name), []
        with pair.reader.register_forward_pre_hook(lambda _, args: sizes.append((args[0] @ pair.a.T).square().mean())):
            for rows in (chat_rows(16, seed=2), KNOWN[:16]):
                Runner(model).run(trainer.job.encoder.load(rows))
        return sizes[0] / sizes[1]

    assert ratio(True) > 2 * ratio(False)


def test_the_silence_penalty(skilled, tmp_path):
    def firing(weight):
        adapter = MoEAdapter(load_model(skilled, torch.float32)).add_experts(2)
        trainer = trainer_for(adapter, tmp_path, learning_rate=0.1, anchor_weight=0, max_steps=30, **REPLAY)
        plan = trainer.prepare(Start())
        silence = next(callback for callback in plan.callbacks if isinstance(callback, SilenceCallback))
        silence.weight *= weight
        trainer.train()
        return silence.figures()["plugin/replay_firing"]

    assert firing(1) < 0.5 * firing(0)


def test_rows_learn_at_a_tenth_of_the_rate_in_any_trainer(skilled, tmp_path):
    adapter = MoEAdapter(load_model(skilled, torch.float32)).add_experts(2)
    adapter.warm_up(chat_rows(), tiny_tokenizer(), **REPLAY)
    tensors, layer = adapter.model.overlay.of_piece("plugin"), adapter.layers[-1]
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    protect(make_trainer(adapter.model, tmp_path, [], max_steps=1)).train()
    steps = [
        (tensors[name] - before[name]).abs().max().item() for name in (layer.router_weight_name, layer.expert_names[0])
    ]
    assert steps == pytest.approx([1e-3, 1e-2], rel=0.01)  # Adam's first step is as large as its rate
