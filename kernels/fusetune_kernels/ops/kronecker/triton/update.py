"""The kernel: it deals the tiles of both factors' lower triangles to its programs.

A triangle is cut into squares of WIDTH a side, and a square into tiles of TILE rows. A square on the diagonal is
computed whole and only the others are mirrored, so no element is blended twice.
"""

import triton
import triton.language as tl

from fusetune_kernels.backends.triton.math import multiple
from fusetune_kernels.ops.kronecker.triton.order import in_bands, in_groups
from fusetune_kernels.ops.kronecker.triton.tiles import blend, product_by_descriptors, product_by_pointers


@triton.jit
def _tile(
    top: tl.tensor, first: tl.tensor, factor: tl.tensor, grad: tl.tensor, a_blocks: tl.tensor, b_blocks: tl.tensor,
    coefficient: tl.tensor, from_end: tl.tensor, size: tl.tensor, depth: tl.tensor, row_step: tl.tensor,
    depth_step: tl.tensor, outer: tl.tensor, inner: tl.tensor,
    TILE: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, MATH: tl.constexpr, PARTS: tl.constexpr,
    DEPTH_LAST: tl.constexpr, SPECIALISED: tl.constexpr,
) -> None:  # fmt: skip
    if a_blocks is None:
        gram = product_by_pointers(grad, top, first, size, depth, row_step, depth_step, TILE, WIDTH, DEPTH, MATH)
    else:
        gram = product_by_descriptors(
            a_blocks, a_blocks if b_blocks is None else b_blocks, top, first, depth,
            TILE, WIDTH, DEPTH, MATH, DEPTH_LAST, SPECIALISED,
        )  # fmt: skip
    blend(factor, gram, top, first, first + WIDTH <= top, coefficient, from_end, size, outer, inner, PARTS)


@triton.jit
def _factor(
    number: tl.tensor, count: tl.tensor, factor: tl.tensor, grad: tl.tensor, a_blocks: tl.tensor, b_blocks: tl.tensor,
    coefficient: tl.tensor, from_end: tl.tensor, size: tl.tensor, depth: tl.tensor, row_step: tl.tensor,
    depth_step: tl.tensor, outer: tl.tensor, inner: tl.tensor,
    TILE: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr, MATH: tl.constexpr,
    PARTS: tl.constexpr, DEPTH_LAST: tl.constexpr, SPECIALISED: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Tile `number` of one factor. A persistent program goes on from there to `count`, in steps of the grid's size."""
    STACKED: tl.constexpr = WIDTH // TILE
    if PERSISTENT:
        for each in range(number, count, tl.num_programs(0)):
            i, j = in_bands(each // STACKED, (size + WIDTH - 1) // WIDTH, GROUP)
            _tile(
                i * WIDTH + each % STACKED * TILE, j * WIDTH, factor, grad, a_blocks, b_blocks, coefficient, from_end,
                size, depth, row_step, depth_step, outer, inner,
                TILE, WIDTH, DEPTH, MATH, PARTS, DEPTH_LAST, SPECIALISED,
            )  # fmt: skip
    else:
        i, j = in_groups(number // STACKED, GROUP)
        top = i * WIDTH + number % STACKED * TILE
        if (j <= i) & (top < size):
            _tile(
                top, j * WIDTH, factor, grad, a_blocks, b_blocks, coefficient, from_end,
                size, depth, row_step, depth_step, outer, inner,
                TILE, WIDTH, DEPTH, MATH, PARTS, DEPTH_LAST, SPECIALISED,
            )  # fmt: skip


@triton.jit(do_not_specialize=["left_tiles", "right_tiles"])
def update_factors(
    left: tl.tensor, right: tl.tensor, grad: tl.tensor,
    left_a: tl.tensor, left_b: tl.tensor, right_a: tl.tensor, right_b: tl.tensor,
    coefficient: tl.tensor, from_end: tl.tensor, left_tiles: tl.tensor, right_tiles: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, row_step: tl.tensor, column_step: tl.tensor,
    left_outer: tl.tensor, left_inner: tl.tensor, right_outer: tl.tensor, right_inner: tl.tensor,
    TILE: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr, MATH: tl.constexpr,
    PARTS: tl.constexpr, TRANSPOSED: tl.constexpr, SPECIALISED: tl.constexpr, PERSISTENT: tl.constexpr,
    ROWS_UNIT: tl.constexpr, COLUMNS_UNIT: tl.constexpr, ROW_STEP_UNIT: tl.constexpr, COLUMN_STEP_UNIT: tl.constexpr,
    LEFT_OUTER_UNIT: tl.constexpr, RIGHT_OUTER_UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """`left_a` to `right_b` describe `grad` as it is stored, in the blocks of each product's two operands."""
    rows, columns = multiple(rows, ROWS_UNIT), multiple(columns, COLUMNS_UNIT)
    row_step, column_step = multiple(row_step, ROW_STEP_UNIT), multiple(column_step, COLUMN_STEP_UNIT)
    left_outer, right_outer = multiple(left_outer, LEFT_OUTER_UNIT), multiple(right_outer, RIGHT_OUTER_UNIT)
    program, coefficient = tl.program_id(0), tl.cast(coefficient, tl.float32)
    if PERSISTENT or program < left_tiles:
        _factor(
            program, left_tiles, left, grad, left_a, left_b, coefficient, from_end,
            rows, columns, row_step, column_step, left_outer, left_inner,
            TILE, WIDTH, DEPTH, GROUP, MATH, PARTS, not TRANSPOSED, SPECIALISED, PERSISTENT,
        )  # fmt: skip
    if PERSISTENT or program >= left_tiles:
        number = program - left_tiles
        if PERSISTENT:  # the deal goes on from the program after the one that took the left factor's last tile
            number = (program + tl.num_programs(0) - left_tiles % tl.num_programs(0)) % tl.num_programs(0)
        _factor(
            number, right_tiles, right, grad, right_a, right_b, coefficient, from_end,
            columns, rows, column_step, row_step, right_outer, right_inner,
            TILE, WIDTH, DEPTH, GROUP, MATH, PARTS, TRANSPOSED, SPECIALISED, PERSISTENT,
        )  # fmt: skip
