"""The interface that a sweep needs of a worker, and the run that records a worker's results."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol

from fusetune.store import Store, StoreError
from fusetune.sweep.outcomes import Settings
from fusetune.users import whoami
from fusetune_core.records import Round, Run, Study, Trial
from fusetune_core.types import Config, Device, Problem


class AnyWorker(Protocol):
    """A worker on this machine or on a Ray node."""

    @property
    def name(self) -> str: ...

    @property
    def device(self) -> Device: ...

    @property
    def lookahead(self) -> int: ...

    def run(self, command: str) -> Run: ...

    def study(self, ref: str, problem: Problem) -> Study: ...

    def too_big(self, ref: str, problem: Problem) -> str | None: ...

    def compile_ahead(self, ref: str, problem: Problem, configs: Iterable[Config]) -> None: ...

    def trial(
        self, ref: str, problem: Problem, config: Config, run_id: str, best: float | None, deadline: float | None
    ) -> Trial: ...

    def round(
        self,
        ref: str,
        problem: Problem,
        configs: Iterable[Config],
        run_id: str,
        incumbent: Config | None,
        deadline: float | None,
    ) -> Round: ...

    def abort(self) -> None: ...


class WorkerRun:
    """The run is recorded only when there is work for it, so a finished sweep writes nothing.

    `runs` holds the ids of the sweep's runs, and is shared by all its workers.
    """

    def __init__(self, worker: AnyWorker, store: Store, settings: Settings, runs: set[str]) -> None:
        self.worker, self._store, self._settings, self.runs = worker, store, settings, runs
        self._run: Run | None = None

    def add_study(self, study: Study) -> str:
        """Records that this run works on a study, and returns the run's id."""
        if self._run is None:
            run = self.worker.run(self._settings.command)
            run = replace(run, started=self._store.now(), user=whoami(), labels=self._settings.labels)
            self._store.add_run(run)
            self._run = run
            self.runs.add(run.id)
        self._store.add_study(self._run.id, study)
        return self._run.id

    def report(self, planned: int, done: int, ending: str = "") -> None:
        if self._run is not None:
            with contextlib.suppress(StoreError):  # progress is only for the dashboard
                self._store.set_progress(self._run.id, planned=planned, done=done, ending=ending)
