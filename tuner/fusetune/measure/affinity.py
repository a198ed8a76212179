"""The cores that a job would have. Told to bind its threads, OpenMP pins whoever loads it, and children inherit it."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def job_cores() -> set[int]:
    """This thread's cores and OpenMP's places, which it drew from what taskset and the cgroup allowed at its start."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    return os.sched_getaffinity(0) | set(openmp_places())


def openmp_places() -> Iterator[int]:
    if not any(name in os.environ for name in BINDING):
        return
    for loaded in ThreadpoolController().select(user_api="openmp").lib_controllers:
        with contextlib.suppress(AttributeError):  # a runtime from before OpenMP 4.5
            for place in range(loaded.dynlib.omp_get_num_places()):
                cores = (ctypes.c_int * loaded.dynlib.omp_get_place_num_procs(place))()
                loaded.dynlib.omp_get_place_proc_ids(place, cores)
                yield from cores


@contextlib.contextmanager
def unpinned() -> Iterator[None]:
    """A process that this thread starts meanwhile gets all of the job's cores."""
    if not hasattr(os, "sched_getaffinity"):
        yield
        return
    before = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        os.sched_setaffinity(0, job_cores())
    try:
        yield
    finally:
        if os.sched_getaffinity(0) != before:
            os.sched_setaffinity(0, before)
