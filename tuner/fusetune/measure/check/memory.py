"""Estimates the memory that measuring a problem takes, by running its reference on meta tensors."""

import contextlib
from functools import lru_cache
from typing import TYPE_CHECKING

from fusetune.measure import host
from fusetune_core.types import Problem

if TYPE_CHECKING:
    from fusetune_kernels.kernel import Kernel

MAX_COPIES = 256


def copies_for(size: int, cache_bytes: int, other_bytes: int = 0) -> int:
    """How many buffers must take turns for each to have left the cache, if a call also touches `other_bytes`."""
    return min(-(-max(2 * cache_bytes - other_bytes, 1) // max(size, 1)), MAX_COPIES)


def surely_fits(kernel: "Kernel", problem: Problem, cache_bytes: int, free: int) -> bool:
    """Spares small problems the estimate, whose first use imports much of torch. FLOPs bound a quadratic reference."""
    return 100 * kernel.bytes(problem) + 2 * kernel.flops(problem) + 4 * cache_bytes < free


@lru_cache(maxsize=256)
def memory_needed(kernel: "Kernel", problem: Problem, cache_bytes: int | None = None) -> int:
    """Bytes at the peak, with the reference and the spare copies. Nothing is allocated."""
    import torch

    from fusetune.measure.check.expected import widen
    from fusetune.measure.check.tensors import total_bytes
    from fusetune.measure.check.watch import Allocations

    # A maker or a reference that reads values cannot run on the meta device, and leaves these guesses standing.
    inputs = outputs = kernel.bytes(problem) // 2
    own, wide = 4 * outputs, 4 * (inputs + 4 * outputs)
    with contextlib.suppress(Exception):
        args = kernel.make_inputs(problem, torch.device("meta"))
        inputs = total_bytes(args)
        with Allocations() as seen:
            result = kernel.reference(problem, *args)
        outputs, own = total_bytes((result, [args[position] for position in kernel.mutates])), seen.peak
        if kernel.compare is None:
            with Allocations() as seen:
                kernel.reference(problem, *widen(args))
            wide = seen.peak
    if kernel.compare is None:
        setting_up, kept, comparing = inputs + outputs + wide, 3 * outputs, 64 << 20
    else:
        setting_up, kept, comparing = inputs + own, 2 * outputs, 4 * outputs
    cache = host.cache_bytes() if cache_bytes is None else cache_bytes
    spare = copies_for(inputs, cache, outputs) * inputs + copies_for(outputs, cache) * outputs
    measuring = spare + kept + outputs + max(own, comparing)
    return inputs + max(setting_up, measuring)
