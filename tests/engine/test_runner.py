import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from moe_ft import MoEAdapter
from moe_ft.anatomy.layers import find_layers
from moe_ft.engine import hardware, host_products, tiles
from moe_ft.engine.runner import Runner
from moe_ft.engine.state import set_token_budget
from moe_ft.example import Example
from tests.tiny import perturb, plain_loss, random_examples, tiny_model, use_tiles


def gradients(adapter, loss):
    adapter.model.zero_grad()
    for part in loss:
        part.backward()
    return [tensor.grad.clone() for tensor in adapter.model.overlay.parameters() if tensor.requires_grad]


def batched_losses(runner, examples):
    for batch in runner.batches(examples):
        with runner.packing():
            hidden, head = runner.forward(batch, labelled_only=True)
            yield head.cross_entropy(hidden, batch.targets)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("family", ["granitemoe", "gemma4_text", "jamba"])
@pytest.mark.thinned(4)
def test_packing_splitting_and_checkpointing_keep_the_gradient(family, seed, monkeypatch):
    monkeypatch.setitem(hardware._PROFILES, "cpu", replace(hardware.HOST, chunk_logits=1))
    use_tiles(monkeypatch, tiles.GroupedTile if seed >= 4 else tiles.ExpertTile)
    extra = (
        {"final_logit_softcapping": 3.0}
        if family == "gemma4_text"
        else {"logits_scaling": 6.0}
        if "granite" in family
        else {}
    )
    adapter = MoEAdapter(tiny_model(family, **extra)).add_lora(rank=2).add_experts(2).unfreeze_routers()
    perturb(adapter.train_everything() if seed % 3 == 0 else adapter, 0.1)
    examples = random_examples(14, seed) * 2
    expected = gradients(adapter, [plain_loss(adapter.model, examples)])
    set_token_budget(adapter, [1000, 40][seed % 2])
    runner = Runner(adapter)
    if seed in (1, 2):
        adapter.model.activation_checkpointing_enable()
    adapter.model.train()
    for got, wanted in zip(gradients(adapter, batched_losses(runner, examples)), expected, strict=True):
        assert (got - wanted).abs().max() <= 1e-4 * wanted.abs().max() + 1e-6


def test_a_shared_prefix_is_computed_once():
    examples = [Example.of([*range(1, 21), last], start=20) for last in (30, 31, 32)]
    batch = Runner(tiny_model()).batch(examples)
    assert batch.uses.tolist() == [3] * 20 + [1] * 3


def test_no_backward_pass_below_the_lowest_trainable_layer():
    adapter = MoEAdapter(tiny_model()).add_lora(layers="last:1")
    seen = []
    adapter.layers[0].decoder.register_forward_hook(lambda module, args, output: seen.append(output.requires_grad))
    runner = Runner(adapter)
    assert runner.forward(runner.batch(random_examples()))[0].requires_grad and not seen[-1]


@pytest.mark.cuda
def test_a_cuda_step_does_not_wait_for_the_host():
    adapter = MoEAdapter(tiny_model().to("cuda", torch.bfloat16)).add_lora().add_experts(2)
    runner, examples = Runner(adapter), random_examples()
    gradients(adapter, batched_losses(runner, examples))
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = gradients(adapter, batched_losses(runner, examples))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(gradient.isfinite().all() for gradient in found)


def test_hooks_added_later_see_the_routing_of_unread_tokens_also_in_a_copy():
    runner = Runner(copy.deepcopy(Runner(tiny_model()).model))
    experts, seen, computed = find_layers(runner.model)[-1].experts, [], []
    experts.register_forward_pre_hook(lambda _, args: seen.append(args[2].any(1).sum()))
    experts.register_forward_hook(lambda _, args, __: computed.append(args[2].any(1).sum()))
    runner.forward(runner.batch([Example.of(range(1, 11), start=8)]), labelled_only=True)
    assert (seen, computed) == ([10], [2])


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
@pytest.mark.parametrize("seed", range(3))
def test_long_shared_prefixes_give_the_same_gradient_with_fewer_queries(family, seed):
    rng = np.random.default_rng(seed)
    stems = rng.integers(1, 50, (2, 70))
    rows = [[*stems[n % 2, : rng.integers(17, 70)], *rng.integers(1, 50, rng.integers(0, 30))] for n in range(14)]
    examples = [Example.of(row, start=10) for row in rows]
    adapter = MoEAdapter(tiny_model(family)).add_lora(rank=2)
    perturb(adapter, 0.1)
    runner, expected = Runner(adapter), gradients(adapter, [plain_loss(adapter.model, examples)])
    assert max(group.skipped for group in runner.batches(examples)[0].groups) >= 17
    for got, wanted in zip(gradients(adapter, batched_losses(runner, examples)), expected, strict=True):
        assert_close(got, wanted, atol=1e-3, rtol=2e-3)


def test_the_models_own_head_reads_no_token():
    runner, seen = Runner(tiny_model()), []
    runner.model.get_output_embeddings().register_forward_hook(lambda _, __, output: seen.append(output.numel()))
    runner.forward(runner.batch(random_examples()))
    assert seen == [0]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_float32_products_through_onednn_keep_the_gradient(monkeypatch):
    products, product = [], host_products.product
    monkeypatch.setattr(host_products, "product", lambda *pair: products.append(pair[1].shape) or product(*pair))
    monkeypatch.setattr(hardware, "has_slow_blas", lambda _: False)
    model = tiny_model(hidden_size=192, intermediate_size=200, attention_bias=True)
    adapter, examples = perturb(MoEAdapter(model).add_lora(rank=2), 0.01), random_examples(6)
    expected = gradients(adapter, [plain_loss(adapter.model, examples)])
    monkeypatch.setattr(hardware, "has_slow_blas", lambda _: True)
    for got, wanted in zip(gradients(adapter, batched_losses(Runner(adapter), examples)), expected, strict=True):
        assert (got - wanted).norm() <= 1e-3 * wanted.norm()
    assert {(192, 192), (400, 192), (192, 400), (264, 192), (192, 264)} <= set(products)
    assert not any("forward" in vars(module) for module in model.modules() if isinstance(module, torch.nn.Linear))
