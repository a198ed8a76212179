"""Holds glibc's allocator in the state that a long-running job has, whatever ran before. Elsewhere it does nothing.

In a job, blocks under 32 MiB are reused from the heap, and larger ones are mapped afresh and fault in every page. A
worker's heap also has holes that earlier problems left, which could hold a large output with its pages in place, and
it keeps the huge-page advice that earlier configs gave.
"""

import contextlib
import ctypes
import mmap
import platform
from collections.abc import Iterator
from functools import cache
from pathlib import Path

FRESH = 32 << 20  # where glibc's own threshold settles
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _PERTURB = -1, -3, -6


@cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.sbrk.argtypes, libc.sbrk.restype = (ctypes.c_ssize_t,), ctypes.c_size_t
    libc.madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
    libc.malloc_trim.argtypes = (ctypes.c_size_t,)
    return libc


def huge_page_mode() -> str:
    """The kernel's setting for transparent huge pages: always, madvise or never."""
    try:
        return Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text().partition("[")[2].partition("]")[0]
    except OSError:
        return "never"


@cache
def _advisable_start() -> int:
    """Where the heap begins; 0 if advice changes nothing here."""
    with contextlib.suppress(OSError, IndexError):
        if huge_page_mode() == "madvise":
            start_brk = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[44])
            return start_brk // mmap.PAGESIZE * mmap.PAGESIZE
    return 0


def settle() -> None:
    if libc := _glibc():
        libc.mallopt(_MMAP_THRESHOLD, FRESH)
        libc.mallopt(_TRIM_THRESHOLD, 2 * FRESH)


def forget() -> None:
    """Returns the heap's free pages to the kernel, and withdraws huge-page advice from it."""
    if libc := _glibc():
        libc.malloc_trim(0)
        if start := _advisable_start():
            libc.madvise(start, libc.sbrk(0) - start, mmap.MADV_NOHUGEPAGE)


@contextlib.contextmanager
def poisoned() -> Iterator[None]:
    """New blocks start as NaN, so an output from NumPy or C cannot inherit the right values from an earlier call."""
    libc = _glibc()
    if libc:
        libc.mallopt(_PERTURB, 0x100)  # any value but 0 turns it on; blocks get the complement of the low byte
    try:
        yield
    finally:
        if libc:
            libc.mallopt(_PERTURB, 0)
