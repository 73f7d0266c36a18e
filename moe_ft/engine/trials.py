"""A fast kernel is compared with the plain path on first use, and gives way to it if it differs or fails."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import cast

import torch
from torch import Tensor

from moe_ft.engine import hardware
from moe_ft.errors import first_line
from moe_ft.progress import say

Computation = Callable[..., Tensor | Sequence[Tensor]]
_TOLERANCES = {torch.float32: 5e-3}  # of the norm; a GPU may round float32 products to ten bits
_HALF_TOLERANCE = 0.04
verdicts: dict[tuple[str, object], bool] = {}  # by a kernel's name, and the case in which it was tried


def random_tensors(like: Tensor, *shapes: Sequence[int]) -> list[Tensor]:
    """The same each time, and without a draw from the run's generators."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(*shape, generator=generator).to(like.device, like.dtype) for shape in shapes]


def is_trusted(
    name: str, case: object, fast: Computation, plain: Computation, inputs: Callable[[], Sequence[Tensor]]
) -> bool:
    """Whether both give the same outputs and gradients on `inputs`. They run once for each `name` and `case`."""
    if (name, case) not in verdicts:
        _judge(name, case, lambda: _difference(*_results(fast, plain, inputs())))
    return verdicts[name, case]


def recorded(work: Callable[[], Tensor], case: object, device: torch.device) -> Callable[[], Tensor]:
    """A replay of the kernels of `work`, or else `work` itself. Running it again must change nothing."""
    name, replay = "CUDA graphs", work

    def record() -> str | None:
        nonlocal replay
        replay = hardware.record(work, device)
        return _difference([replay()], [wanted])

    if verdicts.get((name, case), True):
        wanted = work()  # which also builds the kernels
        _judge(name, case, record)
    return replay if verdicts[name, case] else work


def _judge(name: str, case: object, find_fault: Callable[[], str | None]) -> None:
    try:
        fault = find_fault()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and drivers raise every kind
        fault = f"it failed with {first_line(error)}"
    if fault:
        say(f"Not using {name} here, since {fault}. A slower path gives the same results.")
    verdicts[name, case] = not fault


def _results(fast: Computation, plain: Computation, inputs: Sequence[Tensor]) -> list[list[Tensor]]:
    # Under activation checkpointing, what a trial saves must not count among the layer's tensors.
    own_saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), own_saving:
        return [_outputs_and_gradients(computation, inputs) for computation in (fast, plain)]


def _difference(fast: Sequence[Tensor], plain: Sequence[Tensor]) -> str | None:
    tolerance = _TOLERANCES.get(plain[0].dtype, _HALF_TOLERANCE)
    for got, wanted in zip(fast, plain, strict=True):
        error = float((got.float() - wanted.float()).norm() / wanted.float().norm().clamp(min=1e-20))
        if not error <= tolerance:
            return f"it differs from the plain path by {error:.0%}"
    return None


def _outputs_and_gradients(computation: Computation, inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
    result = computation(*leaves)
    outputs = [result] if isinstance(result, Tensor) else list(result)
    directions = random_tensors(outputs[0], *(output.shape for output in outputs))
    return [*map(Tensor.detach, outputs), *torch.autograd.grad(outputs, leaves, directions)]


@cache
def compile_once[Function: Callable[..., object]](function: Function) -> Function:
    return cast(Function, torch.compile(function, dynamic=True))  # so that a new shape builds nothing


def _elementwise(values: Tensor) -> Tensor:
    return values.sigmoid() * values


def fused[Function: Callable[..., object]](function: Function, like: Tensor) -> Function:
    """As few kernels, where torch.compile works on the device of `like`. It needs a C compiler, for one."""
    works = hardware.has_fast_kernels(like.device) and is_trusted(
        "torch.compile",
        like.device,
        lambda values: compile_once(_elementwise)(values),
        _elementwise,
        lambda: random_tensors(like, (64, 32)),
    )
    return compile_once(function) if works else function
