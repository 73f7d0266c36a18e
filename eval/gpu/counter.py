"""Runs moe_ft's GPU path on tensors that have shapes but no values, and counts memory, launches and waits.

Whatever the host reads back is zero. A function that torch.compile would fuse counts as a launch for each output.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from eval.gpu.card import Card, launches, name_of, waits
from moe_ft.engine import trials

_ALLOCATION_STEP = 512  # CUDA's allocator rounds up to this


def _on_device(values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_meta]


class Meter(TorchDispatchMode):
    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card, self.peak, self.counts = card, 0, Counter[str]()
        self.is_inside_a_kernel = False
        self._live: set[int] = set()

    def restart(self) -> None:
        self.peak = self.card.allocated
        self.counts.clear()

    def hold(self, values: object) -> None:
        """Count these tensors' memory for as long as they live."""
        for storage in map(Tensor.untyped_storage, _on_device(values)):
            if storage._cdata not in self._live:
                size = -(-storage.nbytes() // _ALLOCATION_STEP) * _ALLOCATION_STEP
                self._live.add(storage._cdata)
                self.card.allocated += size
                weakref.finalize(storage, self._release, storage._cdata, size)
        self.peak = max(self.peak, self.card.allocated)

    def _release(self, key: int, size: int) -> None:
        self._live.discard(key)
        self.card.allocated -= size

    def __torch_dispatch__(self, operator: Any, _: object, arguments: Any = (), options: Any = None) -> Any:
        options, name = options or {}, name_of(operator)
        result = _without_values(operator, name, arguments, options)
        if not self.is_inside_a_kernel and not operator.is_view and _on_device((result, arguments)):
            self.hold(result)
            self.counts.update({name: 1, "launches": launches(operator), "waits": waits(operator, arguments, options)})
        return result

    def as_one_kernel(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self.is_inside_a_kernel = True
        try:
            result = function(*arguments)
        finally:
            self.is_inside_a_kernel = False
        self.hold(result)
        self.counts["launches"] += len(_on_device(result))
        return result


def _without_values(operator: Any, name: str, arguments: Any, options: dict[str, Any]) -> Any:
    first = arguments[0] if arguments else None
    if isinstance(first, Tensor) and first.is_meta:
        if name == "_local_scalar_dense":
            return torch.zeros((), dtype=first.dtype).item()
        if name == "_to_copy" and options.get("device") == torch.device("cpu"):
            return torch.zeros(first.shape, dtype=options.get("dtype") or first.dtype)
        if name == "repeat_interleave":
            return torch.empty_like(first)
    return operator(*arguments, **options)


class _Fused(torch.autograd.Function):
    """A kernel with a backward kernel. It keeps its inputs unless it is linear, as rotation is."""

    @staticmethod
    def forward(ctx: Any, meter: Meter, function: Callable[..., Any], is_linear: bool, *arguments: Any) -> Any:
        ctx.meter, ctx.likes = meter, [(one.shape, one.dtype) if _on_device(one) else None for one in arguments]
        ctx.save_for_backward(*(() if is_linear else _on_device(arguments)))
        return meter.as_one_kernel(function, *arguments)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        ctx.saved_tensors  # noqa: B018 - under checkpointing, this is what repeats the layer
        wanted = zip(ctx.likes, ctx.needs_input_grad[3:], strict=True)
        grads = ctx.meter.as_one_kernel(
            lambda: [torch.empty(like[0], dtype=like[1], device="meta") if wants else None for like, wants in wanted]
        )
        return None, None, None, *grads


@contextmanager
def counting(card: Card) -> Iterator[Meter]:
    """The `meta` device passes for this card."""
    meter, stock_norm = Meter(card), torch.nn.functional.rms_norm

    def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: _Fused.apply(meter, function, function is not stock_norm, *arguments)

    with ExitStack() as stack:
        stack.enter_context(patch.dict(vars(torch), meta=card))
        stack.enter_context(patch.object(Tensor, "pin_memory", lambda tensor: tensor))
        stack.enter_context(patch.object(Tensor, "tolist", lambda tensor: tensor.detach().cpu().numpy().tolist()))
        stack.enter_context(patch.object(trials, "compile_once", compiled))
        stack.enter_context(patch.object(trials, "is_trusted", lambda *_: True))
        stack.enter_context(patch("torch.nn.functional.rms_norm", compiled(stock_norm)))  # one kernel on CUDA
        stack.enter_context(torch.fx.experimental._config.patch(meta_nonzero_assume_all_nonzero=True))
        yield stack.enter_context(meter)
