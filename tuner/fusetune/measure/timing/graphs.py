"""Times GPU work by replaying a CUDA graph between events, so that Python's time is not in it."""

import math
import time
from collections import deque
from typing import Any

import torch

from fusetune.measure.check.tensors import POISON, raw, storages
from fusetune.measure.check.workload import Checked, Workload
from fusetune.measure.failures import Failure, explain
from fusetune.measure.timing.timers import MAX_CALLS, SAMPLE
from fusetune.measure.worker.messages import NO_GRAPH
from fusetune_core.types import Scalar

_LONG = 0.005  # seconds; beside this, launching a graph and a cold start are nothing
_WARM_UP = 0.01  # seconds of replays, for an idle card to raise its clocks


def waits_for_device(workload: Workload, checked: Checked) -> bool:
    """Whether a call reads a value back. Capturing it would fail, and a failed capture costs the process."""
    copy = workload.copies[0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        checked.launch(*copy.args)
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
        copy.refresh()
    return False


class GraphTimer:
    """Captures into `graph` a call on each copy of the inputs. Use it only if it is `faithful`.

    Every config takes turns over all the copies, so that each finds the cache equally cold. Only a call so long that
    the cache cannot matter takes one.
    """

    def __init__(self, workload: Workload, checked: Checked, graph: Any, stream: Any, pool: Any) -> None:
        self._workload, self._graph = workload, graph
        self._copies = workload.copies[: None if checked.seconds < _LONG else 1]
        laps = 1 if workload.kernel.mutates else math.ceil(SAMPLE / (checked.seconds * len(self._copies)))
        turns = self._copies * min(laps, MAX_CALLS // len(self._copies))
        self._calls, self._brief = len(turns), False
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.notes: dict[str, Scalar] = {"timer": "graph", "calls": self._calls}
        # An output that is freed at once would be written to the same, cached, addresses by every call.
        results: deque[Any] = deque(maxlen=workload.output_copies)
        try:
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                for copy in turns:
                    results.append(checked.launch(*copy.args))
        except Exception as error:
            raise Failure(NO_GRAPH, explain(error), fatal=True) from None
        self.faithful = self._reproduces(results[-1])
        self._brief = self.faithful and checked.seconds < _LONG and self.sample() * self._calls < _LONG
        started = time.perf_counter()
        while self._brief and time.perf_counter() - started < _WARM_UP:
            self.sample()

    def _reproduces(self, result: Any) -> bool:
        """Work that was launched on another stream is not in the graph, which would then look absurdly fast."""
        workload, last = self._workload, self._copies[-1]
        workload.synchronize()
        self._refresh()
        given = storages(last.args)
        for key, tensor in storages(result).items():
            if key not in given:
                raw(tensor).fill_(POISON)
        self._graph.replay()
        workload.synchronize()
        right = workload.expected.objection(workload.outputs(result, last)) is None
        self._refresh()
        return right

    def _refresh(self) -> None:
        for copy in self._copies:
            copy.refresh()

    def sample(self) -> float:
        if self._brief:
            self._graph.replay()  # the device works on this while the host queues the rest, so it never waits between
        self._start.record()
        self._graph.replay()
        self._end.record()
        self._end.synchronize()
        milliseconds = self._start.elapsed_time(self._end)
        self._refresh()
        return max(milliseconds, 1e-6) / 1e3 / self._calls
