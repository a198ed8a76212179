"""One tile of a Gram product: multiplying it, and blending it into a factor."""

import triton
import triton.language as tl

from fusetune_kernels.backends.triton.math import dot


@triton.jit
def product_by_pointers(
    grad: tl.tensor, top: tl.tensor, first: tl.tensor, size: tl.tensor, depth: tl.tensor, row_step: tl.tensor,
    depth_step: tl.tensor, TILE: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, MATH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    rows, columns, k = top + tl.arange(0, TILE), first + tl.arange(0, WIDTH), tl.arange(0, DEPTH)
    wide_rows, wide_columns, wide_k = rows.to(tl.int64), columns.to(tl.int64), k.to(tl.int64)
    a_at = grad + wide_rows[:, None] * row_step + wide_k[None, :] * depth_step
    b_at = grad + wide_k[:, None] * depth_step + wide_columns[None, :] * row_step
    advance = tl.cast(depth_step, tl.int64) * DEPTH
    gram = tl.zeros((TILE, WIDTH), tl.float32)
    # If the loop could be skipped, ptxas would wait after each of Hopper's products.
    for start in range(0, tl.maximum(depth, 1), DEPTH):
        a = tl.load(a_at, (rows[:, None] < size) & (start + k[None, :] < depth), other=0.0)
        b = tl.load(b_at, (start + k[:, None] < depth) & (columns[None, :] < size), other=0.0)
        gram = dot(a, b, gram, MATH)
        a_at += advance
        b_at += advance
    return gram


@triton.jit
def product_by_descriptors(
    a_blocks: tl.tensor, b_blocks: tl.tensor, top: tl.tensor, first: tl.tensor, depth: tl.tensor,
    TILE: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, MATH: tl.constexpr,
    DEPTH_LAST: tl.constexpr, SPECIALISED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """DEPTH_LAST says which axis of the descriptors is summed over."""
    gram = tl.zeros((TILE, WIDTH), tl.float32)
    for start in tl.range(0, tl.maximum(depth, 1), DEPTH, warp_specialize=SPECIALISED):
        if DEPTH_LAST:
            a, b = a_blocks.load([top, start]), b_blocks.load([first, start]).T
        else:
            a, b = a_blocks.load([start, top]).T, b_blocks.load([start, first])
        gram = dot(a, b, gram, MATH)
    return gram


@triton.jit
def _lerp(at: tl.tensor, mask: tl.tensor, gram: tl.tensor, coefficient: tl.tensor, from_end: tl.tensor) -> None:
    old = tl.load(at, mask, other=0.0)
    tl.store(at, tl.fma(coefficient, gram - old, tl.where(from_end != 0, gram, old)), mask)


@triton.jit
def blend(
    factor: tl.tensor, gram: tl.tensor, top: tl.tensor, first: tl.tensor, mirrored: tl.tensor, coefficient: tl.tensor,
    from_end: tl.tensor, size: tl.tensor, outer: tl.tensor, inner: tl.tensor, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Blends `gram` in, and its transpose if `mirrored`. With more PARTS, fewer old values are held at once."""
    TILE: tl.constexpr = gram.shape[0]
    WIDTH: tl.constexpr = gram.shape[1]
    if PARTS > 1:
        near, far = gram.reshape(TILE, 2, WIDTH // 2).permute(0, 2, 1).split()
        blend(factor, near, top, first, mirrored, coefficient, from_end, size, outer, inner, PARTS // 2)
        blend(factor, far, top, first + WIDTH // 2, mirrored, coefficient, from_end, size, outer, inner, PARTS // 2)
    else:
        rows, columns = (top + tl.arange(0, TILE))[:, None], (first + tl.arange(0, WIDTH))[None, :]
        mask = (rows < size) & (columns < size)
        rows, columns = rows.to(tl.int64), columns.to(tl.int64)
        _lerp(factor + rows * outer + columns * inner, mask, gram, coefficient, from_end)
        if mirrored:
            _lerp(factor + rows * inner + columns * outer, mask, gram, coefficient, from_end)
