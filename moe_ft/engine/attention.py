"""Attention over a packed batch: each example's tokens are gathered into a row of their own, and attend causally."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface

from moe_ft.compat import eager_mask, sdpa_attention_forward, sdpa_mask
from moe_ft.engine.batch import BATCH_KWARG, Batch
from moe_ft.engine.blocked_attention import blocked_attention

PACKED_NAMES = {"sdpa": "moe_ft_sdpa", "eager": "moe_ft_eager"}


class NotPackable(Exception):
    """The family adds something of its own to attention that depends on the layout."""


def _attend(
    kind: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    stock = sdpa_attention_forward if kind == "sdpa" else sys.modules[type(module).__module__].eager_attention_forward
    batch: Batch | None = options.pop(BATCH_KWARG, None)
    if batch is None or not batch.groups:
        return stock(module, query, key, value, attention_mask, **options)
    if attention_mask is None or attention_mask.numel() != 1 or options.get("position_bias") is not None:
        raise NotPackable
    if batch.memory:
        keys, values = batch.memory.store(key), batch.memory.store(value)
        if batch.memory.is_extending:
            visible = batch.memory.visible(options.get("sliding_window"))
            return _attend_newest(kind, stock, module, [query.transpose(0, 2), keys, values], visible, options), None
    by_node = [states[0].transpose(0, 1) for states in (query, key, value)]
    outputs, start = [], 0
    for nodes, skipped in batch.groups:
        in_order = slice(start, start + nodes.numel()) if batch.origins is None else None
        rows = [
            _rows_of(states, own, in_order)
            for states, own in zip(by_node, (nodes[:, skipped:], nodes, nodes), strict=True)
        ]
        outputs.append(_attend_rows(kind, stock, module, rows, options).flatten(0, 1))
        start += nodes.numel()
    output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return (output if batch.origins is None else output.index_select(0, batch.origins))[None], None


def _attend_rows(
    kind: str,
    stock: Callable[..., tuple[Tensor, Tensor | None]],
    module: nn.Module,
    rows: list[Tensor],
    options: dict[str, Any],
) -> Tensor:
    query, key, value = rows
    length, window = key.shape[2], options.get("sliding_window")
    needs_mask = kind != "sdpa" or query.shape[2] < length or length > (window or length)
    if kind == "sdpa" and not options.get("dropout") and query.is_cpu and (needs_mask or query.dtype == torch.bfloat16):
        return blocked_attention(query, key, value, options.get("scaling") or query.shape[-1] ** -0.5, window)
    return stock(module, *rows, _mask(query, length, window) if needs_mask else None, **options)[0]


def _attend_newest(
    kind: str,
    stock: Callable[..., tuple[Tensor, Tensor | None]],
    module: nn.Module,
    rows: list[Tensor],
    visible: Tensor,
    options: dict[str, Any],
) -> Tensor:
    """One query for each row."""
    query, keys, values = rows
    if kind != "sdpa":
        return stock(module, *rows, _additive(visible, query), **options)[0].transpose(0, 1)
    # Heads that share a key stand in for positions, so that the keys are not copied for each of them.
    by_key = query[:, :, 0].unflatten(1, (keys.shape[1], -1))
    output = F.scaled_dot_product_attention(by_key, keys, values, visible, scale=options.get("scaling"))
    return output.flatten(1, 2)[None]


def _rows_of(states: Tensor, nodes: Tensor, in_order: slice | None) -> Tensor:
    picked = states[in_order] if in_order else states.index_select(0, nodes.flatten())
    return picked.unflatten(0, nodes.shape).transpose(1, 2)


def _mask(query: Tensor, length: int, window: int | None) -> Tensor:
    positions = torch.arange(length, device=query.device)
    ages = positions[-query.shape[2] :, None] - positions
    return _additive(((ages >= 0) & (ages < (window or length)))[None, None], query)


def _additive(visible: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(visible.shape).masked_fill(~visible, torch.finfo(like.dtype).min)


for _kind, _stock_mask in (("sdpa", sdpa_mask), ("eager", eager_mask)):
    AttentionInterface.register(PACKED_NAMES[_kind], partial(_attend, _kind))
    AttentionMaskInterface.register(PACKED_NAMES[_kind], _stock_mask)
