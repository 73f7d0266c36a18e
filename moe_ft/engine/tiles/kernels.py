"""Grouped products in Triton, for any GPU from sm80 on. `operators.py` says what they compute.

Row counts are never compiled in, so a model needs two builds of each kernel: one for training and one for decoding.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_SMALLEST_BLOCK = 16  # of a tl.dot
_FEW_ROWS = 32  # for each expert, on average


class _Blocks(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int


_TRAINING, _DECODING = _Blocks(128, 128, 64, 8), _Blocks(16, 64, 128, 4)
_STAGES = 2  # in float32, or with codes; a consumer card has 99 KB of shared memory for a block


@triton.jit
def _block_of_rows(ends, block, EXPERTS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    """Each expert's rows are cut into blocks. Gives a block's expert, its first row and its expert's end."""
    experts = tl.arange(0, PADDED)
    own_ends = tl.load(ends + experts, experts < EXPERTS, other=0)
    own_starts = tl.load(ends + experts - 1, (experts > 0) & (experts < EXPERTS), other=0)
    blocks = (own_ends - own_starts + ROWS - 1) // ROWS
    blocks_so_far = tl.cumsum(blocks, 0)
    expert = tl.sum((blocks_so_far <= block).to(tl.int32), 0)
    first_rows = own_starts + (block - (blocks_so_far - blocks)) * ROWS
    is_own = experts == expert
    return expert, tl.sum(tl.where(is_own, first_rows, 0), 0), tl.sum(tl.where(is_own, own_ends, 0), 0)


