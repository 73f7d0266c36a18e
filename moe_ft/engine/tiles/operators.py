"""The Triton kernels as torch operators. Triton itself is imported only when one of them runs."""

import torch
from torch import Tensor


def product_outputs(
    rows: Tensor, places: Tensor | None, matrices: Tensor, table: Tensor | None, backward: bool, first: Tensor | None
) -> tuple[Tensor, Tensor]:
    count, in_a_byte = len(rows if places is None else places), 2 if table is not None and len(table) == 16 else 1
    width = matrices.shape[2] * in_a_byte if backward else matrices.shape[1]
    return rows.new_empty(count, width), rows.new_empty(count, 0 if first is None else first.shape[1])


@torch.library.custom_op("moe_ft::product", mutates_args=())
def product(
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
) -> tuple[Tensor, Tensor]:
    """For each expert's `x = rows[places]`: `x @ matrix.T + code @ second.T + bias`, and `code = scale * x @ first.T`.

    Going `backward`, the matrix is not transposed. With a `table`, the matrices are codes into it, times `scales`;
    `layout` is the rows and columns that share a scale, and whether a byte's high half comes first.
    """
    from moe_ft.engine.tiles.kernels import launch_product

    result, code = product_outputs(rows, places, matrices, table, backward, first)
    launch_product(
        result, code, rows, places, ends, matrices, scales, table, layout, backward, first, second, scale, bias
    )
    return result, code


@product.register_fake
def _(
    rows: Tensor,
    places: Tensor | None,
    ends: Tensor,
    matrices: Tensor,
    scales: Tensor | None,
    table: Tensor | None,
    layout: list[int],
    backward: bool,
    first: Tensor | None,
    *_: object,
) -> tuple[Tensor, Tensor]:
    return product_outputs(rows, places, matrices, table, backward, first)


def _outer_output(left: Tensor, _: Tensor | None, right: Tensor, __: Tensor | None, ends: Tensor) -> Tensor:
    return left.new_empty(len(ends), left.shape[1], right.shape[1], dtype=torch.float32)


@torch.library.custom_op("moe_ft::outer", mutates_args=())
def outer(left: Tensor, left_places: Tensor | None, right: Tensor, right_places: Tensor | None, ends: Tensor) -> Tensor:
    """`left[left_places].T @ right[right_places]` over each expert's rows, in float32. Idle experts get zeros."""
    from moe_ft.engine.tiles.kernels import launch_outer

    result = _outer_output(left, left_places, right, right_places, ends)
    launch_outer(result, left, left_places, right, right_places, ends)
    return result


outer.register_fake(_outer_output)
