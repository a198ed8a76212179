"""Runs one task: searches a problem's configs, then times the finalists again in a round."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Protocol, runtime_checkable

from fusetune.measure import OutOfTime
from fusetune.measure.worker.messages import Compiled
from fusetune.search import Search
from fusetune.select import decide
from fusetune.stats.chronology import following
from fusetune.store import Store
from fusetune.sweep.outcomes import Outcome, Settings, State, Watcher
from fusetune.sweep.scheduler import Task
from fusetune.sweep.state import StudyState
from fusetune.sweep.warmstart import WarmStart
from fusetune.sweep.workers import WorkerRun
from fusetune_core.records import AUTOTUNE_SECONDS, Study
from fusetune_core.space import Space
from fusetune_core.types import TORCH, Config, Problem
from fusetune_kernels.kernel import Kernel

BRIEF = 3  # trials in a brief task: the default, and the best guesses from other problems
RECOVERY = 5  # a problem with stale results needs one trial in this many
_LOOKAHEAD = 3  # configs chosen early so that they can compile meanwhile; each is chosen on less evidence
_DEFERRALS = 2  # for each trial, at most: a deferred config costs no trial, but it did cost a compilation
COUNTABLE = 100_000  # the largest grid whose valid configs are counted


@runtime_checkable
class _Reporting(Protocol):
    """A worker that can say what came of compiling a config ahead."""

    def compiled(self, ref: str, problem: Problem, config: Config, deadline: float | None) -> Compiled | None: ...


def searched_spaces(spaces: dict[str, Space]) -> dict[str, Space]:
    """PyTorch's candidates are in every round, so trials are spent on them only where there is nothing else."""
    return {name: space for name, space in spaces.items() if name != TORCH} or spaces