@triton.jit
def _weights(
    matrix,
    strides,
    scales,
    scale_strides,
    table,
    first_output,
    first_input,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ALL_OUTPUTS: tl.constexpr,
    ALL_INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    HIGH_FIRST: tl.constexpr,
):
    """An (OUTPUTS, INPUTS) block of one expert's matrix. `BITS` is 0 if it is stored as floats.

    Each byte and each scale is read once, in wide loads, and not once for each weight.
    """
    IN_A_BYTE: tl.constexpr = 2 if BITS == 4 else 1
    outputs = first_output + tl.arange(0, OUTPUTS)[:, None]
    is_output = outputs < ALL_OUTPUTS
    places = first_input // IN_A_BYTE + tl.arange(0, INPUTS // IN_A_BYTE)[None, :]
    is_stored = is_output & (places < ALL_INPUTS // IN_A_BYTE)
    values = tl.load(matrix + outputs * strides[1] + places * strides[2], is_stored, other=0)
    if BITS > 0:
        codes = values.to(tl.int32)
        if BITS == 4:
            codes = tl.join(codes >> 4, codes & 15) if HIGH_FIRST else tl.join(codes & 15, codes >> 4)
        # The most inputs that are sure to share a scale: the largest power of two that divides both.
        RUN: tl.constexpr = (INPUTS | SCALE_COLUMNS) & -(INPUTS | SCALE_COLUMNS)
        runs = first_input + tl.arange(0, INPUTS // RUN)[None, :] * RUN
        at = outputs // SCALE_ROWS * scale_strides[1] + runs // SCALE_COLUMNS * scale_strides[2]
        factors = tl.load(scales + at, is_output & (runs < ALL_INPUTS), other=0).to(tl.float32)
        if scales.dtype.element_ty == tl.uint8:  # a biased exponent
            factors = tl.exp2(factors - 127)
        # A load of `table + codes` would be a trip to memory for each weight, where this reads shared memory.
        unscaled = tl.gather(tl.load(table + tl.arange(0, 1 << BITS)), tl.reshape(codes, (OUTPUTS * INPUTS,)), 0)
        scaled = tl.reshape(unscaled, (OUTPUTS, INPUTS // RUN, RUN)) * factors[:, :, None]
        values = tl.reshape(scaled, (OUTPUTS, INPUTS))
    return values


@triton.jit
def _product(
    result,
    code,
    rows,
    places,
    ends,
    matrices,
    strides,
    scales,
    scale_strides,
    table,
    first,
    first_strides,
    second,
    second_strides,
    scale,
    bias,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    LENGTH: tl.constexpr,
    RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    BACKWARD: tl.constexpr,
    BITS: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    HIGH_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    # Neighbouring programs share their rows, which are then read from the cache.
    column_blocks: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    column_block = tl.program_id(0) % column_blocks
    expert, start, end = _block_of_rows(ends, tl.program_id(0) // column_blocks, EXPERTS, PADDED_EXPERTS, ROWS)
    if expert >= EXPERTS:
        return
    dtype: tl.constexpr = result.dtype.element_ty
    expert = expert.to(tl.int64)
    own = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    is_live = own < end
    sources = own if places is None else tl.load(places + own, is_live, other=0)
    columns, ranks = column_block * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, PADDED_RANK)
    matrix = matrices + expert * strides[0]
    own_scales = scales if BITS == 0 else scales + expert * scale_strides[0]
    total, own_code = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, PADDED_RANK), tl.float32)
    for offset in range(0, LENGTH, DEPTH):
        depths = offset + tl.arange(0, DEPTH)
        x = tl.load(rows + sources * LENGTH + depths[None, :], is_live & (depths[None, :] < LENGTH), other=0.0)
        down = depths[:, None]
        if BACKWARD:
            weights = _weights(
                matrix, strides, own_scales, scale_strides, table, offset, column_block * COLUMNS,
                DEPTH, COLUMNS, LENGTH, WIDTH, BITS, SCALE_ROWS, SCALE_COLUMNS, HIGH_FIRST,
            ).to(dtype)  # fmt: skip
        else:
            weights = _weights(
                matrix, strides, own_scales, scale_strides, table, column_block * COLUMNS, offset,
                COLUMNS, DEPTH, WIDTH, LENGTH, BITS, SCALE_ROWS, SCALE_COLUMNS, HIGH_FIRST,
            ).to(dtype).T  # fmt: skip
        total = tl.dot(x, weights, total)
        if RANK > 0:
            at = expert * first_strides[0] + ranks[None, :] * first_strides[1] + down * first_strides[2]
            factor = tl.load(first + at, (down < LENGTH) & (ranks[None, :] < RANK), other=0.0)
            own_code = tl.dot(x, factor.to(dtype), own_code)
    if RANK > 0:
        scaled = (own_code * scale).to(dtype)
        if column_block == 0:
            tl.store(code + own * RANK + ranks[None, :], scaled, is_live & (ranks[None, :] < RANK))
        second_at = expert * second_strides[0] + columns * second_strides[1] + ranks[:, None] * second_strides[2]
        second_factor = tl.load(second + second_at, (columns < WIDTH) & (ranks[:, None] < RANK), other=0.0)
        total = tl.dot(scaled, second_factor.to(dtype), total)
    if bias is not None:
        total += tl.load(bias + expert * WIDTH + columns, columns < WIDTH, other=0.0).to(tl.float32)
    tl.store(result + own * WIDTH + columns, total.to(dtype), is_live & (columns < WIDTH))


@triton.jit
def _outer(
    result,
    left,
    left_places,
    right,
    right_places,
    ends,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
):
    expert = tl.program_id(2)
    start, end = tl.load(ends + expert - 1, expert > 0, other=0), tl.load(ends + expert)
    lines = tl.program_id(1) * LINES + tl.arange(0, LINES)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((LINES, COLUMNS), tl.float32)
    for offset in range(start, end, ROWS):
        own = (offset + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        is_live = own < end
        left_rows = own if left_places is None else tl.load(left_places + own, is_live, other=0)
        right_rows = own if right_places is None else tl.load(right_places + own, is_live, other=0)
        x = tl.load(left + left_rows * HEIGHT + lines[None, :], is_live & (lines[None, :] < HEIGHT), other=0.0)
        y = tl.load(right + right_rows * WIDTH + columns, is_live & (columns < WIDTH), other=0.0)
        total = tl.dot(tl.trans(x), y, total)
    at = (expert.to(tl.int64) * HEIGHT + lines[:, None]) * WIDTH + columns
    tl.store(result + at, total, (lines[:, None] < HEIGHT) & (columns < WIDTH))


def _block_for(size: int, largest: int = 1 << 30) -> int:
    return min(max(triton.next_power_of_2(size), _SMALLEST_BLOCK), largest)


def _strides(tensor: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0) if tensor is None else tensor.stride()


def launch_product(
    result: Tensor,
    code: Tensor,
    rows: Tensor,
    places: Tensor | None,
    ends: Tensor,
    matrices: Tensor,
    scales: Tensor | None,
    table: Tensor | None,
    layout: list[int],
    backward: bool,
    first: Tensor | None,
    second: Tensor | None,
    scale: float,
    bias: Tensor | None,
) -> None:
    (count, width), experts, rank = result.shape, len(ends), code.shape[1]
    blocks = _DECODING if count <= _FEW_ROWS * experts else _TRAINING
    is_light = table is None and matrices.itemsize == rows.itemsize == 2 and rank <= _SMALLEST_BLOCK
    depth = blocks.depth if is_light else blocks.depth // 2
    # Each expert may end in a partial block.
    grid = ((count // blocks.rows + min(experts, count)) * triton.cdiv(width, blocks.columns),)
    _product[grid](
        result, code if rank else None, rows.contiguous(), places, ends,
        matrices, matrices.stride(), scales, _strides(scales), table,
        first, _strides(first), second, _strides(second), scale, None if bias is None else bias.contiguous(),
        EXPERTS=experts, PADDED_EXPERTS=_block_for(experts), WIDTH=width, LENGTH=rows.shape[1],
        RANK=rank, PADDED_RANK=_block_for(rank), BACKWARD=backward,
        BITS=0 if table is None else len(table).bit_length() - 1,
        SCALE_ROWS=layout[0], SCALE_COLUMNS=layout[1], HIGH_FIRST=layout[2],
        ROWS=blocks.rows, COLUMNS=blocks.columns, DEPTH=depth,
        num_warps=blocks.warps, num_stages=_STAGES + is_light,
    )  # fmt: skip


def launch_outer(
    result: Tensor, left: Tensor, left_places: Tensor | None, right: Tensor, right_places: Tensor | None, ends: Tensor
) -> None:
    experts, height, width = result.shape
    lines, columns = _block_for(height, 128), _block_for(width, 128)
    _outer[triton.cdiv(width, columns), triton.cdiv(height, lines), experts](
        result, left.contiguous(), left_places, right.contiguous(), right_places, ends,
        HEIGHT=height, WIDTH=width, LINES=lines, COLUMNS=columns, ROWS=32 if left.dtype == torch.float32 else 64,
        num_warps=8 if lines == columns == 128 else 4, num_stages=_STAGES,
    )  # fmt: skip
