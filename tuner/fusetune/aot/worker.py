"""A worker that compiles the next configs on spare cores while its GPU measures."""

import contextlib
import time
from collections.abc import Iterable
from concurrent.futures import CancelledError, Future, wait
from functools import cached_property
from typing import Any

from fusetune.aot.compiling import Compilers, affordable_workers
from fusetune.measure.worker.client import TIMEOUT, Worker
from fusetune.measure.worker.messages import UNKNOWN, Compiled, CompileRequest, MeasureRequest
from fusetune_core.errors import FusetuneError
from fusetune_core.records import Trial
from fusetune_core.types import TORCH, Config, Problem

MAX_COMPILERS = 4  # for each device


class PrecompilingWorker(Worker):
    def __init__(self, device: str, *, force: bool = False, timeout: float = TIMEOUT) -> None:
        super().__init__(device, force=force, timeout=timeout)
        self._compilers: Compilers | None = None
        self._ahead: dict[CompileRequest, Future[Any]] = {}

    def abort(self) -> None:
        super().abort()
        if self._compilers is not None:
            self._compilers.close()

    @cached_property
    def lookahead(self) -> int:
        """How many configs beyond the next are worth naming to `compile_ahead`: none while the CPU is being timed."""
        if self.device.kind != "cuda":
            return 0
        return max(min(affordable_workers() // self._identity.neighbours - 1, MAX_COMPILERS), 0)

    def compile_ahead(self, ref: str, problem: Problem, configs: Iterable[Config]) -> None:
        """Starts filling Triton's cache, and returns at once. `compiled` says how that went."""
        if not self.lookahead or self._closed:
            return
        self._compilers = self._compilers or Compilers(self.lookahead, self._timeout)
        self._ahead = {request: future for request, future in self._ahead.items() if request.problem == problem}
        for config in configs:
            request = CompileRequest(ref, problem, config, self.device.arch)
            if config.implementation != TORCH and request not in self._ahead:
                with contextlib.suppress(RuntimeError):  # another thread has just called `abort`
                    self._ahead[request] = self._compilers.start(request)

    def compiled(self, ref: str, problem: Problem, config: Config, deadline: float | None) -> Compiled | None:
        """Waits for the compiler's report on a config that was named to `compile_ahead`. None if there is none."""
        request = CompileRequest(ref, problem, config, self.device.arch)
        future = self._ahead.get(request)
        if future is None or self._compilers is None:
            return None
        try:
            _, report = future.result(None if deadline is None else max(deadline - time.monotonic(), 0))
            if report.status == "ok":  # its binaries are in the cache now, and only need reading
                [(_, report)] = self._compilers.build([request])
        except (TimeoutError, CancelledError, RuntimeError, FusetuneError):  # its trial will judge it
            return None
        return None if report.status == UNKNOWN else report

    def _measure(self, method: str, request: MeasureRequest) -> list[Trial]:
        """Waits for the compilers that have begun on these configs, so that none is compiled twice."""
        keys = (CompileRequest(request.ref, request.problem, config, self.device.arch) for config in request.configs)
        begun = [future for key in keys if (future := self._ahead.get(key)) and not future.cancel()]
        wait(begun, None if request.deadline is None else max(request.deadline - time.monotonic(), 0))
        return super()._measure(method, request)
