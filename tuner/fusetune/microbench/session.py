"""Runs a benchmark point by point, and stores each as it ends."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from fusetune.measure import visible_devices
from fusetune.measure.functions.client import FunctionWorker
from fusetune.measure.worker.client import TIMEOUT
from fusetune.microbench.git import current_commit
from fusetune.microbench.result import Result
from fusetune.users import whoami
from fusetune_core.errors import InputError
from fusetune_core.records import Comparison, Run

NO_INPUTS = "no_inputs"  # the note on the trials of a point that could not be set up

Point = dict[str, Any]
Location = str | os.PathLike[str] | None


class Benchmark(Protocol):
    name: str
    axes: dict[str, list[Any]]
    needs_peaks: bool
    file: Path | None  # its repository gives the commit

    def replace_axes(self, flags: Mapping[str, Sequence[str]]) -> None: ...

    def points(self) -> list[Point]: ...

    def measure(self, worker: FunctionWorker, point: Point, run_id: str) -> Comparison: ...


class Session:
    force = False  # measure on a GPU that another process is using

    def run(self, benchmark: Benchmark, *, device: str | None, timeout: float | None, db: Location) -> Result:
        points, commit = benchmark.points(), current_commit(benchmark.file)
        device, timeout = visible_devices()[0] if device is None else device, TIMEOUT if timeout is None else timeout
        comparisons: list[Comparison] = []
        with contextlib.ExitStack() as stack:
            worker = stack.enter_context(FunctionWorker(str(device), force=self.force, timeout=timeout))
            run = (worker.run if benchmark.needs_peaks else worker.run_without_peaks)(f"bench {benchmark.name}")
            run = replace(run, user=whoami())
            keep = None if db is None else _keeper(stack, db, run, len(points))
            self.began(benchmark, run, len(points))
            for point in points:
                comparisons.append(replace(self.take(partial(benchmark.measure, worker, point, run.id)), commit=commit))
                if keep and NO_INPUTS not in comparisons[-1].trials[0].notes:
                    keep(comparisons[-1], len(comparisons))
        if all(NO_INPUTS in each.trials[0].notes for each in comparisons):
            raise InputError(comparisons[0].trials[0].message)
        return Result(benchmark.name, list(benchmark.axes), run, comparisons, points)

    def began(self, benchmark: Benchmark, run: Run, points: int) -> None:
        """The worker is ready."""

    def take(self, measure: Callable[[], Comparison]) -> Comparison:
        return measure()


def _keeper(stack: contextlib.ExitStack, db: Any, run: Run, planned: int) -> Callable[[Comparison, int], None]:
    from fusetune.store import Batch, StoreError, open_store  # SQLAlchemy is slow to import

    store = stack.enter_context(open_store(db, create=True))

    kept = 0

    def keep(comparison: Comparison, done: int) -> None:
        nonlocal kept
        store.ingest(Batch([run], comparisons=[comparison]))
        store.set_progress(run.id, planned=planned, done=done)
        kept = done

    @stack.push
    def end(_: object, error: BaseException | None, __: object) -> None:
        ending = "finished" if error is None else "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        if kept:
            with contextlib.suppress(StoreError):
                store.set_progress(run.id, planned=planned, done=kept if error else planned, ending=ending)

    return keep


CURRENT: ContextVar[Session | None] = ContextVar("session", default=None)  # set while `tune bench` runs a file
