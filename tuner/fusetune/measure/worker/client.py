"""The caller's side of a worker: sends requests to one device's process, and restarts it after a crash."""

import math
import os
import re
import socket
import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from fusetune.measure import host
from fusetune.measure.failures import OutOfTime, ProblemError
from fusetune.measure.worker.auditing import Audited, AuditedProblem, audit
from fusetune.measure.worker.child import NOBODY
from fusetune.measure.worker.messages import NO_GRAPH, Identity, MeasureRequest
from fusetune.measure.worker.process import WorkerLost, WorkerProcess
from fusetune_core.errors import FusetuneError, InputError
from fusetune_core.records import AUTOTUNE_SECONDS, Round, Run, Study, Trial
from fusetune_core.shapes import RECORDED
from fusetune_core.types import AUTOTUNE, Config, Device, Problem

TIMEOUT = 60.0
GRACE = 0.3  # seconds past a deadline, for the last samples


def visible_devices() -> list[str]:
    """Every GPU that torch sees, or else the CPU."""
    import torch

    return [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]


def audit_device(name: str | None) -> tuple[str, bool]:
    """The device to audit on, and whether that means Triton's interpreter: it does on a CPU."""
    asked = os.environ.get("TRITON_INTERPRET", "").strip().lower() in ("1", "true", "on", "yes", "y")
    name = name or ("cpu" if asked else visible_devices()[0])
    return name, name.strip().lower() == "cpu"


def has_device(name: str) -> bool:
    return name == "cpu" or name in visible_devices()


