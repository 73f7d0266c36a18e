"""Float32 products through oneDNN, on the CPUs where torch's own choice of library is far slower."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from moe_ft.anatomy.layers import find_layers, has_experts
from moe_ft.engine import hardware

_SMALLEST_SIDE = 192  # oneDNN builds a kernel for each shape, which only a large matrix repays


def suits(rows: Tensor, matrix: Tensor) -> bool:
    is_plain = type(matrix) in (Tensor, nn.Parameter) and rows.dtype == matrix.dtype == torch.float32
    is_large = min(matrix.shape) >= _SMALLEST_SIDE and rows.numel() > 0
    return is_plain and is_large and hardware.has_slow_blas(rows.device) and not torch.is_autocast_enabled("cpu")


def product(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix.T`, without a gradient."""
    return torch.ops.mkldnn._linear_pointwise(rows, matrix, None, "none", [], "")


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(matrix)
        return product(rows, matrix)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return product(grad, ctx.saved_tensors[0].T), None


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`."""
    if weight.requires_grad or not suits(inputs, weight):
        return F.linear(inputs, weight, bias)
    output = _FrozenLinear.apply(inputs.flatten(0, -2), weight).unflatten(0, inputs.shape[:-1])
    return output if bias is None else output + bias


def _forward(module: nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, module.weight, module.bias)


@contextmanager
def fast_linears(model: nn.Module) -> Iterator[None]:
    """Routers are left alone, since callbacks find their logits by the call of `F.linear`."""
    layers = find_layers(model) if has_experts(model) else []
    routers = {module for layer in layers for module in layer.router.modules()}
    with ExitStack() as stack:
        for module in model.modules():
            if type(module) is nn.Linear and module not in routers and "forward" not in vars(module):
                vars(module)["forward"] = partial(_forward, module)
                stack.callback(vars(module).pop, "forward")
        yield
