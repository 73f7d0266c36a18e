import pytest
import torch

from moe_ft.engine.blocked_attention import blocked_attention


def plain_attention(query, key, value, scale, window, sinks):
    key, value = (states.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    positions = torch.arange(key.shape[2])
    ages = positions[-query.shape[2] :, None] - positions
    scores = (query.float() @ key.mT * scale).masked_fill((ages < 0) | (ages >= (window or len(positions))), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return (scores.softmax(-1)[..., : len(positions)] @ value).transpose(1, 2)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("window, has_sinks", [(None, False), (40, False), (129, True), (None, True)])
@pytest.mark.parametrize(
    "rows, heads, key_heads, queries, length",
    [(1, 4, 2, 300, 300), (3, 3, 1, 21, 86), (2, 2, 2, 1, 1), (1, 6, 3, 500, 700)],
)
def test_outputs_and_gradients_are_those_of_plain_attention(
    rows, heads, key_heads, queries, length, window, has_sinks, dtype, tolerance
):
    torch.manual_seed(0)
    shapes = (heads, queries, 16), (key_heads, length, 16), (key_heads, length, 8)
    states = [torch.randn(rows, *shape).to(dtype).requires_grad_() for shape in shapes]
    sinks = (3 + torch.randn(heads)).to(dtype).requires_grad_() if has_sinks else None
    actual, expected = (attend(*states, 0.3, window, sinks).float() for attend in (blocked_attention, plain_attention))
    grad, leaves = torch.randn_like(expected), states + [sinks] * has_sinks
    results = [(output, *torch.autograd.grad(output, leaves, grad)) for output in (actual, expected)]
    for ours, plain in zip(*results, strict=True):
        assert (ours - plain).float().norm() <= tolerance * plain.float().norm() + 1e-5
