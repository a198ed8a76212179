"""Compiles Triton configs in parallel workers that never touch a GPU."""

import queue
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from typing import Any, Self

from fusetune.measure import host
from fusetune.measure.worker.messages import UNKNOWN, Compiled, CompileRequest
from fusetune.measure.worker.process import WorkerLost, WorkerProcess
from fusetune_core.errors import FusetuneError

_BUILDER = "fusetune.aot.builder:Builder"
_NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
_WORKER_BYTES = 1 << 30


def affordable_workers() -> int:
    return max(min(host.cores(), host.free_memory() // _WORKER_BYTES), 1)


class Compilers:
    """Up to `count` workers, each started when it is first needed."""

    def __init__(self, count: int, timeout: float) -> None:
        self._timeout, self._closed = timeout, False
        self._threads = ThreadPoolExecutor(count)
        self._workers: list[WorkerProcess | None] = [None] * count
        self._idle: queue.LifoQueue[int] = queue.LifoQueue()
        for slot in range(count):
            self._idle.put(slot)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        for worker in filter(None, self._workers):
            worker.close()
        self._threads.shutdown(cancel_futures=True)

    def start(self, request: CompileRequest) -> Future[tuple[CompileRequest, Compiled]]:
        """Fills the cache in the background, and reads nothing from the binaries."""
        return self._threads.submit(self._build, request, False)

    def build(self, requests: Iterable[CompileRequest]) -> Iterator[tuple[CompileRequest, Compiled]]:
        """Results as they come. Pieces are taken only as workers fall free."""
        running: set[Future[tuple[CompileRequest, Compiled]]] = set()
        for request in requests:
            if len(running) == len(self._workers):
                done, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in done)
            running.add(self._threads.submit(self._build, request, True))
        yield from (future.result() for future in as_completed(running))

    def probe(self, arch: str) -> str | None:
        """Why not even a trivial kernel compiles for `arch`, or None if it does."""
        try:
            return self._call("probe", arch)
        except WorkerLost as lost:
            return str(lost)

    def _build(self, request: CompileRequest, inspect: bool) -> tuple[CompileRequest, Compiled]:
        try:
            return request, self._call("build", request, inspect)
        except WorkerLost as lost:
            return request, Compiled(UNKNOWN, str(lost))

    def _call(self, method: str, *args: Any) -> Any:
        slot = self._idle.get()
        try:
            worker = self._workers[slot]
            if worker is None or not worker.alive:
                if worker is not None:
                    worker.close()
                worker = self._workers[slot] = WorkerProcess(_BUILDER, self._timeout, environment=_NO_GPU)
            if self._closed:
                worker.close()
                raise FusetuneError("compiling was stopped")
            return worker.call(method, *args)
        finally:
            self._idle.put(slot)
