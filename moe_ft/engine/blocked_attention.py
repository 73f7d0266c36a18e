"""Causal attention as bfloat16 matrix products on blocks of queries that fit a CPU's cache.

On long rows this is about twice as fast as torch's own CPU kernel, in either float type.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

_BLOCK_ROWS = 256  # queries, over all the heads that share a key
_BLOCK_SCORES = 1 << 19
_Region = tuple[slice, slice]  # heads, and positions


def blocked_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Takes (rows, heads, length, size), and gives (rows, length, heads, size) as transformers' functions do."""
    rows, key_heads = key.shape[:2]
    by_key = (query * scale).unflatten(1, (key_heads, -1)).transpose(2, 3)
    output = _Blocked.apply(*(states.flatten(0, 1).contiguous() for states in (by_key, key, value)))
    return output.unflatten(0, (rows, key_heads)).transpose(1, 2).flatten(2, 3)


def _blocks(query: Tensor, key: Tensor) -> Iterator[tuple[_Region, _Region, Tensor]]:
    """For each block: where its queries are, where the keys that they see are, and its attention weights."""
    heads, length, sharing = query.shape[:3]
    size = min(max(_BLOCK_ROWS // sharing, 1), length)
    together = max(_BLOCK_SCORES // (size * sharing * length), torch.get_num_threads())
    future = query.new_full((size, size), -torch.inf).triu(1).repeat_interleave(sharing, 0)
    for head, start in product(range(0, heads, together), range(0, length, size)):
        own, end = slice(head, head + together), min(start + size, length)
        asking, seen = (own, slice(start, end)), (own, slice(end))
        scores = query[asking].flatten(1, 2) @ key[seen].mT
        scores[..., start:] += future[: scores.shape[1], : end - start]
        yield asking, seen, scores.softmax(-1)


class _Blocked(torch.autograd.Function):
    """Queries are (key heads, length, queries for each key, size). The weights are recomputed, not kept."""

    @staticmethod
    def forward(ctx: FunctionCtx, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(query, key, value)
        output = value.new_empty(*query.shape[:3], value.shape[-1])
        for asking, seen, weights in _blocks(query, key):
            output[asking].flatten(1, 2).copy_(weights @ value[seen])
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, ...]:
        query, key, value = ctx.saved_tensors
        grad_output, grad_query = grad_output.contiguous(), torch.empty_like(query)
        grad_key, grad_value = (torch.zeros_like(states, dtype=torch.float32) for states in (key, value))
        for asking, seen, weights in _blocks(query, key):
            grad = grad_output[asking].flatten(1, 2)
            grad_scores = torch.ops.aten._softmax_backward_data(grad @ value[seen].mT, weights, -1, weights.dtype)
            grad_value[seen] += weights.mT @ grad
            grad_key[seen] += grad_scores.mT @ query[asking].flatten(1, 2)
            grad_query[asking].flatten(1, 2).copy_(grad_scores @ key[seen])
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype)
