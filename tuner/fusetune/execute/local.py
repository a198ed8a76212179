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

from fusetune.execute.outcomes import Report, Settings, Silent, Watcher
from fusetune.execute.station import Measurer
from fusetune.execute.sweep import Sweep
from fusetune.measure import Bench, OutOfTime, visible_devices
from fusetune.measure.bench import TIMEOUT
from fusetune.plan import Job
from fusetune.plan.grids import locate
from fusetune.store import open_store
from fusetune_core.errors import FusetuneError, FusetuneWarning
from fusetune_core.types import Problem

M = TypeVar("M", bound=Measurer)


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
    with local_benches(devices, force, TIMEOUT, watcher) as benches, open_store(db, create=True) as store:
        report = Sweep(jobs, benches, store, settings, watcher).run()
    if report.interrupted:
        raise KeyboardInterrupt
    if report.error is not None:
        raise report.error
    if report.warning:
        warnings.warn(report.warning, FusetuneWarning, stacklevel=2)
    return report


def local_benches(
    devices: Sequence[str], force: bool, timeout: float, watcher: Watcher, deadline: float = math.inf
) -> AbstractContextManager[list[Bench]]:
    """The devices named, or every visible one that is free."""
    benches = {
        bench.name: bench
        for bench in (Bench(name, force=force, timeout=timeout) for name in devices or visible_devices())
    }
    return opened(list(benches.values()), None if devices else watcher.note, deadline)


@contextlib.contextmanager
def opened(benches: Sequence[M], excuse: Callable[[str], None] | None, deadline: float) -> Iterator[list[M]]:
    """Starts all the benches at once, and ends them afterwards. With `excuse`, those that fail are left out."""
    with ThreadPoolExecutor(len(benches)) as pool, contextlib.ExitStack() as stack:
        for bench in benches:
            stack.callback(bench.abort)
        starts = [pool.submit(getattr, bench, "device") for bench in benches]
        wait(starts, None if deadline == math.inf else max(deadline - time.monotonic(), 0))
        late = OutOfTime("the budget ran out before its worker had started")
        errors = [start.exception() if start.done() else late for start in starts]
        ready = [bench for bench, error in zip(benches, errors, strict=True) if error is None]
        for bench, error in zip(benches, errors, strict=True):
            if error is not None:
                if not ready or excuse is None or not isinstance(error, FusetuneError):
                    raise error
                bench.abort()
                excuse(f"Going on without {bench.name}: {error}")
        yield ready
