import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from moe_ft import MoEAdapter, load_examples
from moe_ft.anatomy.layers import decoder_layers
from moe_ft.callbacks import ShieldCallback
from moe_ft.engine.runner import Runner
from moe_ft.example import Example
from moe_ft.retention.lora_pairs import lora_pairs
from moe_ft.retention.readings import read_replay
from moe_ft.retention.sink import exposed_sink_layers
from tests.callbacks.trainers import make_trainer
from tests.skilled import language_rows
from tests.tiny import FAMILIES, tiny_model

TEXT, CHAT, AFTER_BOS = Example.of(range(5, 17)), Example.of(range(5, 17), start=9), Example.of(range(12))


def with_a_sink(depth):
    """A model of six layers. The first token's state is huge after `depth` of them."""

    def enlarge(_, __, states):
        return torch.cat([1000 * states[:, :1], states[:, 1:]], 1)

    model = tiny_model(num_hidden_layers=6)
    if depth:
        model.model.layers[depth - 1].register_forward_hook(enlarge)
    return model


@pytest.mark.parametrize(
    "depth, new, count",
    [
        (1, [TEXT], 1),
        (2, [CHAT, TEXT], 2),
        (2, [TEXT.cut(2)], 2),
        (2, [CHAT], 0),
        (2, [AFTER_BOS], 0),
        (3, [TEXT], 0),
        (0, [TEXT], 0),
    ],
)
def test_an_early_sink_is_exposed_by_text_that_begins_with_any_token(depth, new, count):
    model = with_a_sink(depth)
    assert exposed_sink_layers(Runner(model), new) == [layer for _, layer in decoder_layers(model)][:count]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_model_of_any_family_has_no_sink(family):
    assert not exposed_sink_layers(Runner(tiny_model(family)), [TEXT])


def test_a_dense_model_under_another_trainer_is_not_probed():
    config = LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    assert exposed_sink_layers(Runner(LlamaForCausalLM(config)), [TEXT]) == []


def test_the_shield_takes_a_quarter_of_the_step_in_those_layers(tokenizer, tmp_path):
    def one_step(sample):
        """B is not zero, so that A has a gradient and is not aimed."""
        model = MoEAdapter(with_a_sink(2)).add_lora().model
        model.overlay.draw_low_rank(0)
        pairs, replay = lora_pairs(model), list(load_examples(language_rows(8, 0), tokenizer))
        for pair in pairs:
            pair.b.data.normal_(std=0.01)
        shield = ShieldCallback(read_replay(Runner.base_of(model), replay, pairs).dampers, sample)
        before = {pair.name: (pair.a.clone(), pair.b.clone()) for pair in pairs}
        make_trainer(model, tmp_path, [shield], max_steps=1).train()
        return {pair.name: (pair.a - before[pair.name][0], pair.b - before[pair.name][1]) for pair in pairs}

    usual, slowed = one_step([CHAT]), one_step([TEXT])
    assert all(step.any() for step in usual["model.layers.0.self_attn.v_proj.weight"])
    for name, steps in usual.items():
        share = 0.25 if int(name.split(".")[2]) < 2 else 1
        torch.testing.assert_close(slowed[name], tuple(share * step for step in steps), atol=1e-6, rtol=1e-3)
