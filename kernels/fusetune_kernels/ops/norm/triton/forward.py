"""The forward pass in Triton. A program holds a tile of ROWS rows by BLOCK columns, and reads a wider row twice."""

import triton
import triton.language as tl

from fusetune_kernels.backends.triton.math import multiple
from fusetune_kernels.ops.norm.triton.rows import COUNTS, aligned, locate, read, row_sum, scale


@triton.jit
def _input(
    x: tl.tensor, added: tl.tensor, x_at: tl.tensor, added_at: tl.tensor, x_column: tl.tensor, added_column: tl.tensor,
    column: tl.tensor, mask: tl.tensor,
) -> tl.tensor:  # fmt: skip
    values = read(x + x_at, column, x_column, mask)
    if added is not None:
        values = (values + read(added + added_at, column, added_column, mask)).to(x.dtype.element_ty).to(tl.float32)
    return values


# Integers are annotated `tl.tensor`: Triton reads `int` as 32 bits, and then does not specialise a stride of 1.
@triton.jit(do_not_specialize=COUNTS)
def norm_forward(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, added: tl.tensor,
    out: tl.tensor, total: tl.tensor, stats: tl.tensor,
    eps: tl.tensor, rows: tl.tensor, middle: tl.tensor, inner: tl.tensor,
    x_outer: tl.tensor, x_middle: tl.tensor, x_inner: tl.tensor, x_column: tl.tensor,
    added_outer: tl.tensor, added_middle: tl.tensor, added_inner: tl.tensor, added_column: tl.tensor,
    out_outer: tl.tensor, out_middle: tl.tensor, out_inner: tl.tensor,
    WIDTH: tl.constexpr, CENTERED: tl.constexpr, ROUNDING: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    UNIT: tl.constexpr,
    X_ALONG: tl.constexpr, X_ACROSS: tl.constexpr, ADDED_ALONG: tl.constexpr, ADDED_ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    inner = multiple(inner, UNIT)
    x_outer, x_middle, x_inner, x_column = aligned(x_outer, x_middle, x_inner, x_column, X_ALONG, X_ACROSS)
    added_outer, added_middle, added_inner, added_column = aligned(
        added_outer, added_middle, added_inner, added_column, ADDED_ALONG, ADDED_ACROSS
    )
    i, j, k = locate(tl.program_id(0), middle, inner, ROWS)
    live, place = k < inner, i * out_outer + j * out_middle + k * out_inner
    x_at, added_at = i * x_outer + j * x_middle + k * x_inner, i * added_outer + j * added_middle + k * added_inner
    first = tl.arange(0, BLOCK)[None, :]
    mean, spread = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    if WIDTH <= BLOCK:
        values = _input(x, added, x_at, added_at, x_column, added_column, first, live & (first < WIDTH))
        if CENTERED:
            mean = tl.div_rn(row_sum(values), WIDTH * 1.0)
            values = tl.where(first < WIDTH, values - mean, 0.0)
        spread = row_sum(values * values)
    else:
        for start in range(0, WIDTH, BLOCK):
            inside = start + first < WIDTH
            block = _input(x, added, x_at, added_at, x_column, added_column, start + first, live & inside)
            if CENTERED:  # merge the block's own mean and squared deviations into the row's
                count = tl.minimum(WIDTH - start, BLOCK).to(tl.float32)
                block_mean = tl.div_rn(row_sum(block), count)
                block, apart = tl.where(inside, block - block_mean, 0.0), block_mean - mean
                share = tl.div_rn(count, count + start)
                mean, spread = mean + apart * share, spread + apart * (share * start) * apart
            spread += row_sum(block * block)
    rstd = tl.rsqrt((tl.div_rn(spread, WIDTH * 1.0) + eps).to(tl.float32))
    if stats is not None:
        if CENTERED:
            tl.store(stats + place, mean, live)
        tl.store(stats + (place + rows if CENTERED else place), rstd, live)

    for start in range(0, WIDTH, BLOCK):
        column = start + first
        mask = live & (column < WIDTH)
        y = _input(x, added, x_at, added_at, x_column, added_column, column, mask) - mean if WIDTH > BLOCK else values
        if added is not None:
            tl.store(total + place * WIDTH + column, y.to(total.dtype.element_ty), mask)
        y *= rstd
        if ROUNDING == "llama":
            y = y.to(x.dtype.element_ty).to(tl.float32)
        if weight is not None:
            y *= scale(weight, column, WIDTH, ROUNDING)
        if bias is not None:
            y += tl.load(bias + column, column < WIDTH, other=0.0).to(tl.float32)
        tl.store(out + place * WIDTH + column, y.to(out.dtype.element_ty), mask)
