"""Sweeps on this machine's devices."""

import contextlib
import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from typing import TypeVar

from fusetune.aot.worker import PrecompilingWorker
from fusetune.measure import OutOfTime, visible_devices
from fusetune.measure.worker.client import TIMEOUT
from fusetune.plan import Job
from fusetune.plan.grids import locate
from fusetune.store import open_store
from fusetune.sweep.outcomes import Report, Settings, Silent, Watcher
from fusetune.sweep.sweep import Sweep
from fusetune.sweep.workers import AnyWorker
from fusetune_core.errors import FusetuneError, FusetuneWarning
from fusetune_core.types import Problem

M = TypeVar("M", bound=AnyWorker)


def tune_problems(
    problems: Iterable[tuple[str, Problem]],
    db: str | os.PathLike[str],
    settings: Settings | None = None,
    *,
    devices: Sequence[str] = (),
    force: bool = False,
) -> Report:
    """Tunes each (kernel's name or FILE.py:NAME, problem) into a database, as `tune run` does.

    It prints nothing, and gives one FusetuneWarning if the machine was busy.
    """
    jobs = [Job(locate(reference).reference, problem) for reference, problem in dict.fromkeys(problems)]
    settings, watcher = settings or Settings(), Silent()
    with local_workers(devices, force, TIMEOUT, watcher) as workers, open_store(db, create=True) as store:
        report = Sweep(jobs, workers, store, settings, watcher).run()
    if report.interrupted:
        raise KeyboardInterrupt
    if report.error is not None:
        raise report.error
    if report.warning:
        warnings.warn(report.warning, FusetuneWarning, stacklevel=2)
    return report


def local_workers(
    devices: Sequence[str], force: bool, timeout: float, watcher: Watcher, deadline: float = math.inf
) -> AbstractContextManager[list[PrecompilingWorker]]:
    """The devices named, or every visible one that is free."""
    workers = {
        worker.name: worker
        for worker in (PrecompilingWorker(name, force=force, timeout=timeout) for name in devices or visible_devices())
    }
    return opened(list(workers.values()), None if devices else watcher.note, deadline)


@contextlib.contextmanager
def opened(workers: Sequence[M], on_failure: Callable[[str], None] | None, deadline: float) -> Iterator[list[M]]:
    """Starts all the workers at once, and ends them afterwards. With `on_failure`, one that fails is left out."""
    with ThreadPoolExecutor(len(workers)) as pool, contextlib.ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.abort)
        starts = [pool.submit(getattr, worker, "device") for worker in workers]
        wait(starts, None if deadline == math.inf else max(deadline - time.monotonic(), 0))
        late = OutOfTime("the budget ran out before its worker had started")
        errors = [start.exception() if start.done() else late for start in starts]
        ready = [worker for worker, error in zip(workers, errors, strict=True) if error is None]
        for worker, error in zip(workers, errors, strict=True):
            if error is not None:
                if not ready or on_failure is None or not isinstance(error, FusetuneError):
                    raise error
                worker.abort()
                on_failure(f"Going on without {worker.name}: {error}")
        yield ready
