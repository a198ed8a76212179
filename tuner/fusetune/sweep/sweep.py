"""Keeps every device busy with a plan's problems, one thread each, until they or the time run out."""

import math
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fusetune.measure import ProblemError
from fusetune.plan import Job
from fusetune.stats.chronology import SKEW_SECONDS, span
from fusetune.store import Filter, Store, StoreError
from fusetune.sweep.outcomes import Outcome, Report, Settings, Watcher
from fusetune.sweep.resume import backlog
from fusetune.sweep.scheduler import Scheduler, Task
from fusetune.sweep.tuning import Tuning
from fusetune.sweep.workers import AnyWorker, WorkerRun
from fusetune_core.errors import FusetuneError, InputError
from fusetune_core.records import Study
from fusetune_core.types import Device, Environment
from fusetune_kernels.registry import find_kernel

_GRACE = 0.3  # seconds past the deadline, for a round's last samples
_SETTLED = ("tuned", "skipped", "failed")


class Sweep:
    """Devices of one model share the jobs. Each other model does them all again, as its timings are its own."""

    def __init__(
        self, jobs: Sequence[Job], workers: Sequence[AnyWorker], store: Store, settings: Settings, watcher: Watcher
    ) -> None:
        self._store, self._settings, self._watcher = store, settings, watcher
        runs: set[str] = set()
        self._worker_runs = [WorkerRun(worker, store, settings, runs) for worker in workers]
        self._working = Counter(worker.device for worker in workers)
        self._jobs, self._planning = jobs, threading.Lock()
        self._schedulers: dict[Device, Scheduler] = {}
        self._kernels = {reference: find_kernel(reference) for reference in {job.reference for job in jobs}}
        self._outcomes = {(job, device): Outcome(job.problem, device) for device in self._working for job in jobs}
        self._environments: dict[tuple[str, Device], Environment] = {}
        self._settled, self._stopped, self._warning = 0, False, ""
        self._dropped: set[WorkerRun] = set()
        self._skew_noted = False
        self._error: Exception | None = None
        self._lock = threading.Lock()

    def run(self) -> Report:
        """Ctrl-C ends the measurements in progress, and the report covers what was stored."""
        ended = threading.Semaphore(0)
        threads = [threading.Thread(target=self._serve, args=(each, ended), daemon=True) for each in self._worker_runs]
        interrupted = False
        self._watcher.began(len(self._outcomes))
        try:
            for thread in threads:
                thread.start()
            for _ in threads:
                left = self._settings.deadline + _GRACE - time.monotonic()
                if not ended.acquire(timeout=None if left == math.inf else max(left, 0)):
                    self._stop()
        except KeyboardInterrupt:
            interrupted = True
            self._stop()
        for thread in threads:
            if thread.is_alive():
                thread.join()
        for run in self._worker_runs:
            run.report(len(self._outcomes), self._settled, self._ending(run, interrupted))
        return Report(list(self._outcomes.values()), interrupted, self._error, self._warning)

    def _ending(self, run: WorkerRun, interrupted: bool) -> str:
        if interrupted:
            return "interrupted"
        if self._error or run in self._dropped:
            return "failed"
        return "finished" if self._settled >= len(self._outcomes) else "out of budget"

    def _stop(self, error: Exception | None = None) -> None:
        with self._lock:
            if self._stopped:
                return
            self._stopped, self._error = True, error or self._error
        for scheduler in list(self._schedulers.values()):
            scheduler.close()
        for run in self._worker_runs:
            run.worker.abort()

    def _scheduler(self, worker: AnyWorker) -> Scheduler:
        """Returns the scheduler for the worker's model of device. The first call builds it from the database."""
        device = worker.device
        with self._planning:
            if device not in self._schedulers:
                left = backlog(self._jobs, self._kernels, worker, self._store, self._settings)
                deadline = self._settings.deadline
                scheduler = Scheduler(left.undecided, self._working[device], deadline, left.unfinished, left.finished)
                with self._lock:
                    self._schedulers[device] = scheduler
                    self._outcomes.update({(job, device): outcome for job, outcome in left.outcomes.items()})
                    self._settled += len(left.finished)
                    if self._stopped:
                        scheduler.close()
            return self._schedulers[device]

    def _serve(self, run: WorkerRun, ended: threading.Semaphore) -> None:
        try:
            scheduler = self._scheduler(run.worker)
            while task := scheduler.take():
                try:
                    outcome, round_seconds = self._run_task(run, task)
                except (StoreError, InputError):
                    raise
                except FusetuneError as error:
                    scheduler.abandon(task)
                    self._drop_worker(run, error)
                    return
                if outcome.state in _SETTLED:
                    scheduler.finish()
                else:
                    scheduler.postpone(task, round_seconds)
        except Exception as error:
            self._stop(error)
        finally:
            ended.release()

    def _run_task(self, run: WorkerRun, task: Task) -> tuple[Outcome, float]:
        job, tuning = task.job, None
        outcome = self._outcomes[job, run.worker.device]
        try:
            study, kernel = run.worker.study(job.reference, job.problem), self._kernels[job.reference]
            self._check_environment(run, study)
            tuning = Tuning(task, kernel, study, run, self._store, self._settings, self._watcher)
            try:
                tuning.work()
            finally:
                outcome = tuning.outcome()
                self._warn(tuning.noise)
                self._warn_of_skew(tuning.skew)
        except ProblemError as error:
            outcome = replace(outcome, state="failed", reason=str(error))
        finally:
            if tuning is not None or outcome.state == "failed":
                self._record(run, job, outcome, outcome.measured if tuning else 0)
        return outcome, tuning.round_seconds if tuning else 0.0

    def _record(self, run: WorkerRun, job: Job, outcome: Outcome, measured: int) -> None:
        with self._lock:
            before = self._outcomes[job, run.worker.device]
            self._outcomes[job, run.worker.device] = replace(outcome, measured=before.measured + measured)
            self._settled += (outcome.state in _SETTLED) - (before.state in _SETTLED)
        if not self._stopped:
            self._watcher.updated(outcome, self._settled, len(self._outcomes))
            if measured:
                run.report(len(self._outcomes), self._settled)

    def _warn(self, noise: str) -> None:
        with self._lock:
            if self._warning or not noise:
                return
            self._warning = (
                f"The machine is busy: {noise}. Rounds timed like this are marked noisy, and the next run repeats them."
            )
        self._watcher.note(self._warning)

    def _warn_of_skew(self, seconds: float) -> None:
        with self._lock:
            if self._skew_noted or seconds <= SKEW_SECONDS:
                return
            self._skew_noted = True
        self._watcher.note(
            f"Clock skew: a stored round is dated {span(seconds)} in the future, so its node's clock or this one is "
            "wrong. The rounds of this run still count as the later ones."
        )

    def _check_environment(self, run: WorkerRun, study: Study) -> None:
        """An export takes one environment for a kernel and a device: all nodes must have it, and it must be newest."""
        name, device, environment = study.problem.kernel, study.device, study.environment
        with self._lock:
            first = (name, device) not in self._environments
            agreed = self._environments.setdefault((name, device), environment)
        if environment != agreed:
            raise FusetuneError(f"its {name} is not the one that this sweep began with: {agreed.changes(environment)}")
        if first:
            rows = (row for row in self._store.catalog().find(Filter(name)) if row.stale)
            ours = (row.study for row in rows if (row.study.device, row.study.environment) == (device, environment))
            if (revived := next(ours, None)) is not None:
                run.add_study(revived)
                self._watcher.note(f"Results for {name} from {environment} are current again.")

    def _drop_worker(self, run: WorkerRun, error: FusetuneError) -> None:
        if self._stopped:
            return
        run.worker.abort()
        with self._lock:
            self._dropped.add(run)
            self._working[run.worker.device] -= 1
            if last := not self._working[run.worker.device]:
                self._error = FusetuneError(f"{run.worker.name}: {error}")
        if not last:
            self._watcher.note(f"Going on without {run.worker.name}: {error}")
