"""The products whose operands are both bf16 inputs, by the processor's dot products: q with k, and dout with v.

Those products are exact, so only the order of the sums differs from float32's. Weights are never rounded to bf16. Each
function that reads a tensor returns False if it met a value that the instruction could flush, and the caller then
starts again in float32.
"""

from typing import Any

from fusetune_kernels.backends.numba.bf16 import any_tiny
from fusetune_kernels.backends.numba.gemm import dot_tile
from fusetune_kernels.backends.numba.pointers import pointer
from fusetune_kernels.backends.numba.simd import load, prefetch, store, zeros
from fusetune_kernels.backends.numba.threads import outline
from fusetune_kernels.ops.attention.numba.masks import mask_of, next_run
from fusetune_kernels.ops.attention.numba.tiles import LANES, ROWS_AHEAD

CHANNELS = 16  # a head's size must be a multiple of this


@outline
def read_lane(panel: Any, base: int, at: int, channels: int) -> bool:
    """One row of a tensor, into the lane of a panel that `panel` points to."""
    row, tiny = pointer(base + 2 * at, "fp32"), False
    for i in range(channels // 2):
        pair = load(row + i, zeros(1))
        store(panel + i * LANES, pair)
        tiny |= any_tiny(pair)
    return not tiny


@outline
def read_keys(f: Any, to: Any, to_row: int, base: int, step: int, size: int, entry: int, key: int, count: int) -> bool:
    """The next `count` real rows from `key`, of the head of k or v whose first row is at the address `base`."""
    mask, tiny = mask_of(f, entry, 0), False
    for _ in range(count):
        key = next_run(mask, key, f.keys, 0)[0]
        row, later = pointer(base + 2 * key * step, "fp32"), pointer(base + 2 * (key + ROWS_AHEAD) * step, "fp32")
        for i in range(0, size // 2, CHANNELS // 2):
            prefetch(later + i)
            pairs = load(row + i, zeros(8))
            store(to + i, pairs)
            tiny |= any_tiny(pairs)
        to, key = to + to_row, key + 1
    return not tiny


@outline
def multiply(c: Any, c_row: int, a: Any, a_row: int, panel: Any, rows: int, channels: int, factor: float) -> None:
    """c (rows, LANES) is `factor` times the dot products of the rows of a with the panel's lanes. See `paired`."""
    i = 0
    while i < rows:
        if rows - i > 8 or 4 < rows - i <= 6:
            dot_tile(6, c + i * c_row, c_row, a + i * a_row, a_row, 1, panel, 16, channels // 2, False)
            i += 6
        else:
            dot_tile(4, c + i * c_row, c_row, a + i * a_row, a_row, 1, panel, 16, channels // 2, False)
            i += 4
    for i in range(rows if factor != 1 else 0):
        store(c + i * c_row, load(c + i * c_row, zeros(16)) * factor)
