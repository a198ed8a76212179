"""What runs in a bench's worker: it holds one problem at a time, and checks and samples configs on it."""

import contextlib
import gc
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial

import torch

from fusetune.measure import peaks, stopping
from fusetune.measure.child import NOBODY, Progress
from fusetune.measure.contention import STOLEN, Monitor
from fusetune.measure.failures import Failure, ProblemError, classify, explain
from fusetune.measure.memory import memory_needed, surely_fits
from fusetune.measure.orders import Identity, Order
from fusetune.measure.retakes import Retakes
from fusetune.measure.timers import Cpu, Hardware, Timer, host_threads
from fusetune.measure.workload import Checked, Workload
from fusetune_core.errors import FusetuneError
from fusetune_core.records import NOISY, Study, Trial
from fusetune_core.types import Config, Problem, Scalar
from fusetune_kernels.registry import find_kernel

_kernel = cache(find_kernel)
_Done = Callable[[list[float], float, bool], bool]


@dataclass
class _Entrant:
    number: int
    config: Config
    checked: Checked | None = None
    timer: Timer | None = None
    samples: list[float] = field(default_factory=list)
    failure: Failure | None = None
    retaken: int = 0

    def result(self, run_id: str, noise: str) -> Trial:
        if self.failure is not None:
            repeatable = False if self.failure.status == "unrepeatable" else None
            return Trial(run_id, self.config, self.failure.status, (), self.failure.message, repeatable)
        assert self.checked is not None and self.timer is not None
        extra: dict[str, Scalar] = {"retaken_samples": self.retaken, NOISY: noise}
        notes = self.timer.notes | {name: value for name, value in extra.items() if value}
        facts = self.checked.repeatable, self.checked.workspace_bytes, notes
        return Trial(run_id, self.config, "ok", tuple(self.samples), "", *facts)


class Session:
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
            from fusetune.measure.cuda import Cuda

            self._hardware = Cuda(torch.device(device), None if ours is None else {*ours, os.getpid()})
        self._workload: Workload | None = None
        self._shuffler = random.Random(0)

    def identity(self) -> Identity:
        return self._hardware.identity

    def peaks(self) -> tuple[float | None, dict[str, float]]:
        self._unload()
        return peaks.copy_bandwidth(self._hardware), peaks.matmul_flops(self._hardware)

    def require(self, compiler: str) -> None:
        self._hardware.require(compiler)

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

    def trial(self, order: Order) -> list[Trial]:
        def done(samples: list[float], spent: float, late: bool) -> bool:
            return stopping.trial_done(samples, order.best, spent, late)

        return self._measure(order, done, stopping.TRIAL_RETAKES)

    def round(self, order: Order) -> list[Trial]:
        def done(samples: list[float], spent: float, late: bool) -> bool:
            return stopping.round_done(len(samples), spent, late)

        return self._measure(order, done, stopping.ROUND_RETAKES)

    def _measure(self, order: Order, done: _Done, spare: float) -> list[Trial]:
        if order.source not in (None, _kernel(order.ref).environment(self._hardware.identity.device).source):
            raise ProblemError(f"{order.ref} was edited during the sweep, and a new worker has loaded the new code")
        workload = self._load(order.ref, order.problem)
        for each in workload.kernel.implementations:
            if any(config.implementation == each.name for config in order.configs):
                self._hardware.require(each.compiler)
        entrants = [_Entrant(number, config) for number, config in enumerate(order.configs)]
        with Monitor(host_threads(self._hardware)) as monitor:
            self._prepare(entrants, workload, order)
            monitor.begin()
            for _ in range(2):  # steal time cannot be laid at one sample's door, so they are all taken again
                began, retakes = time.monotonic(), Retakes(monitor, spare, order.deadline)
                self._sample(entrants, workload, retakes, done, order.deadline)
                stolen = retakes.on_host and monitor.stolen()
                noise = retakes.noise() or STOLEN * stolen
                if noise != STOLEN or (order.deadline is not None and 2 * time.monotonic() - began >= order.deadline):
                    break
        self._progress.announce(NOBODY)
        if len(entrants) > 1:  # nobody can be blamed for damage, and the next trial must not be
            workload.repair()
        elif entrants[0].failure is None:
            with self._blaming(entrants[0], workload):
                workload.require_intact()
        return [entrant.result(order.run_id, noise) for entrant in entrants]

    def _prepare(self, entrants: list[_Entrant], workload: Workload, order: Order) -> None:
        for entrant in entrants:
            with self._blaming(entrant, workload) as announce:
                entrant.checked = workload.check(entrant.config, announce)
        _refuse_interpreter()
        for entrant in entrants:
            if entrant.checked is not None:
                with self._blaming(entrant, workload):
                    graph = entrant.config.implementation not in order.no_graph
                    entrant.timer = self._hardware.timer(workload, entrant.checked, graph)

    def _sample(
        self, entrants: list[_Entrant], workload: Workload, retakes: Retakes, done: _Done, deadline: float | None
    ) -> None:
        for entrant in entrants:
            entrant.retaken += len(entrant.samples)
            entrant.samples.clear()
        started = before = time.monotonic()
        gc.disable()
        try:
            while running := [entrant for entrant in entrants if entrant.failure is None]:
                self._shuffler.shuffle(running)
                for entrant in running:
                    with self._blaming(entrant, workload) as announce:
                        assert entrant.timer is not None
                        seconds, retaken = retakes.sample(entrant.number, entrant.timer, announce)
                        entrant.samples.append(seconds)
                        entrant.retaken += retaken
                now = time.monotonic()
                late, before = deadline is not None and now + (now - before) >= deadline, now
                if all(done(each.samples, now - started, late) for each in running if each.failure is None):
                    break
        finally:
            gc.enable()

    @contextlib.contextmanager
    def _blaming(self, entrant: _Entrant, workload: Workload) -> Iterator[Callable[[], None]]:
        """Whatever goes wrong inside, or ends the process, is this config's fault."""
        announce = partial(self._progress.announce, entrant.number, self._timeout + 20 * workload.reference_seconds)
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
        entrant.failure, entrant.checked = failure, None
        self._hardware.release()
        workload.repair()

    def _holds(self, ref: str, problem: Problem) -> bool:
        held = self._workload
        return held is not None and held.kernel is _kernel(ref) and held.problem == problem

    def _load(self, ref: str, problem: Problem) -> Workload:
        if self._workload is None or not self._holds(ref, problem):
            self._unload()
            kernel, hardware = _kernel(ref), self._hardware
            with self._setting_up(problem):
                self._workload = Workload(kernel, problem, hardware.device, hardware.cache_bytes, hardware.synchronize)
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
