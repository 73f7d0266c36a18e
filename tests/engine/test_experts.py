import copy
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from moe_ft.anatomy.layers import find_layers
from moe_ft.engine.experts import LowRank, run_experts
from moe_ft.engine.tiles import ExpertTile, GroupedTile
from tests.tiny import tiny_model, use_tiles

LAYOUTS = ["granitemoe", "gpt_oss", "nemotron_h", "aria_text", "ergo"]


def routed(device, dtype=torch.float32, tokens=37, seed=0):
    generator = torch.Generator().manual_seed(seed)
    hidden, scores = (torch.randn(tokens, size, generator=generator) for size in (32, 7))  # expert 7 stays idle
    weights, index = scores.softmax(-1).topk(2)
    return hidden.to(device, dtype).requires_grad_(), index.to(device), weights.to(device, dtype).requires_grad_()


def check_against_stock(family, device="cpu", dtype=torch.float32, tolerance=1e-4):
    layer = find_layers(tiny_model(family).to(device, dtype))[-1]
    layer.experts.config._experts_implementation = "eager"
    hidden, index, weights = routed(device, dtype)
    keep = torch.arange(weights.numel(), device=device).view_as(weights) % 5 > 0  # skipped slots
    tensors = [getattr(layer.experts, name) for name in layer.expert_tensors]
    factors = []
    for matrix in tensors[:2]:
        outputs, inputs = (matrix.mT if layer.experts.is_transposed else matrix).shape[1:]
        factors += [
            (0.1 * torch.randn(8, *shape, device=device)).requires_grad_() for shape in ((8, inputs), (outputs, 8))
        ]
    updates = [(0.5 * b @ a).to(dtype) for a, b in (factors[:2], factors[2:])]
    merged = {
        name: matrix + (update.mT if layer.experts.is_transposed else update)
        for name, matrix, update in zip(layer.expert_tensors, tensors, updates, strict=False)
    }
    expected = torch.func.functional_call(layer.experts, merged, (hidden, index, weights * keep))
    actual = run_experts(layer.experts, tensors, hidden, index, weights * keep, LowRank(tuple(factors), 0.5), range(8))
    leaves, direction = [hidden, weights, *tensors, *factors], torch.randn_like(expected)
    results = [(output, *torch.autograd.grad(output, leaves, direction)) for output in (actual, expected)]
    for got, wanted in zip(*results, strict=True):
        assert (got - wanted).float().norm() <= tolerance * wanted.float().norm()
    assert not results[0][3][7].any()  # an idle expert's gradient is zero, not missing


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("family", LAYOUTS)
def test_outputs_and_gradients_match_stock_experts(family, grouped, monkeypatch):
    use_tiles(monkeypatch, GroupedTile if grouped else ExpertTile)
    check_against_stock(family)


@pytest.mark.parametrize("grouped", [False, True])
def test_bfloat16_with_padded_rows(grouped, monkeypatch):
    use_tiles(monkeypatch, GroupedTile if grouped else ExpertTile)
    check_against_stock("gpt_oss", dtype=torch.bfloat16, tolerance=0.03)


def test_the_compiled_cuda_path_on_the_cpu(monkeypatch):
    use_tiles(monkeypatch, GroupedTile)
    compiled = partial(torch.compile, dynamic=True, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr("moe_ft.engine.tiles.grouped.fused", lambda function, _: compiled(function))
    check_against_stock("granitemoe")


def test_the_grouped_path_never_reads_from_the_device(monkeypatch):
    """Tensors on the meta device have no values, so any host sync would raise."""
    use_tiles(monkeypatch, GroupedTile)
    layer = find_layers(copy.deepcopy(tiny_model("gpt_oss")).to("meta", torch.bfloat16))[0]
    hidden, index, weights = routed("meta", torch.bfloat16)
    tensors = [getattr(layer.experts, name) for name in layer.expert_tensors]
    run_experts(layer.experts, tensors, hidden, index, weights).sum().backward()
    assert hidden.grad.shape == hidden.shape


def test_products_split_between_threads_are_the_same(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr("moe_ft.engine.hardware.has_slow_blas", lambda _: False)
    rows, stack = torch.randn(5, 256), torch.randn(1, 256, 256)
    tile = ExpertTile(0, None, None, None)
    assert_close(tile.product(rows, stack), rows @ stack[0].T, atol=1e-4, rtol=1e-4)
    assert_close(tile.product(rows, stack, backward=True), rows @ stack[0], atol=1e-4, rtol=1e-4)


def test_only_the_pre_activation_is_kept_for_backward(monkeypatch):
    monkeypatch.setattr("moe_ft.engine.hardware.has_slow_blas", lambda _: False)  # which would pad the rows
    layer = find_layers(tiny_model().requires_grad_(False))[0]
    hidden, index, weights = routed("cpu")
    saved = []  # the frozen stacks, which have three axes, take no more memory for being saved
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.numel() * (tensor.ndim < 3)), lambda _: None
    ):
        run_experts(layer.experts, [layer.experts.gate_up_proj, layer.experts.down_proj], hidden, index, weights)
    assert sum(saved) == hidden.numel() + weights.numel() + index.numel() * 48


@pytest.mark.cuda
@pytest.mark.parametrize("family", LAYOUTS)
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 2e-3), (torch.bfloat16, 0.03)])
def test_cuda_matches_stock_experts(family, dtype, tolerance):
    check_against_stock(family, "cuda", dtype, tolerance)
