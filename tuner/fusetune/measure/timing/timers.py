"""The device and timer interfaces, and their CPU implementations. `cuda.py` has the GPU's."""

import itertools
import math
import time
from typing import Protocol

import torch

from fusetune.measure import heap, host
from fusetune.measure.check.workload import Checked, Workload
from fusetune.measure.worker.messages import Identity
from fusetune_core.types import Scalar
from fusetune_kernels.runtime.devices import describe_device

SAMPLE = 0.0005  # seconds; shorter calls are repeated to fill a sample
MAX_CALLS = 1024  # in a sample


class Timer(Protocol):
    notes: dict[str, Scalar]

    def sample(self) -> float:
        """Seconds a call."""


class Hardware(Protocol):
    device: torch.device
    identity: Identity
    cache_bytes: int

    def require(self, compiler: str | None) -> None:
        """Raises FusetuneError if this compiler cannot work here, which would otherwise be blamed on every config."""

    def synchronize(self) -> None: ...

    def free_memory(self) -> int: ...

    def release(self) -> None:
        """Gives back the memory of tensors that are gone."""

    def healthy(self) -> bool:
        """Whether the device still works in this process, after an error."""

    def timer(self, workload: Workload, checked: Checked, graph: bool) -> Timer: ...


def host_threads(hardware: Hardware) -> int | None:
    """The threads that do the device's work, or None if the host only launches it."""
    return hardware.identity.device.units if hardware.device.type == "cpu" else None


class ClockTimer:
    """Times calls on the host's clock, each on the next copy of the inputs. Outputs are allocated and freed inside."""

    def __init__(self, workload: Workload, checked: Checked) -> None:
        self._workload, self._launch = workload, checked.launch
        self._large = workload.expected.largest_bytes >= heap.FRESH
        self._most = len(workload.copies) if workload.kernel.mutates else MAX_CALLS
        self._calls, self._short = 1, False
        self.notes: dict[str, Scalar] = {"timer": "clock", "calls": 1}
        if checked.seconds < 20 * SAMPLE and not self._large:
            self._fit(min(self._time(1) for _ in range(3)))

    def _fit(self, seconds: float) -> None:
        self._calls, self._short = min(math.ceil(SAMPLE / seconds), self._most), seconds < 2 * SAMPLE
        self.notes["calls"] = self._calls

    def sample(self) -> float:
        if self._large:
            heap.forget()
            return self._time(1)
        if self._short:
            self._time(1)  # the code, and the threads, have gone cold while another config ran
        seconds = self._time(self._calls)
        if seconds * self._calls < SAMPLE / 3 and (self._calls < self._most or not self._short):
            self._fit(seconds)  # the first calls were disturbed, and so few would be timed cold
            return self.sample()
        return seconds

    def _time(self, calls: int) -> float:
        workload, launch = self._workload, self._launch
        copies = list(itertools.islice(workload.turns, calls))
        turns = [copy.args for copy in copies]
        workload.synchronize()
        started = time.perf_counter_ns()
        for args in turns:
            launch(*args)
        workload.synchronize()
        elapsed = time.perf_counter_ns() - started
        if workload.kernel.mutates:
            for copy in copies:
                copy.refresh()
        return max(elapsed, 1) / 1e9 / calls


class Cpu:
    def __init__(self) -> None:
        heap.settle()
        self.device = torch.device("cpu")
        self.identity = Identity(describe_device(self.device))
        self.cache_bytes = host.cache_bytes()

    def require(self, compiler: str | None) -> None:
        """Numba brings its own code generator."""

    def synchronize(self) -> None:
        """A call on the CPU has finished when it returns."""

    def free_memory(self) -> int:
        return host.free_memory()

    def release(self) -> None:
        heap.forget()

    def healthy(self) -> bool:
        return True

    def timer(self, workload: Workload, checked: Checked, graph: bool) -> Timer:
        return ClockTimer(workload, checked)