class Tuning:
    def __init__(
        self,
        task: Task,
        kernel: Kernel,
        study: Study,
        run: WorkerRun,
        store: Store,
        settings: Settings,
        watcher: Watcher,
    ) -> None:
        self._task, self._kernel, self._study, self._run = task, kernel, study, run
        self._store, self._warm_start, self._settings, self._watcher = store, WarmStart(store, study), settings, watcher
        self._where = task.job.reference, study.problem
        self._deadline = settings.deadline if settings.deadline < math.inf else None
        self._measured, self._search_over, self._skipped = 0, False, ""
        self._asked: list[Config] = []  # the configs after the one being tried
        self.round_seconds = task.round_seconds
        self.noise = ""  # the cause, if a round of this task was noisy
        self.skew = 0.0  # seconds by which an earlier round is dated after this task's

        self._spaces = kernel.spaces(study.problem, study.device)
        self._state = self._read()
        rules = [rule for rule in store.rules.all() if rule.covers(study.problem, study.device)]
        self._banned = {rule.config for rule in rules if rule.kind == "ban"}
        self._pins = [rule.config for rule in rules if rule.kind == "pin"]
        self._searched = searched_spaces(self._spaces)
        self._trials = self._trial_budget()

    def work(self) -> None:
        """Goes as far as the task allows. Every trial is stored as it ends, so this may stop anywhere."""
        if self._task.brief and self._state.last_round:
            self._search_over = next(self._proposals(self._trials), None) is None
            return
        with contextlib.suppress(OutOfTime):
            self._probe()
            probed = self._measured
            for config in self._proposals(min(self._trials, BRIEF) if self._task.brief else self._trials):
                if self._time_to_close() or not self._fits():
                    break
                self._try(config)
            else:
                self._search_over |= len(self._state.searched) >= self._trials
            if self._measured > probed:
                self._retime()
            self._state = self._read()  # another run may share the database
            while not self._compared(contenders := self._contenders()) and self._fits():
                if time.monotonic() >= self._settings.deadline:
                    break
                self._compare(contenders)

    def _probe(self) -> None:
        """Times one config again where a search or a round is still due. If it is quiet, noisy trials count no more."""
        state = self._state
        disturbed = state.disturbed(self._banned)
        if not disturbed or any(trial.run_id in self._run.runs for trial in state.searched.values()):
            return
        due = len(state.searched) < self._trials or not self._compared(self._contenders())
        if due and not self._time_to_close() and self._fits():
            self._try(disturbed[0])

    def _retime(self) -> None:
        """Gives the noisy trials another try before the finalists are chosen, until one is noisy again."""
        for config in self._state.disturbed(self._banned):
            if self._time_to_close():
                return
            self._try(config)
            if config in self._state.disturbed(self._banned):
                return

    def _compared(self, contenders: list[Config]) -> bool:
        return self._state.compared(contenders, self._run.runs)

    def outcome(self) -> Outcome:
        study, searched = self._study, self._state.searched
        decision = decide(self._store, study)
        complete = self._search_over and not self._retries() and self._compared(self._contenders())
        state: State = "partial" if decision else "unreached"
        reason = self._skipped
        if self._skipped:
            state = "skipped"
        elif complete and decision:
            state = "tuned"
        elif complete:
            said = next((f": {t.config} is {t.status}: {t.message}" for t in searched.values() if t.message), "")
            state, reason = "failed", f"every config tried has failed or is banned{said}"
        results = self._measured, self._state.faults(), decision.noise if decision else ""
        choice = self._state.last_round.tritons_choice if self._state.last_round else None
        seconds = float(choice.notes[AUTOTUNE_SECONDS]) if choice else None
        return Outcome(study.problem, study.device, state, reason, study, decision, *results, seconds)

    def _read(self) -> StudyState:
        return StudyState(self._store.trials(self._study), self._store.rounds(self._study))

    def _trial_budget(self) -> float:
        """The trials asked for, less those that stale results have already explored, down to a fifth."""
        trials = self._settings.trials_for(self._task.job)
        if len(self._state.searched) >= trials or self._settings.strategy != "model" or not self._warm_start.stale:
            return trials
        if sum(space.grid_size for space in self._searched.values()) <= COUNTABLE:
            trials = sum(1 for _ in itertools.islice(itertools.chain(*self._searched.values()), int(trials)))
        explored = {config for _, times in self._warm_start.stale for config in times if self._searchable(config)}
        return max(trials // RECOVERY, trials - len(explored), 1)

    def _searchable(self, config: Config) -> bool:
        return config.params in self._searched.get(config.implementation, ())

    def _proposals(self, trials: float) -> Iterator[Config]:
        """New configs until there have been `trials`, then those that get a second chance."""
        state = self._state
        if len(state.searched) < trials:
            search, deferrals, deferred = self._search(), 0, False
            while left := trials - len(state.searched):
                wanted = int(min(1 + min(self._run.worker.lookahead, _LOOKAHEAD), left))
                self._asked += itertools.islice(iter(search.ask, None), wanted - len(self._asked))
                if not self._asked:
                    self._search_over = True
                    break
                if deferred:  # no trial has run meanwhile to start these compiling
                    self._run.worker.compile_ahead(*self._where, self._asked)
                config = self._asked.pop(0)
                if deferred := deferrals < _DEFERRALS * trials and self._defers(search, config):
                    deferrals += 1
                    continue
                yield config
                search.tell(config, state.seconds(config))
        yield from self._retries()

    def _defers(self, search: Search, config: Config) -> bool:
        """Shows the search the compiler's report on the next config, and returns whether to pass over it for now."""
        worker = self._run.worker
        if self._settings.strategy != "model" or not isinstance(worker, _Reporting) or self._time_to_close():
            return False
        report = worker.compiled(*self._where, config, self._deadline)
        if report is None:
            return False
        return search.report(config, launches=report.status == "ok", spill_bytes=report.spill_bytes)

    def _retries(self) -> list[Config]:
        return [config for config in self._state.retries() if config not in self._banned]

    def _search(self) -> Search:
        study, settings = self._study, self._settings
        # After a change the default and the old winner are in the round anyway, so the few trials go to the search.
        first = [] if self._warm_start.stale else self._kernel.defaults(study.problem, study.device)
        priors = self._warm_start.priors() if settings.strategy == "model" else []
        search = Search(self._searched, strategy=settings.strategy, seed=settings.seed, first=first, priors=priors)
        for config in self._banned:
            search.exclude(config)
        builds = self._store.builds(study.problem, study.device.arch, study.environment)
        for build in sorted(builds, key=lambda build: build.spill_bytes or 0):  # a spill is judged beside the least
            if build.status == "ok":
                search.report(build.config, spill_bytes=build.spill_bytes)
            else:
                search.tell(build.config, None)
        for config in self._state.searched:
            search.tell(config, self._state.seconds(config))
        return search

    def _contenders(self) -> list[Config]:
        study, decision = self._study, decide(self._store, self._study)
        rivals = [
            *(self._kernel.baselines(study.problem, study.device) if TORCH not in self._searched else ()),
            *self._pins,
            *([decision.winner] if decision else self._warm_start.stale_winners),
            *self._state.finalists(self._banned),
        ]
        valid = [config for config in rivals if config.params in self._spaces.get(config.implementation, ())]
        configs = dict.fromkeys([study.default, *valid])
        return [config for config in configs if config not in self._banned and not self._state.fault(config)]

    def _time_to_close(self) -> bool:
        """Leaves time for the round. With too little left even for that, trials go on: the next run will use them."""
        now = time.monotonic()
        closing = now + 1.3 * self.round_seconds
        return now >= self._settings.deadline or (
            self._measured > 0 and closing >= self._task.until and now + self.round_seconds < self._settings.deadline
        )

    def _fits(self) -> bool:
        if not self._measured and not self._skipped:
            self._skipped = self._run.worker.too_big(*self._where) or ""
        return not self._skipped

    @cached_property
    def _run_id(self) -> str:
        if self._warm_start.stale and not self._state.searched:
            study = self._study
            cause = self._warm_start.stale[0][0].environment.changes(study.environment)
            use = " They guide a shorter search." * (self._settings.strategy == "model")
            self._watcher.note(f"Earlier results for {study.problem.kernel} are stale ({cause}).{use}")
        return self._run.add_study(self._study)

    def _try(self, config: Config) -> None:
        worker, state, run_id = self._run.worker, self._state, self._run_id
        self._watcher.trying(self._study, len(state.searched), self._trials)
        if self._asked:
            worker.compile_ahead(*self._where, self._asked)
        trial = worker.trial(*self._where, config, run_id, state.best(self._banned), self._deadline)
        self._store.add_trial(self._study, trial)
        state.add(trial)
        self._measured += 1

    def _compare(self, contenders: list[Config]) -> None:
        decision, run_id = decide(self._store, self._study), self._run_id
        # A pin or a noisy round's winner is not the incumbent: the winner from before them is.
        earlier = self._state.last_round.incumbent if self._state.last_round else None
        incumbent = decision.winner if decision and not decision.pinned and not decision.noise else earlier
        began = time.monotonic()
        round_ = self._run.worker.round(*self._where, contenders, run_id, incumbent, self._deadline)
        self.round_seconds = time.monotonic() - began
        round_ = following(replace(round_, created=self._store.now()), self._state.rounds)
        self.skew = max(each.created for each in (round_, *self._state.rounds)) - round_.created
        self._store.add_round(self._study, round_)
        self._state.add(round_)
        self._measured += len(round_.trials)
        self.noise = round_.noise or self.noise
