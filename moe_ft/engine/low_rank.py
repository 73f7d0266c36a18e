"""A low-rank update of a linear map, in as few kernels as torch allows."""

from typing import Any

import torch
from torch import Tensor


def _converted(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    if tensors[0].dtype == dtype:
        return tensors
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, tensors)
    return copies


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


class _LowRank(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, rows: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
        ctx.scale, ctx.dtype = scale, a.dtype
        a, b = _converted([a, b], output.dtype)
        code = _scaled_product(rows, a.T, scale)
        ctx.save_for_backward(rows, code, a, b)
        return torch.addmm(output, code, b.T)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, code, a, b = ctx.saved_tensors
        grad_code = _scaled_product(grad, b, ctx.scale)
        grad_a, grad_b = _converted([grad_code.T @ rows, grad.T @ code], ctx.dtype)
        return grad, grad_code @ a if ctx.needs_input_grad[1] else None, grad_a, grad_b, None


def add_low_rank(output: Tensor, inputs: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """`output + scale * inputs @ a.T @ b.T`, computed in the output's type."""
    rows = inputs.reshape(-1, a.shape[1]).to(output.dtype)
    return _LowRank.apply(output.reshape(-1, len(b)), rows, a, b, scale).view_as(output)
