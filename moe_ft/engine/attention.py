"""Attention over a batch that the engine laid out, in memory that is linear in the length.

It is one flash kernel on a GPU. Elsewhere each example's tokens are gathered into a row of their own.
"""

import sys
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface

from moe_ft import compat
from moe_ft.engine import hardware, trials, varlen_attention
from moe_ft.engine.batch import BATCH_KWARG, Batch, spans_of
from moe_ft.engine.blocked_attention import blocked_attention

PACKED_NAMES = {"sdpa": "moe_ft_sdpa", "eager": "moe_ft_eager"}
# For padded rows. No mask function has these names, so transformers builds no mask.
PADDED_NAMES = {"sdpa": "moe_ft_padded_sdpa", "eager": "moe_ft_padded_eager"}
_TRIAL_KEYS, _TRIAL_QUERIES, _TRIAL_WINDOW = 48, 29, 20


class NotPackable(Exception):
    """The family adds something of its own to attention that depends on the layout."""


@dataclass(frozen=True)
class _Call:
    """One layer's attention. Its methods take (rows, heads, length, size), and give (rows, length, heads, size)."""

    kind: str
    module: nn.Module
    options: dict[str, Any]
    may_replace: bool = True  # False if the user asked for transformers' own function

    @property
    def window(self) -> int | None:
        return self.options.get("sliding_window")

    def settings(self, query: Tensor) -> tuple[float, int | None, Tensor | None]:
        return self.options.get("scaling") or query.shape[-1] ** -0.5, self.window, self.options.get("s_aux")

    def stock(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        family = sys.modules[type(self.module).__module__]
        function = compat.sdpa_attention_forward if self.kind == "sdpa" else family.eager_attention_forward
        return function(self.module, query, key, value, mask, **self.options)

    def needs_mask(self, query: Tensor, key: Tensor) -> bool:
        length = key.shape[2]
        return self.kind != "sdpa" or query.shape[2] < length or length > (self.window or length)

    def _visible(self, query: Tensor, key: Tensor) -> Tensor:
        positions = torch.arange(key.shape[2], device=key.device)
        ages = positions[-query.shape[2] :, None] - positions
        return (ages >= 0) & (ages < (self.window or len(positions)))

    def plain(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        mask = _additive(self._visible(query, key)[None, None], query) if self.needs_mask(query, key) else None
        return self.stock(query, key, value, mask)[0]

    def blocked(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return blocked_attention(query, key, value, *self.settings(query))

    def flash(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """For a trial: one row, as two examples of which the second shares the start of the first."""
        shared, length = key.shape[2] - query.shape[2], key.shape[2]
        spans = spans_of([np.arange(shared), np.arange(length)], key.device)
        rows = [_by_node(states) for states in (F.pad(query, (0, 0, shared, 0)), key, value)]
        return varlen_attention.varlen_attention(rows, spans, *self.settings(query))[None, shared:]

    def trusts(self, kernel: str, query: Tensor, key: Tensor, value: Tensor) -> bool:
        """Whether the method `kernel` gives what the family's own function does."""
        if not self.may_replace or self.options.get("dropout") or self.options.get("softcap"):
            return False
        sizes = [(states.shape[1], states.shape[3]) for states in (query, key, value)]
        case = type(self.module), self.kind, query.device, query.dtype, *sizes, bool(self.window), self.has_sinks
        lengths = _TRIAL_QUERIES, _TRIAL_KEYS, _TRIAL_KEYS
        shapes = [(1, heads, length, size) for (heads, size), length in zip(sizes, lengths, strict=True)]
        changes = {"sliding_window": self.window and _TRIAL_WINDOW, "scaling": query.shape[-1] ** -0.5}
        tried = replace(self, options=self.options | changes)
        inputs = partial(trials.random_tensors, query, *shapes)
        return trials.is_trusted(f"{kernel} attention", case, getattr(tried, kernel), tried.plain, inputs)

    @property
    def has_sinks(self) -> bool:
        return self.options.get("s_aux") is not None

    def on_rows(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # torch's own kernel is as lean without a mask, but slower on a CPU in bfloat16.
        is_better = self.needs_mask(query, key) or query.dtype == torch.bfloat16 or not query.is_cpu
        attend = self.blocked if is_better and self.trusts("blocked", query, key, value) else self.plain
        return attend(query, key, value)

    def on_newest(self, query: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        """One query for each row."""
        if (self.kind == "sdpa" and not self.has_sinks) or self.trusts("decoding", query, keys, values):
            return self._newest_by_key(query, keys, values, visible)
        return self.stock(query, keys, values, _additive(visible, query))[0].transpose(0, 1)

    def decoding(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """For a trial: each query of one row, as a row of its own."""
        visible = self._visible(query, key)[:, None, None]
        keys, values = (states.expand(len(visible), -1, -1, -1) for states in (key, value))
        return self._newest_by_key(query.transpose(0, 2), keys, values, visible)

    def _newest_by_key(self, query: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        """Heads that share a key stand in for positions, so that the keys are not copied for each of them."""
        by_key, (scale, _, sinks) = query[:, :, 0].unflatten(1, (keys.shape[1], -1)), self.settings(query)
        if sinks is None:
            return F.scaled_dot_product_attention(by_key, keys, values, visible, scale=scale).flatten(1, 2)[None]
        scores = (by_key @ keys.mT * scale).float().masked_fill(~visible, -torch.inf)
        log_sums = torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks.float().view(keys.shape[1], -1, 1))
        return ((scores - log_sums).exp().to(values.dtype) @ values).flatten(1, 2)[None]


def _attend(
    kind: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    batch: Batch | None = options.pop(BATCH_KWARG, None)
    call = _Call(kind, module, options, may_replace=bool(batch and not batch.keeps_stock_attention))
    if batch is None:
        if attention_mask is None and compat.attention_implementation(vars(module)["config"]) in PADDED_NAMES.values():
            raise NotPackable  # the family does not pass keywords on to its attention
        return call.stock(query, key, value, attention_mask)
    mask_size = 0 if attention_mask is None else attention_mask.numel()
    if mask_size != bool(batch.groups) or options.get("position_bias") is not None:
        raise NotPackable
    if batch.memory:
        keys, values = batch.memory.store(key), batch.memory.store(value)
        if batch.memory.is_extending:
            return call.on_newest(query.transpose(0, 2), keys, values, batch.memory.visible(call.window)), None
    has_flash = hardware.has_fast_kernels(query.device) and varlen_attention.suits(query, value)
    if has_flash and call.trusts("flash", query, key, value):
        by_node = map(_by_node, (query, key, value))
        output = varlen_attention.varlen_attention(by_node, batch.spans, *call.settings(query))
        return output.unflatten(0, (len(query), -1)), None
    return _by_group(call, batch, query, key, value) if batch.groups else call.on_rows(query, key, value), None


def _by_group(call: _Call, batch: Batch, *states: Tensor) -> Tensor:
    by_node, outputs, start = [_by_node(own) for own in states], [], 0
    for nodes, skipped in batch.groups:
        in_order = slice(start, start + nodes.numel()) if batch.origins is None else None
        wanted = nodes[:, skipped:], nodes, nodes
        rows = [_rows_of(own, places, in_order) for own, places in zip(by_node, wanted, strict=True)]
        outputs.append(call.on_rows(*rows).flatten(0, 1))
        start += nodes.numel()
    output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return (output if batch.origins is None else output.index_select(0, batch.origins))[None]


def _by_node(states: Tensor) -> Tensor:
    return states.transpose(1, 2).flatten(0, 1)


def _rows_of(states: Tensor, nodes: Tensor, in_order: slice | None) -> Tensor:
    picked = states[in_order] if in_order else states.index_select(0, nodes.flatten())
    return picked.unflatten(0, nodes.shape).transpose(1, 2)


def _additive(visible: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(visible.shape).masked_fill(~visible, torch.finfo(like.dtype).min)


for _kind, _stock_mask in (("sdpa", compat.sdpa_mask), ("eager", compat.eager_mask)):
    for _names in (PACKED_NAMES, PADDED_NAMES):
        AttentionInterface.register(_names[_kind], partial(_attend, _kind))
    AttentionMaskInterface.register(PACKED_NAMES[_kind], _stock_mask)
