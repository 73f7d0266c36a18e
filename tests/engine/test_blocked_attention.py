import pytest
import torch
from torch.nn import functional as F

from moe_ft.engine.blocked_attention import blocked_attention


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(
    "rows, heads, key_heads, length", [(1, 4, 2, 300), (3, 3, 1, 86), (2, 2, 2, 1), (1, 6, 3, 1100)]
)
def test_outputs_and_gradients_are_those_of_plain_attention(rows, heads, key_heads, length, dtype, tolerance):
    torch.manual_seed(0)
    shapes = (heads, length, 16), (key_heads, length, 16), (key_heads, length, 8)
    states = [torch.randn(rows, *shape).to(dtype).requires_grad_() for shape in shapes]
    expected = F.scaled_dot_product_attention(*(s.float() for s in states), is_causal=True, scale=0.3, enable_gqa=True)
    expected, actual = expected.transpose(1, 2), blocked_attention(*states, 0.3).float()
    grad = torch.randn_like(expected)
    results = [(output, *torch.autograd.grad(output, states, grad)) for output in (actual, expected)]
    for ours, plain in zip(*results, strict=True):
        assert (ours - plain).float().norm() <= tolerance * plain.float().norm() + 1e-5
