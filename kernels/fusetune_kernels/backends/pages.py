"""Allocates CPU outputs. Faulting in a large fresh buffer costs more than most kernels' arithmetic."""

import ctypes
import mmap
from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import torch

from fusetune_core.space import Space
from fusetune_core.types import Params
from fusetune_kernels._torch_compat import dispatch_modes, empty_strided_cpu

HUGE_PAGE = 2 << 20
FRESH = 32 << 20  # glibc maps a block of this size afresh on every call
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)

if _ADVICE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)


def huge_page_choices(size: int) -> tuple[bool, ...]:
    """The values worth trying for an output of `size` bytes.

    Under FRESH, whether its pages fault depends on the job's other allocations, which no sweep can see. Advice halves
    the time when they do and costs nothing when they do not, so it is always given.
    """
    if _ADVICE is None or size < 2 * HUGE_PAGE:
        return (False,)
    return (True,) if size < FRESH else (False, True)


def streaming_choices(size: int) -> tuple[bool, ...]:
    """Whether to try writing an output of `size` bytes past the caches.

    A smaller one than FRESH may still be cached when the job reads it. That depends on what else the machine is doing,
    so streaming can win a sweep by 20% and then lose as much.
    """
    return (False,) if size < FRESH else (False, True)


class StreamingSpace(Space):
    """It holds a stored config that streams, even where a sweep would not try that."""

    def __contains__(self, params: Params) -> bool:
        return super().__contains__({**params, "streaming": False} if params.get("streaming") is True else params)


def thread_choices(most: int) -> tuple[int, ...]:
    return tuple(sorted({most, *(1 << power for power in range(most.bit_length()))}))


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, huge_pages: bool
) -> Callable[[], torch.Tensor]:
    """A function that returns a new dense tensor. The advice is a hint, and a kernel that refuses it costs nothing."""
    empty = partial(empty_strided_cpu, tuple(shape), tuple(strides), dtype)
    if dispatch_modes():  # the tuner prepares a launch under a mode when it wants to watch the allocations
        empty = partial(torch.empty_strided, tuple(shape), tuple(strides), dtype=dtype, device="cpu")
    if not huge_pages or _ADVICE is None:
        return empty
    size = prod(shape) * dtype.itemsize

    def advised() -> torch.Tensor:
        out = empty()
        start, end = -(-out.data_ptr() // HUGE_PAGE) * HUGE_PAGE, (out.data_ptr() + size) // HUGE_PAGE * HUGE_PAGE
        if end > start:
            _madvise(start, end - start, _ADVICE)
        return out

    return advised
