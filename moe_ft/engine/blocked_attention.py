"""Causal attention as matrix products on blocks of queries, so that its memory is linear in the length.

On a CPU the blocks fit its cache, and in bfloat16 that is about twice as fast as torch's own kernel.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from moe_ft.engine.hardware import profile_of

_KEY_STEP = 32  # softmax is three times slower on rows that are not whole vectors
_Region = tuple[slice, slice]  # heads, and positions


def blocked_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None, sinks: Tensor | None = None
) -> Tensor:
    """Takes (rows, heads, length, size), and gives (rows, length, heads, size) as transformers' functions do.

    The queries are those of the last positions. `sinks` has a logit for each head, which takes a share of attention.
    """
    rows, key_heads, length = key.shape[:3]
    by_key = (query * scale).unflatten(1, (key_heads, -1)).transpose(2, 3)
    key, value = (F.pad(states, (0, 0, 0, -length % _KEY_STEP)) for states in (key, value))
    if sinks is not None:
        sinks = sinks.view(key_heads, 1, -1).repeat(rows, 1, 1)
    by_head = (states.flatten(0, 1).contiguous() for states in (by_key, key, value))
    output = _Blocked.apply(*by_head, sinks, length - query.shape[2], window or length)
    return output.unflatten(0, (rows, key_heads)).transpose(1, 2).flatten(2, 3)


def _blocks(
    query: Tensor, key: Tensor, sinks: Tensor | None, skipped: int, window: int
) -> Iterator[tuple[_Region, _Region, Tensor, Tensor | None]]:
    """For each block: where its queries are, where the keys that they see are, their weights, and the sinks'."""
    heads, length, sharing = query.shape[:3]
    profile, place = profile_of(query.device), partial(torch.arange, device=query.device)
    size = min(max(profile.attention_rows // sharing, 1), length)
    for start in range(0, length, size):
        first, last = skipped + start, skipped + min(start + size, length) - 1  # the queries' positions
        low, high = max(first - window + 1, 0) // _KEY_STEP * _KEY_STEP, (last // _KEY_STEP + 1) * _KEY_STEP
        masked = slice(0 if last - window >= low else first - low, None)  # all queries see the keys before these
        ages = place(first, last + 1)[:, None] - place(low, high)[masked]
        mask = torch.where((ages < 0) | (ages >= window), -torch.inf, 0).to(query).repeat_interleave(sharing, 0)
        together = max(profile.attention_scores // (size * sharing * (high - low)), torch.get_num_threads())
        for head in range(0, heads, together):
            own = slice(head, head + together)
            asking, seen = (own, slice(start, start + size)), (own, slice(low, high))
            scores = query[asking].flatten(1, 2) @ key[seen].mT
            scores[..., masked] += mask
            weights, sunk = scores.softmax(-1), None
            if sinks is not None:
                sunk = (sinks[own] - scores.float().logsumexp(-1).unflatten(1, (-1, sharing))).sigmoid()
                weights *= 1 - sunk.flatten(1)[..., None]
            yield asking, seen, weights, sunk


class _Blocked(torch.autograd.Function):
    """Queries are (key heads, length, queries for each key, size). The weights are recomputed, not kept."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, skipped: int, window: int
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, sinks)
        ctx.skipped, ctx.window = skipped, window
        output = value.new_empty(*query.shape[:3], value.shape[-1])
        for asking, seen, weights, _ in _blocks(query, key, sinks, skipped, window):
            output[asking].flatten(1, 2).copy_(weights @ value[seen])
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks = ctx.saved_tensors
        grad_output, grad_query = grad_output.contiguous(), torch.empty_like(query)
        grad_key, grad_value = (torch.zeros_like(states, dtype=torch.float32) for states in (key, value))
        grad_sinks = torch.zeros_like(sinks, dtype=torch.float32) if ctx.needs_input_grad[3] else None
        for asking, seen, weights, sunk in _blocks(query, key, sinks, ctx.skipped, ctx.window):
            grad = grad_output[asking].flatten(1, 2)
            grad_weights = grad @ value[seen].mT
            grad_scores = torch.ops.aten._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            grad_value[seen] += weights.mT @ grad
            grad_key[seen] += grad_scores.mT @ query[asking].flatten(1, 2)
            grad_query[asking].flatten(1, 2).copy_(grad_scores @ key[seen])
            if grad_sinks is not None and sunk is not None:
                mean_grad = (grad_weights * weights).sum(-1, dtype=torch.float32).view_as(sunk)
                grad_sinks[asking[0]] -= (sunk * mean_grad).sum(1, keepdim=True)
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), grad_sinks, None, None
