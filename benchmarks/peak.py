"""The CPU's float32 peak: nothing but multiply-adds, on every thread, from the first-level cache."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from fusetune_kernels.backends.numba.gemm import WIDE_TILES, multiply_tile
from fusetune_kernels.backends.numba.pointers import pointer, scratch
from fusetune_kernels.backends.numba.simd import store, zeros
from fusetune_kernels.backends.numba.threads import Frame, next_item

PEAK_TILES, PEAK_DEPTH = 20_000, 128
PEAK_FLOPS = PEAK_TILES * PEAK_DEPTH * 2 * (8 * 32 if WIDE_TILES else 6 * 16)


@cache
def _compiled() -> Callable[[], None]:
    def work(f: Any) -> None:
        at = pointer(scratch(21504), "fp32")
        c = at + 5120
        for i in range(0, 5376, 16):
            store(at + i, zeros(16))
        while next_item(f) < PEAK_TILES // 500:
            for _ in range(500):
                if WIDE_TILES:
                    multiply_tile(8, (c, c + 16), 32, at + 4096, 1, 8, (at, at + 16), 32, PEAK_DEPTH, True)
                else:
                    multiply_tile(6, c, 16, at + 4096, 1, 6, at, 16, PEAK_DEPTH, True)

    return Frame("", "").compile(work).bind(torch.get_num_threads())


def multiply_adds(*ignored: Any) -> None:
    _compiled()()
