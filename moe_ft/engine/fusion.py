"""Fewer kernels for a family's norms and rotary embedding, while a pass runs on a GPU."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from moe_ft import compat
from moe_ft.engine import hardware, trials

_ROTARY = "apply_rotary_pos_emb"
_forms: dict[type, bool] = {}  # what `_counts_from_one` found for each class


def _norm(module: nn.Module, states: Tensor, weight: Tensor) -> Tensor:
    epsilon = vars(module).get("variance_epsilon") or vars(module)["eps"]
    with hardware.without_autocast(states):  # under which CUDA's norm would give float32
        if not _counts_from_one(module):
            return F.rms_norm(states, weight.shape, weight, epsilon)
        normed = F.rms_norm(states, weight.shape, None, epsilon)
        return torch.addcmul(normed, normed, weight)  # adding 1 to the weight first would round it


def _counts_from_one(module: nn.Module) -> bool:
    """Some families scale by `1 + weight`."""
    if type(module) not in _forms:
        ones = torch.ones(1, len(cast(Tensor, module.weight)), device="cpu")
        _forms[type(module)] = bool(_stock_norm(module, ones, 0 * ones[0]).any())
    return _forms[type(module)]


def _stock_norm(module: nn.Module, states: Tensor, weight: Tensor) -> Tensor:
    twin = object.__new__(type(module))  # FSDP's classes cannot be copied
    vars(twin).update(vars(module), weight=weight)
    return type(module).forward(twin, states)


def _fused_norm(module: nn.Module, states: Tensor, *others: Tensor, **options: object) -> Tensor:
    weight = cast(Tensor, module.weight)
    is_plain = not (others or options) and weight.dtype == states.dtype and weight.shape == states.shape[-1:]
    case = type(module), states.device, states.dtype, len(weight)
    inputs = partial(trials.random_tensors, states, (8, len(weight)), weight.shape)
    if is_plain and trials.is_trusted(
        "a fused norm", case, partial(_norm, module), partial(_stock_norm, module), inputs
    ):
        return _norm(module, states, weight)
    return type(module).forward(module, states, *others, **options)


def _fused_rotary(stock: Callable[..., object], *arguments: Tensor, **options: object) -> object:
    """Takes the states to rotate, then the cosines and sines."""
    if len(arguments) not in (3, 4) or not all(isinstance(argument, Tensor) for argument in arguments):
        return stock(*arguments, **options)
    *states, cos, sin = arguments
    fast = trials.fused(stock, cos)

    def on(function: Callable[..., object]) -> trials.Computation:
        return lambda *rotated: cast(Tensor, function(*rotated, cos.detach(), sin.detach(), **options))

    case = stock, cos.device, cos.dtype, states[0].dtype
    is_trusted = fast is not stock and trials.is_trusted("fused RoPE", case, on(fast), on(stock), lambda: states)
    return (fast if is_trusted else stock)(*arguments, **options)


@contextmanager
def fused_layers(model: PreTrainedModel) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            is_norm = type(module).__name__.endswith("RMSNorm") and getattr(module, "weight", None) is not None
            if is_norm and "forward" not in vars(module):
                vars(module)["forward"] = partial(_fused_norm, module)
                stack.callback(vars(module).pop, "forward")
        homes = (kind.__module__ for kind in type(model).__mro__)  # FSDP gives the model a class of its own
        family = sys.modules[next(home for home in homes if not home.startswith("torch."))]
        stock = getattr(family, _ROTARY, None)
        if stock and not isinstance(stock, partial):
            stack.enter_context(compat.temporarily(family, **{_ROTARY: partial(_fused_rotary, stock)}))
        yield
