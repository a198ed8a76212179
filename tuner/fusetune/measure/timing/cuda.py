"""The device interface for a GPU: NVIDIA's, or AMD's through `torch.cuda`."""

import statistics
import time
import weakref
from collections import deque
from typing import Any

import torch

from fusetune.measure import nvml
from fusetune.measure.check.workload import Checked, Workload
from fusetune.measure.failures import explain
from fusetune.measure.timing.graphs import GraphTimer, waits_for_device
from fusetune.measure.timing.timers import ClockTimer, Timer
from fusetune.measure.worker.messages import Identity
from fusetune_core.errors import FusetuneError, InputError
from fusetune_kernels.runtime.devices import describe_device

DIP = 0.9  # of the recent clock
RETRIES = 3  # for each sample
_LINGER = 2.0  # seconds for which the driver may still list a process that has just ended


class Cuda:
    """`ours` are the processes that may already be using the card; None lets any."""

    def __init__(self, device: torch.device, ours: set[int] | None) -> None:
        count = torch.cuda.device_count()
        if device.index >= count:
            raise InputError(f"there is no {device}: torch sees {count} GPU{'s' * (count != 1)}. See `tune doctor`")
        card = torch.cuda.get_device_properties(device)
        self._card = nvml.Card(str(card.uuid))
        if ours is not None:  # before we have a context: in a container we could not tell our own process id
            self._require_idle(device, ours)
        torch.cuda.set_device(device)
        # One stream for everything. The default one cannot be captured, and cuBLAS keeps a workspace for each.
        self._stream = torch.cuda.Stream(device)
        torch.cuda.set_stream(self._stream)
        driver = nvml.driver()
        self.device, self.cache_bytes = device, card.L2_cache_size
        self.identity = Identity(describe_device(device), driver.version if driver else "", str(card.uuid), count)
        # Destroying a graph frees its stream's cuBLAS workspace, which the other graphs still write to. So the graphs
        # are owned here, and go together once no timer is left to replay one.
        self._graphs: list[Any] = []
        self._timers: weakref.WeakSet[GraphTimer] = weakref.WeakSet()
        self._triton_works = False

    def _require_idle(self, device: torch.device, ours: set[int]) -> None:
        patience = time.monotonic() + _LINGER
        while others := self._card.processes() - ours:
            if time.monotonic() > patience:
                raise FusetuneError(
                    f"{device} is in use by process {', '.join(map(str, sorted(others)))}, which would spoil the "
                    "timings. Choose other GPUs with CUDA_VISIBLE_DEVICES, or measure anyway with --force"
                )
            time.sleep(0.1)

    def require(self, compiler: str | None) -> None:
        if compiler == "triton" and not self._triton_works:
            try:
                from fusetune.measure.probe import launch_probe

                launch_probe(self.device)
            except Exception as error:
                raise FusetuneError(
                    f"Triton cannot run even a trivial kernel on {self.device}: {explain(error)}\n"
                    "`tune doctor` says how to fix it"
                ) from None
            self._triton_works = True

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def free_memory(self) -> int:
        self.release()
        return torch.cuda.mem_get_info(self.device)[0]

    def release(self) -> None:
        self._drop_unused_graphs()
        torch.cuda.empty_cache()

    def _drop_unused_graphs(self) -> None:
        if not self._timers:
            self._graphs.clear()

    def healthy(self) -> bool:
        """An illegal address or a failed assertion is sticky: every later call in the process fails too."""
        try:
            self.synchronize()
            return torch.ones(1, device=self.device).item() == 1
        except RuntimeError:
            return False

    def timer(self, workload: Workload, checked: Checked, graph: bool) -> Timer:
        self._drop_unused_graphs()  # before the next call, which then makes a workspace outside any capture
        if graph and not waits_for_device(workload, checked):
            # A round's graphs share their memory. A pool must not be named once its last graph is gone.
            pool = self._graphs[0].pool() if self._graphs else None
            self._graphs.append(torch.cuda.CUDAGraph())
            timer = GraphTimer(workload, checked, self._graphs[-1], self._stream, pool)
            if timer.faithful:
                self._timers.add(timer)
                return Steady(timer, self._card)
        return Steady(ClockTimer(workload, checked), self._card)


class Steady:
    """Takes a sample again if the clock dipped below where it has been for this config.

    The card's top clock is not the measure: a heavy kernel runs power-capped in a job too.
    """

    def __init__(self, timer: Timer, card: nvml.Card) -> None:
        self._timer, self._card, self.notes = timer, card, timer.notes
        self._recent: deque[int] = deque(maxlen=9)
        if clocks := card.clocks():
            self._recent.append(clocks.mhz)

    def sample(self) -> float:
        for retries_left in range(RETRIES, -1, -1):
            seconds = self._timer.sample()
            if (clocks := self._card.clocks()) is None:
                break
            dipped = bool(self._recent) and clocks.mhz < DIP * statistics.median_high(self._recent)
            self._recent.append(clocks.mhz)
            self.notes["clock_mhz"] = statistics.median_high(self._recent)
            for name, seen in (("power_capped", clocks.power_capped), ("hot", clocks.hot)):
                if seen:
                    self.notes[name] = True
            if not dipped:
                break
            tally = "dropped_samples" if retries_left else "dipped_samples"
            self.notes[tally] = int(self.notes.get(tally, 0)) + 1
            self.notes["dip_mhz"] = min(clocks.mhz, int(self.notes.get("dip_mhz", clocks.mhz)))
        return seconds
