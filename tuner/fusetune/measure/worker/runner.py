"""Runs in the worker process: holds one problem at a time, and checks and times configs on it."""

import contextlib
import gc
import math
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import torch

from fusetune.measure.check.memory import memory_needed, surely_fits
from fusetune.measure.check.workload import Checked, Workload
from fusetune.measure.failures import Failure, ProblemError, classify, explain
from fusetune.measure.timing import peaks, warm
from fusetune.measure.timing.contention import STOLEN, Monitor
from fusetune.measure.timing.retakes import Retakes
from fusetune.measure.timing.timers import Cpu, Hardware, Timer, host_threads
from fusetune.measure.worker.audit_runner import AuditRunner
from fusetune.measure.worker.child import NOBODY, Progress
from fusetune.measure.worker.messages import AuditRequest, Identity, MeasureRequest, Vote
from fusetune.stats import stopping
from fusetune_core.errors import FusetuneError
from fusetune_core.records import NOISY, WARM, Study, Trial
from fusetune_core.types import Config, Problem, Scalar
from fusetune_kernels.registry import find_kernel

_kernel = cache(find_kernel)
_Done = Callable[[list[float], float, bool], bool]


@dataclass
class _Candidate:
    number: int
    config: Config
    checked: Checked | None = None
    timer: Timer | None = None
    samples: list[float] = field(default_factory=list)
    failure: Failure | None = None
    retaken: int = 0
    warm_us: float = 0.0

    def result(self, run_id: str, noise: str) -> Trial:
        if self.failure is not None:
            repeatable = False if self.failure.status == "unrepeatable" else None
            return Trial(run_id, self.config, self.failure.status, (), self.failure.message, repeatable)
        assert self.checked is not None and self.timer is not None
        extra: dict[str, Scalar] = {"retaken_samples": self.retaken, NOISY: noise, WARM: self.warm_us}
        notes = self.timer.notes | {name: value for name, value in extra.items() if value}
        facts = self.checked.repeatable, self.checked.workspace_bytes, notes
        return Trial(run_id, self.config, "ok", tuple(self.samples), "", *facts)


