"""Causal attention over a whole pass in one call of torch's flash kernel, with sliding windows and sinks."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_LARGEST_HEAD, _HEAD_STEP = 256, 8


class Spans(NamedTuple):
    """Each example's queries are a run of nodes, and are those of the last of its keys."""

    query_ends: Tensor  # int32, from 0
    key_ends: Tensor
    most_queries: int
    most_keys: int
    key_nodes: Tensor | None  # None if no example shares a token


def suits(query: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    return query.itemsize == 2 and size % _HEAD_STEP == 0 and value.shape[-1] <= size <= _LARGEST_HEAD


def varlen_attention(
    states: Iterable[Tensor], spans: Spans, scale: float, window: int | None, sinks: Tensor | None
) -> Tensor:
    """The queries, keys and values, and the result, are (nodes, heads, size)."""
    query, key, value = states
    query = query.contiguous()  # the output follows its layout, and in any other would be kept twice
    size = value.shape[-1]
    if spans.key_nodes is not None:
        key, value = key.index_select(0, spans.key_nodes), value.index_select(0, spans.key_nodes)
    if size == query.shape[-1]:
        return _Flash.apply(query, key, value, sinks, spans, scale, window)
    padded = F.pad(value, (0, query.shape[-1] - size))  # the kernel takes one size for all three
    return _Flash.apply(query, key, padded, sinks, spans, scale, window)[..., :size]


class _Flash(torch.autograd.Function):
    """A sink only adds to the softmax's denominator. Given the output and the log of that denominator with the sink
    in them, the stock backward kernel is right as it is. torch's `varlen_attn` has no way to pass those."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        spans: Spans,
        scale: float,
        window: int | None,
    ) -> Tensor:
        ctx.layout = (*spans[:4], 0.0, True)  # no dropout, and causal
        ctx.options = {"scale": scale} | ({"window_size_left": window - 1, "window_size_right": 0} if window else {})
        output, log_sums, *draws, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *ctx.layout, False, **ctx.options
        )
        if sinks is not None:  # log_sums are (heads, nodes)
            with_sinks = torch.logaddexp(log_sums, sinks.float()[:, None])
            output, log_sums = output.mul_((log_sums - with_sinks).exp().T[..., None]), with_sinks
        ctx.save_for_backward(query, key, value, output, log_sums, sinks, *draws)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums, sinks, *draws = ctx.saved_tensors
        grads = torch.ops.aten._flash_attention_backward(
            grad.contiguous(), query, key, value, output, log_sums, *ctx.layout, *draws, **ctx.options
        )
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            sunk = (sinks.float()[:, None] - log_sums).exp()
            grad_sinks = -(sunk * (grad * output).sum(-1, dtype=torch.float32).T).sum(1)
        return *grads, grad_sinks, None, None, None
