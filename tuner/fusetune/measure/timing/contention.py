"""Detects CPU contention from Linux's scheduler counters. Where a counter is missing, it reports none."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

from fusetune.measure import affinity, host

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")

WAITED = "the threads had to wait for a core"
THROTTLED = "the container's CPU quota ran out"
STOLEN = "the hypervisor gave the cores to another machine"

_WAKE_UP = 10e-6  # seconds that a thread may wait each time that it is scheduled, even for an idle core
_MOST_STOLEN, _FEWEST_TICKS = 0.2, 3  # a share of the time that the cores wanted; steal is counted in ticks of 10 ms
_THROTTLED = re.compile(rb"^throttled_(time|usec) (\d+)", re.MULTILINE)  # cgroup v1 in ns, v2 in µs


class Loss(NamedTuple):
    seconds: float = 0.0
    cause: str = ""


class Monitor:
    """Watches the counters for one measurement. Make it before the code first runs, and `begin` once it has.

    `threads` is how many the device is said to have. With None the work is on a GPU, and only this thread matters.
    """

    def __init__(self, threads: int | None) -> None:
        self._threads = threads
        self._idle = dict(self._schedstats())
        self._queues: dict[int, int] = {}  # an open file for each thread that works
        self._quotas: list[int] = []
        self._waits: dict[int, float] = {}
        self._throttled, self._steal = 0.0, (0, 0)
        self._cores: set[int] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in (*self._queues.values(), *self._quotas):
            os.close(file)

    def begin(self) -> None:
        """Threads that have slept since the monitor was made are left out: a large host has hundreds."""
        own, now = threading.get_native_id(), dict(self._schedstats())
        for thread, counters in now.items():
            with contextlib.suppress(OSError):  # it has ended, or we are out of file descriptors
                self._cores |= os.sched_getaffinity(thread)
                if thread == own or counters != self._idle.get(thread) or self._running(thread):
                    self._queues[thread] = os.open(PROC / f"self/task/{thread}/schedstat", os.O_RDONLY)
        if now:
            self._cores.update(affinity.openmp_places())
        for folder, _ in host.cgroup_folders("cpu", CGROUPS, PROC / "self/cgroup"):
            with contextlib.suppress(OSError):
                if re.search(rb"^nr_periods [1-9]", (folder / "cpu.stat").read_bytes(), re.MULTILINE):
                    self._quotas.append(os.open(folder / "cpu.stat", os.O_RDONLY))
        self.stolen()
        self.lost()

    def lost(self) -> Loss:
        """The longest that any thread was kept from running since the last call. It takes 2 µs for each thread."""
        waited = 0.0
        for thread, file in self._queues.items():
            try:
                _, delay, slices = os.pread(file, 128, 0).split()
            except (OSError, ValueError):  # the thread has ended
                continue
            total = int(delay) / 1e9 - int(slices) * _WAKE_UP
            waited = max(waited, total - self._waits.get(thread, total))
            self._waits[thread] = total
        before, self._throttled = self._throttled, sum(map(_throttled_seconds, self._quotas))
        throttled = self._throttled - before
        return Loss(max(waited, throttled), THROTTLED if throttled > 0 else WAITED)

    def stolen(self) -> bool:
        """Whether much of our cores' time was stolen since the last call. The counter is too coarse for one sample."""
        stolen = wanted = 0
        with contextlib.suppress(OSError, ValueError):
            for core, line in re.findall(rb"^cpu(\d+) (.*)", (PROC / "stat").read_bytes(), re.MULTILINE):
                if int(core) in self._cores:
                    user, nice, system, _, _, irq, softirq, steal = map(int, line.split()[:8])
                    stolen, wanted = stolen + steal, wanted + user + nice + system + irq + softirq + steal
        before, self._steal = self._steal, (stolen, wanted)
        return stolen - before[0] >= max(_MOST_STOLEN * (wanted - before[1]), _FEWEST_TICKS)

    def crowded(self) -> str:
        """Returns a message if the threads have fewer cores than they need, which retrying cannot fix."""
        cores = len(self._cores)
        if self._threads is None or not 0 < cores < self._threads:
            return ""
        return f"{self._threads} threads were held on {cores} core{'s' * (cores > 1)}"

    def _schedstats(self) -> Iterator[tuple[int, bytes]]:
        with contextlib.suppress(OSError):
            tasks = f"{PROC}/self/task"
            for name in os.listdir(tasks) if self._threads else [str(threading.get_native_id())]:
                with contextlib.suppress(OSError), open(f"{tasks}/{name}/schedstat", "rb", buffering=0) as file:
                    yield int(name), file.read()

    def _running(self, thread: int) -> bool:
        """A thread's counters stand still while it waits, and between the ticks of one that spins."""
        return (PROC / f"self/task/{thread}/stat").read_bytes().rpartition(b") ")[2].startswith(b"R")


def _throttled_seconds(file: int) -> float:
    try:
        found = _THROTTLED.search(os.pread(file, 1024, 0))
    except OSError:  # the group has been removed
        return 0.0
    return int(found[2]) / (1e9 if found[1] == b"time" else 1e6) if found else 0.0
