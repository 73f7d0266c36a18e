"""Plain versions of the kernels that need a GPU. They are the tests' references, and run on the simulated device."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from moe_ft.engine.tiles.operators import product_outputs


def _runs(ends: Tensor) -> Iterator[slice]:
    return (slice(start, end) for start, end in pairwise([0, *ends.tolist()]))


def decoded(codes: Tensor, scales: Tensor, table: Tensor, layout: list[int]) -> Tensor:
    block_rows, block_columns, high_half_first = layout
    if len(table) == 16:
        halves = [codes & 15, codes >> 4]
        codes = torch.stack(halves[::-1] if high_half_first else halves, -1).flatten(-2)
    factors = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    factors = factors.repeat_interleave(block_rows, 1).repeat_interleave(block_columns, 2)
    return table[codes.long()] * factors[:, : codes.shape[1], : codes.shape[2]]


def product(*arguments: Any) -> tuple[Tensor, Tensor]:
    """`operators.product`. Rows that the kernel leaves alone are NaN."""
    rows, places, ends, matrices, scales, table, layout, backward, first, second, scale, bias = arguments
    result, code = (part.fill_(torch.nan) for part in product_outputs(rows, places, matrices, table, backward, first))
    matrices = matrices if table is None else decoded(matrices, scales, table, layout)
    rows = rows if places is None else rows[places]
    for expert, own in enumerate(_runs(ends)):
        x, matrix = rows[own].float(), matrices[expert].to(rows.dtype).float()
        total = x @ (matrix if backward else matrix.T)
        if first is not None:
            code[own] = scale * x @ first[expert].float().T
            total += code[own].float() @ second[expert].float().T
        result[own] = total if bias is None else total + bias[expert]
    return result, code


def outer(left: Tensor, left_places: Tensor | None, right: Tensor, right_places: Tensor | None, ends: Tensor) -> Tensor:
    left = left if left_places is None else left[left_places]
    right = right if right_places is None else right[right_places]
    return torch.stack([left[own].float().T @ right[own].float() for own in _runs(ends)])


def _examples(query: Tensor, key: Tensor, ends: tuple[Tensor, Tensor], options: dict[str, Any]) -> Iterator[Any]:
    """Each one's queries, keys and scores. As in flash attention 2, the last query is level with the last key."""
    window = options.get("window_size_left")
    for asking, seen in zip(*(_runs(own[1:]) for own in ends), strict=True):
        positions = torch.arange(seen.stop - seen.start)
        ages = positions[asking.start - asking.stop :, None] - positions
        scores = query[:, asking] @ key[:, seen].mT * options["scale"]
        yield asking, seen, scores.masked_fill((ages < 0) | (ages > (window or len(positions))), -torch.inf)


def _by_head(heads: int, *states: Tensor) -> list[Tensor]:
    return [own.float().transpose(0, 1).repeat_interleave(heads // own.shape[1], 0) for own in states]


def flash_forward(query: Tensor, key: Tensor, value: Tensor, *layout: Any, **options: Any) -> tuple[Tensor, ...]:
    query_ends, key_ends, most_queries, most_keys, _, is_causal, _ = layout
    assert is_causal and query.itemsize == 2 and query.dtype == key.dtype and key.shape == value.shape
    assert query_ends.dtype == key_ends.dtype == torch.int32 and all(s.stride(2) == 1 for s in (query, key, value))
    assert query_ends[-1] == len(query) and key_ends[-1] == len(key)
    assert most_queries >= query_ends.diff().max() and most_keys >= key_ends.diff().max()
    q, k, v = _by_head(query.shape[1], query, key, value)
    output, log_sums = torch.empty_like(q), torch.empty(q.shape[:2])
    for asking, seen, scores in _examples(q, k, layout[:2], options):
        output[:, asking], log_sums[:, asking] = scores.softmax(-1) @ v[:, seen], scores.logsumexp(-1)
    return output.transpose(0, 1).to(query.dtype).contiguous(), log_sums, *(torch.zeros(2) for _ in range(3))


def flash_backward(*arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    """From the saved output and log sums, by the formulas of the flash attention paper (Dao et al. 2022, B.2)."""
    grad, query, key, value, output, log_sums, *layout = arguments
    g, q, k, v, o = _by_head(query.shape[1], grad, query, key, value, output)
    grad_query, grad_key, grad_value = map(torch.empty_like, (q, k, v))
    for asking, seen, scores in _examples(q, k, (layout[0], layout[1]), options):
        weights, own = (scores - log_sums[:, asking, None]).exp(), g[:, asking]
        grad_scores = weights * (own @ v[:, seen].mT - (own * o[:, asking]).sum(-1, keepdim=True)) * options["scale"]
        grad_query[:, asking], grad_key[:, seen] = grad_scores @ k[:, seen], grad_scores.mT @ q[:, asking]
        grad_value[:, seen] = weights.mT @ own
    pairs = zip((grad_query, grad_key, grad_value), (query, key, value), strict=True)
    return tuple(own.unflatten(0, (like.shape[1], -1)).sum(1).transpose(0, 1).to(like.dtype) for own, like in pairs)