class Worker:
    """Measures on one device: "cpu", "cuda" or "cuda:N". Use it in a `with` block.

    `force` accepts a GPU that another process is using. `timeout` is the seconds that one call may take, compilation
    included, on top of twenty times the reference's own time. Every `ref` is text for `find_kernel`, and every
    `deadline` is a `time.monotonic()`: sampling winds up before it, and what still runs after it raises OutOfTime.

    With `interpret` it runs Triton's interpreter, and can only audit.

    A config's fault becomes a trial's status. A problem whose inputs or reference fail raises ProblemError, and a fault
    of the machine raises FusetuneError.
    """

    _RUNNER = "fusetune.measure.worker.runner:Runner"

    def __init__(self, device: str, *, force: bool = False, timeout: float = TIMEOUT, interpret: bool = False) -> None:
        name = device.strip().lower()
        if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name):
            raise InputError(f"a device is cpu, cuda or cuda:N, not {device!r:.50}")
        if not timeout > 0:
            raise InputError(f"the timeout must be above 0 seconds, not {timeout}")
        self.name, self._force, self._timeout = "cuda:0" if name == "cuda" else name, force, timeout
        self._threads = sys.modules["torch"].get_num_threads() if "torch" in sys.modules else None
        self._process: WorkerProcess | None = None
        self._sources: dict[str, str] = {}
        self._variables = {"TRITON_INTERPRET": "1"} if interpret else {}
        self._audited: dict[tuple[str, Problem], AuditedProblem] = {}
        self._until = math.inf  # the deadline of the measurement in progress, for the audit that it needs
        self._closed = False
        self._no_graph: set[tuple[str, Problem, str]] = set()

    def __enter__(self) -> Self:
        try:
            _ = self.device
        except BaseException:
            self.abort()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()

    def abort(self) -> None:
        """Ends the process for good. Any thread may call it: a measurement in progress raises FusetuneError."""
        self._closed = True
        if self._process is not None:
            self._process.close()

    @property
    def device(self) -> Device:
        return self._identity.device

    def run(self, command: str = "") -> Run:
        """A new run on this device, with its measured peaks."""
        this = self._identity
        return Run(this.device, socket.gethostname(), command, this.driver, this.uuid, *self._peaks)

    def study(self, ref: str, problem: Problem) -> Study:
        study: Study = self._about(problem, "study", ref, problem)
        self._sources[ref] = study.environment.source
        return study

    def too_big(self, ref: str, problem: Problem) -> str | None:
        """Why the problem does not fit the device's free memory, or None if it does."""
        return self._about(problem, "too_big", ref, problem)

    def trial(
        self,
        ref: str,
        problem: Problem,
        config: Config,
        run_id: str,
        best: float | None = None,
        deadline: float | None = None,
    ) -> Trial:
        """Checks a config, then samples it until the interval is tight or it clearly loses to `best` seconds."""
        return self._audit_and_measure("trial", MeasureRequest(ref, problem, (config,), run_id, best, deadline))[0]

    def round(
        self,
        ref: str,
        problem: Problem,
        configs: Iterable[Config],
        run_id: str,
        incumbent: Config | None = None,
        deadline: float | None = None,
    ) -> Round:
        """Checks each config, then samples them all in turn, in shuffled order. Trials come in the order given."""
        request = MeasureRequest(ref, problem, tuple(dict.fromkeys(configs)), run_id, None, deadline)
        return Round(run_id, tuple(self._audit_and_measure("round", request)), incumbent)

    def audit(self, ref: str, problem: Problem) -> list[Audited]:
        """Has the configs of a library's kernel check each other, on each launch that was recorded for the problem."""
        return audit(lambda *args: self._call("audit", *args, until=self._until), ref, problem)

    def _audit_and_measure(self, method: str, request: MeasureRequest) -> list[Trial]:
        """A library's kernel has no reference, so it is audited first. Its default is whatever Triton picks."""
        if not request.ref.startswith(RECORDED):
            return self._measure(method, request)
        self._until = math.inf if request.deadline is None else request.deadline + GRACE
        if (key := (request.ref, request.problem)) not in self._audited:
            self._audited[key] = AuditedProblem(self.audit(*key))
        audited = self._audited[key]
        choice, seconds = audited.tritons_choice if Config(AUTOTUNE) in request.configs else (None, 0.0)
        configs = dict.fromkeys(choice if choice and each == Config(AUTOTUNE) else each for each in request.configs)
        faults = {config: fault for config in configs if (fault := audited.fault(config))}
        trials = {c: Trial(request.run_id, c, fault.status, message=fault.message) for c, fault in faults.items()}
        right = tuple(config for config in configs if config not in faults)
        for trial in self._measure(method, replace(request, configs=right, vote=audited.vote)):
            notes = {AUTOTUNE_SECONDS: float(f"{seconds:.3g}")} if trial.config == choice else {}
            trials[trial.config] = replace(trial, notes={**trial.notes, **notes})
        return [trials[config] for config in configs]

    def require(self, compiler: str) -> None:
        """Raises FusetuneError if this compiler cannot run a trivial kernel on the device."""
        try:
            self._call("require", compiler)
        except WorkerLost as lost:
            raise FusetuneError(f"{compiler} cannot run on {self.name}: {lost}") from None

    @cached_property
    def _identity(self) -> Identity:
        return self._start()

    @cached_property
    def _peaks(self) -> tuple[float | None, dict[str, float]]:
        try:
            return self._call("peaks")
        except WorkerLost:
            return None, {}

    def _start(self, until: float = math.inf) -> Identity:
        if self._closed:
            raise FusetuneError("measuring was stopped")
        # Only the first worker asks whether the GPU is free: the driver may still list the one that it replaces.
        ours = None if self._force or self._process is not None else (os.getpid(),)
        if self._process is not None:
            self._process.close()
        self._process = WorkerProcess(
            self._RUNNER,
            self.name,
            self._threads,
            self._timeout,
            ours,
            environment=self._variables,
            bound=self.name == "cpu",
        )
        try:
            if self._closed:
                self._process.close()
            return self._process.call("identity", until=until)
        except WorkerLost as lost:
            raise FusetuneError(f"cannot measure on {self.name}: {lost}\n`tune doctor` may say why") from None

    def _call(self, method: str, *args: Any, until: float = math.inf) -> Any:
        def keep_waiting() -> None:
            if self._closed:
                raise FusetuneError("measuring was stopped")
            if time.monotonic() > until:
                raise OutOfTime("the time ran out before the measurement began")

        keep_waiting()
        with host.exclusive(self._identity.uuid or "cpu", keep_waiting):
            if self._process is None or not self._process.alive:
                self._start(until)
            assert self._process is not None
            return self._process.call(method, *args, until=until)

    def _about(self, problem: Problem, method: str, *args: Any) -> Any:
        """A request that runs no config. It gets a second worker, in case an earlier config had damaged the first."""
        try:
            return self._call(method, *args)
        except WorkerLost:
            try:
                return self._call(method, *args)
            except WorkerLost as lost:
                raise ProblemError(f"cannot set up {problem}: {lost}") from None

    def _measure(self, method: str, request: MeasureRequest) -> list[Trial]:
        """Repeats the request, without each config that takes the worker down, until it comes back."""
        request = replace(request, source=self._sources.get(request.ref))
        done: dict[Config, Trial] = {}
        unexplained, until = 0, math.inf if request.deadline is None else request.deadline + GRACE
        while left := tuple(config for config in request.configs if config not in done):
            no_graph = frozenset(name for *where, name in self._no_graph if where == [request.ref, request.problem])
            try:
                trials = self._call(method, replace(request, configs=left, no_graph=no_graph), until=until)
                done.update((trial.config, trial) for trial in trials)
            except WorkerLost as lost:
                if lost.culprit == NOBODY:
                    if (unexplained := unexplained + 1) > 1:
                        raise ProblemError(f"cannot set up {request.problem}: {lost}") from None
                elif lost.failure.status == NO_GRAPH:
                    self._no_graph.add((request.ref, request.problem, left[lost.culprit].implementation))
                else:
                    config = left[lost.culprit]
                    done[config] = Trial(request.run_id, config, lost.failure.status, message=lost.failure.message)
        return [done[config] for config in request.configs]
