"""Compiles a Numba function and runs it on PyTorch's own OpenMP threads.

Numba's threading layers are not used. Its workqueue aborts when two threads call at once, its OpenMP layer kills a
forked child, and a second pool would spin against PyTorch's. Without OpenMP, and in a forked child, a task runs on
the calling thread.

    FRAME = Frame(each_call="x out eps:d", fixed="rows width")      # int64 fields, or float64 with ":d"

    def work(f):                                                    # runs once on every thread
        while True:
            item = next_item(f)                                     # Numba miscompiles `:=` in a condition
            if item >= f.rows:
                break

    run = FRAME.compile(work).bind(threads, rows=..., width=...)
    run(x.data_ptr(), out.data_ptr(), 1e-6)
"""

import ctypes
import os
import struct
import sys
import types as python_types
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba import types

from fusetune_kernels._torch_compat import library_file
from fusetune_kernels.backends.numba.compiler import compile_task, helper
from fusetune_kernels.backends.numba.pointers import I64, emit, native
from fusetune_kernels.backends.numba.target import TAG
from fusetune_kernels.fingerprint import hash_bytes

inline, outline = helper(forceinline=True), helper()


def torch_symbol(name: str) -> Any:
    """A C function from the libraries that PyTorch has loaded, or None."""
    return getattr(ctypes.CDLL(library_file()), name, None)


_parallel = torch_symbol("GOMP_parallel")  # LLVM's and Intel's OpenMP have it too
if _parallel is not None:
    _parallel.argtypes, _parallel.restype = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint), None


def _stay_on_one_thread() -> None:
    global _parallel
    _parallel = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stay_on_one_thread)


@native
def next_item(_: Any, frame: Any) -> Any:
    """0, 1, 2 and so on, each to exactly one thread. Which thread gets which must not change the result."""
    return emit(
        types.int64(frame), lambda b, f: b.atomic_rmw("add", b.bitcast(f, I64.as_pointer()), I64(1), "monotonic")
    )


@native
def tally(_: Any, frame: Any, field: Any) -> Any:
    """Adds 1 to the frame's `field`-th field and returns what it was. A thread then sees what earlier callers wrote."""

    def body(b: Any, f: Any, index: Any) -> Any:
        return b.atomic_rmw("add", b.gep(b.bitcast(f, I64.as_pointer()), [b.add(index, I64(1))]), I64(1), "acq_rel")

    return emit(types.int64(frame, types.int64), body)


def _fields(names: str) -> dict[str, str]:
    return {name: code or "q" for name, _, code in (field.partition(":") for field in names.split())}


class Frame:
    """The arguments of a task: those given on each call, and those fixed when it is bound."""

    def __init__(self, each_call: str, fixed: str) -> None:
        self.each_call, self.fixed = _fields(each_call), _fields(fixed)
        self._record = numba.from_dtype(np.dtype([("_next", "q"), *self.each_call.items(), *self.fixed.items()]))

    def compile(self, work: Callable[[Any], None]) -> "Task":
        """`work` may close over strings, numbers and booleans, which are constants to the compiler."""
        work = _named_by_content(work)
        try:
            return Task(self, compile_task(work, self._record, cached=True))
        except Exception:  # the disk cache is read-only, full or damaged; a fault in `work` raises again
            return Task(self, compile_task(work, self._record, cached=False))


def _named_by_content(work: Any) -> Any:
    """A copy whose name gives it a cache file of its own.

    Numba watches only the file that defines a function, and its index is not safe when processes add variants at once,
    as unlike machines do in a shared folder.
    """
    constants = "_".join(str(cell.cell_contents) for cell in work.__closure__ or ())
    named = python_types.FunctionType(work.__code__, work.__globals__, work.__name__, None, work.__closure__)
    named.__qualname__ = f"{work.__qualname__}_{constants}_{_sources_beside(work.__module__)}_{TAG}"
    return named


@cache
def _sources_beside(module: str) -> str:
    folder = Path(sys.modules[module].__file__ or "").parent
    return hash_bytes([*sorted(folder.glob("*.py")), *sorted(Path(__file__).parent.glob("*.py"))])


class Task:
    """Compiled code that takes a frame."""

    def __init__(self, frame: Frame, compiled: Any) -> None:
        self._frame, self.compiled = frame, compiled
        # With no argument types, ctypes passes bytes as a pointer and skips a conversion.
        self._alone = ctypes.CFUNCTYPE(None)(compiled.address)

    def bind(self, threads: int, **fixed: float) -> Callable[..., None]:
        """A function of the frame's `each_call` fields. It releases the GIL, and any number of threads may call it."""
        frame, alone, address = self._frame, self._alone, self.compiled.address
        tail = struct.pack("".join(frame.fixed.values()), *(fixed[name] for name in frame.fixed))
        pack = struct.Struct(f"8x{''.join(frame.each_call.values())}").pack
        threads = min(threads, torch.get_num_threads())

        # The joined bytes are new and private to a call, so the task may count in their first word.
        def run(*values: float) -> None:
            if _parallel is None:  # as it becomes in a forked child
                alone(pack(*values) + tail)
            else:
                _parallel(address, pack(*values) + tail, threads, 0)

        return run if threads > 1 else lambda *values: alone(pack(*values) + tail)
