"""What the Triton kernels share: finding a tile's rows, and reading them."""

import triton
import triton.language as tl

from fusetune_kernels.backends.triton.math import multiple

COUNTS = ["rows", "tiles", "programs", "middle", "inner", "out_outer", "out_middle", "out_inner"]


@triton.jit
def locate(tile: tl.tensor, middle: tl.tensor, inner: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile's outer and middle index, and its rows' inner indices as a column."""
    across = (inner + (ROWS - 1)) // ROWS
    rest = tile // across
    k = (tile % across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return (rest // middle).to(tl.int64), (rest % middle).to(tl.int64), k


@triton.jit
def aligned(
    outer: tl.tensor, middle: tl.tensor, inner: tl.tensor, column: tl.tensor, ALONG: tl.constexpr, ACROSS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A tensor's strides, such that one load takes ALONG elements of a row, or else ACROSS rows of a column."""
    outer, middle = multiple(outer, ALONG * ACROSS), multiple(middle, ALONG * ACROSS)
    return outer, middle, multiple(inner, ALONG), multiple(column, ACROSS)


@triton.jit
def read(rows: tl.tensor, column: tl.tensor, step: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(rows + column.to(tl.int64) * step, mask, other=0.0).to(tl.float32)


@triton.jit
def scale(weight: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, ROUNDING: tl.constexpr) -> tl.tensor:
    w = tl.load(weight + column, column < WIDTH, other=0.0).to(tl.float32)
    return w + 1.0 if ROUNDING == "gemma" else w


@triton.jit
def row_sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1)[:, None]