class Runner:
    """`ours` are the processes that may be on the GPU besides this one; None lets any be."""

    def __init__(
        self, progress: Progress, device: str, threads: int | None, timeout: float, ours: tuple[int, ...] | None
    ) -> None:
        if threads is not None and threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        self._progress, self._timeout = progress, timeout
        self._hardware: Hardware
        if device == "cpu":
            self._hardware = Cpu()
        else:
            from fusetune.measure.timing.cuda import Cuda

            self._hardware = Cuda(torch.device(device), None if ours is None else {*ours, os.getpid()})
        self._workload: Workload | None = None
        self._loaded = ""  # the workload's kernel
        self._shuffler = random.Random(0)

    def identity(self) -> Identity:
        return self._hardware.identity

    def peaks(self) -> tuple[float | None, dict[str, float]]:
        self._unload()
        return peaks.copy_bandwidth(self._hardware), peaks.matmul_flops(self._hardware)

    def require(self, compiler: str) -> None:
        self._hardware.require(compiler)

    def audit(self, method: str, *args: Any) -> Any:
        return getattr(self._auditor, method)(*args)

    @cached_property
    def _auditor(self) -> AuditRunner:
        return AuditRunner(self._progress, self._hardware, self._timeout, _kernel)

    def study(self, ref: str, problem: Problem) -> Study:
        kernel, device = _kernel(ref), self._hardware.identity.device
        with self._setting_up(problem):
            spaces = {
                name: {parameter: tuple(values) for parameter, values in space.parameters.items()}
                for name, space in kernel.spaces(problem, device).items()
            }
            work = int(kernel.bytes(problem)), int(kernel.flops(problem))
            default = kernel.default(problem, device)
            return Study(problem, device, kernel.environment(device), tuple(kernel.axes), spaces, default, *work)

    def too_big(self, ref: str, problem: Problem) -> str | None:
        if self._holds(ref, problem):
            return None
        with self._setting_up(problem):
            if surely_fits(_kernel(ref), problem, self._hardware.cache_bytes, self._hardware.free_memory()):
                return None
            needed = memory_needed(_kernel(ref), problem, self._hardware.cache_bytes)
        if needed > 0.9 * self._hardware.free_memory():
            self._unload()
        free = self._hardware.free_memory()
        if needed <= 0.9 * free:
            return None
        return (
            f"needs about {needed / 1e9:,.1f} GB with its reference and spare copies, and {free / 1e9:,.1f} GB is free"
        )

    def trial(self, request: MeasureRequest) -> list[Trial]:
        def done(samples: list[float], spent: float, late: bool) -> bool:
            return stopping.trial_done(samples, request.best, spent, late)

        return self._measure(request, done, stopping.TRIAL_RETAKES)

    def round(self, request: MeasureRequest) -> list[Trial]:
        def done(samples: list[float], spent: float, late: bool) -> bool:
            return stopping.round_done(len(samples), spent, late)

        return self._measure(request, done, stopping.ROUND_RETAKES)

    def _measure(self, request: MeasureRequest, done: _Done, spare: float) -> list[Trial]:
        if request.source not in (None, _kernel(request.ref).environment(self._hardware.identity.device).source):
            raise ProblemError(f"{request.ref} was edited during the sweep, and a new worker has loaded the new code")
        workload = self._load(request.ref, request.problem, request.vote)
        for each in workload.kernel.implementations:
            if any(config.implementation == each.name for config in request.configs):
                self._hardware.require(each.compiler)
        return self._time(workload, request, done, spare)

    def _time(self, workload: Workload, request: MeasureRequest, done: _Done, spare: float) -> list[Trial]:
        candidates = [_Candidate(number, config) for number, config in enumerate(request.configs)]
        with Monitor(host_threads(self._hardware)) as monitor:
            self._prepare(candidates, workload, request)
            monitor.begin()
            for _ in range(2):  # steal time cannot be traced to one sample, so all are taken again
                began, retakes = time.monotonic(), Retakes(monitor, spare, request.deadline)
                self._sample(candidates, workload, retakes, done, request.deadline)
                stolen = retakes.on_host and monitor.stolen()
                noise = retakes.noise() or STOLEN * stolen
                if noise != STOLEN or (
                    request.deadline is not None and 2 * time.monotonic() - began >= request.deadline
                ):
                    break
        if not noise:
            self._sample_warm(candidates, workload, request)
        self._progress.announce(NOBODY)
        if len(candidates) > 1:  # nobody can be blamed for damage, and the next trial must not be
            workload.repair()
        elif candidates[0].failure is None:
            with self._blaming(candidates[0], workload):
                workload.require_intact()
        return [candidate.result(request.run_id, noise) for candidate in candidates]

    def _prepare(self, candidates: list[_Candidate], workload: Workload, request: MeasureRequest) -> None:
        for candidate in candidates:
            with self._blaming(candidate, workload) as announce:
                candidate.checked = workload.check(candidate.config, announce)
        _refuse_interpreter()
        for candidate in candidates:
            if candidate.checked is not None:
                with self._blaming(candidate, workload):
                    graph = self._wants_graph(candidate, workload, request)
                    candidate.timer = self._hardware.timer(workload, candidate.checked, graph)

    def _wants_graph(self, candidate: _Candidate, workload: Workload, request: MeasureRequest) -> bool:
        return candidate.config.implementation not in request.no_graph

    def _sample(
        self, candidates: list[_Candidate], workload: Workload, retakes: Retakes, done: _Done, deadline: float | None
    ) -> None:
        for candidate in candidates:
            candidate.retaken += len(candidate.samples)
            candidate.samples.clear()
        started = before = time.monotonic()
        gc.disable()
        try:
            while running := [candidate for candidate in candidates if candidate.failure is None]:
                self._shuffler.shuffle(running)
                for candidate in running:
                    with self._blaming(candidate, workload) as announce:
                        assert candidate.timer is not None
                        seconds, retaken = retakes.sample(candidate.number, candidate.timer, announce)
                        candidate.samples.append(seconds)
                        candidate.retaken += retaken
                now = time.monotonic()
                late, before = deadline is not None and now + (now - before) >= deadline, now
                if all(done(each.samples, now - started, late) for each in running if each.failure is None):
                    break
        finally:
            gc.enable()

    def _sample_warm(self, candidates: list[_Candidate], workload: Workload, request: MeasureRequest) -> None:
        """Times a round's default, which comes first, and its closest challengers again, as a model would call them."""
        default, *others = candidates
        if default.failure is not None or not warm.fits_in_cache(workload, self._hardware.cache_bytes):
            return
        cold = {each.number: statistics.median(each.samples) for each in candidates if each.failure is None}
        close = [each for each in others if cold.get(each.number, math.inf) <= stopping.WARM_REACH * cold[0]]
        chosen = [default, *sorted(close, key=lambda each: cold[each.number])[: stopping.WARM_CHALLENGERS]]
        timers: dict[int, Timer] = {}
        for each in chosen if close else ():
            with self._blaming(each, workload):
                assert each.checked is not None
                chain = warm.between_producer_and_consumer(workload, each.checked)
                timers[each.number] = self._hardware.timer(workload, chain, self._wants_graph(each, workload, request))
        samples: dict[int, list[float]] = {number: [] for number in timers}
        started, done = time.monotonic(), not timers
        while not done and default.failure is None:
            for each in self._shuffler.sample(chosen, len(chosen)):
                if each.failure is None:
                    with self._blaming(each, workload):
                        timers[each.number].sample()  # the caches are now as this config leaves them
                        samples[each.number].append(timers[each.number].sample())
            now = time.monotonic()
            done = stopping.warm_done(len(samples[0]), now - started, now >= (request.deadline or math.inf))
        for each in chosen if timers and default.failure is None else ():
            if each.failure is None:  # differences within a turn cancel the machine's drift
                extra = statistics.median(a - b for a, b in zip(samples[each.number], samples[0], strict=True))
                each.warm_us = float(f"{1e6 * (statistics.median(samples[0]) + extra):.5g}")

    @contextlib.contextmanager
    def _blaming(self, candidate: _Candidate, workload: Workload) -> Iterator[Callable[[], None]]:
        """Whatever goes wrong inside, or ends the process, is this config's fault."""
        announce = partial(self._progress.announce, candidate.number, self._timeout + 20 * workload.reference_seconds)
        announce()
        try:
            yield announce
            return
        except Exception as error:
            failure = classify(error)
            failure = Failure(failure.status, failure.message, failure.fatal)  # without the frames, which hold tensors
        if failure.fatal or not self._hardware.healthy():
            raise failure
        # Its timer lives until the round ends: destroying a CUDA graph frees a workspace that the others still use.
        candidate.failure, candidate.checked = failure, None
        self._hardware.release()
        workload.repair()

    def _holds(self, ref: str, problem: Problem) -> bool:
        held = self._workload
        return held is not None and self._loaded == ref and held.problem == problem

    def _load(self, ref: str, problem: Problem, vote: Vote | None = None) -> Workload:
        if self._workload is None or not self._holds(ref, problem):
            self._unload()
            kernel, hardware, agreed = _kernel(ref), self._hardware, None
            with self._setting_up(problem):
                if vote is not None:
                    kernel = replace(kernel, mutates=tuple(vote.rules))
                    agreed = self._auditor.agreed(AuditRequest(ref, problem, 0), vote)
                where = hardware.device, hardware.cache_bytes, hardware.synchronize
                self._workload, self._loaded = Workload(kernel, problem, *where, agreed), ref
        return self._workload

    def _unload(self) -> None:
        self._workload = None
        self._hardware.release()

    @contextlib.contextmanager
    def _setting_up(self, problem: Problem) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._hardware.healthy():
                raise
            why = str(error) if isinstance(error, FusetuneError) else explain(error)
            raise ProblemError(f"cannot set up {problem}: {why}") from None


def _refuse_interpreter() -> None:
    """The variable is removed before a worker starts, but a kernel's own file can turn the interpreter on again."""
    triton = sys.modules.get("triton")
    if triton is not None and triton.knobs.runtime.interpret:
        raise ProblemError("the kernel turns on Triton's interpreter, whose times say nothing about any device")
