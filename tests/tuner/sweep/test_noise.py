"""Sweeps and checks on a busy machine, and the order in which a sweep resumes."""

import time
from dataclasses import replace

import pytest

from fusetune.plan import Job
from fusetune.plan.grids import locate
from fusetune.store import open_store
from fusetune.sweep import Settings, local, tune_problems
from fusetune.sweep.outcomes import Silent
from fusetune.sweep.recheck import recheck
from fusetune.sweep.state import StudyState
from fusetune.sweep.sweep import Sweep
from fusetune.sweep.warmstart import WarmStart
from fusetune_core.errors import FusetuneWarning
from fusetune_core.records import NOISY, Round, Trial
from fusetune_core.table import Entry, Table
from fusetune_core.types import Config
from support.sweeps import steps

CAUSE = "the threads had to wait for a core"


class Loaded:
    """A real worker whose times are made up: step 2 is fastest, and under load it looks slowest."""

    def __init__(self, worker):
        self._worker, self.busy = worker, lambda: False

    def __getattr__(self, name):
        return getattr(self._worker, name)

    def abort(self):
        pass

    def _timed(self, config, run_id, busy):
        seconds = 1e-3 * (1 if config.params.get("step") != 2 else 100 if busy else 0.5)
        return Trial(run_id, config, "ok", (seconds * 20,) * 10, notes={NOISY: CAUSE} if busy else {})

    def trial(self, ref, problem, config, run_id, best, deadline):
        return self._timed(config, run_id, self.busy())

    def round(self, ref, problem, configs, run_id, incumbent=None, deadline=None):
        busy = self.busy()
        return Round(run_id, tuple(self._timed(each, run_id, busy) for each in dict.fromkeys(configs)), incumbent)


class Listener(Silent):
    def __init__(self):
        self.notes, self.sizes = [], []
        self.note = self.notes.append

    def updated(self, outcome, settled, total):
        self.sizes.append(outcome.problem["n"])


@pytest.fixture
def loaded(worker):
    return Loaded(worker)


@pytest.fixture
def sweep(folder, loaded):
    kernel = locate(folder.reference).kernel

    def run(*sizes, busy=False, watcher=None, **settings):
        loaded.busy = busy if callable(busy) else lambda: busy
        jobs = [Job(folder.reference, kernel.problem({"n": size})) for size in sizes]
        settings = Settings(**{"strategy": "exhaustive", "trials": 6, **settings})
        with open_store(folder.db, create=True) as store:
            report = Sweep(jobs, [loaded], store, settings, watcher or Silent()).run()
        assert report.error is None
        return report

    return run


def winner(outcome):
    return outcome.decision.winner.params["step"]


def test_a_noisy_round_decides_warns_once_and_is_repeated_until_one_is_quiet(folder, sweep):
    first = sweep(8, 16, busy=True, watcher=(listener := Listener())).outcomes
    assert [(each.state, each.noise, winner(each)) for each in first] == [("tuned", CAUSE, 0)] * 2
    assert len(listener.notes) == 1 and CAUSE in listener.notes[0]

    sweep(8, busy=True)
    _, trials, rounds = folder.stored()[0]
    assert (len(trials), len(rounds)) == (8, 2)  # each run tried one config again, in vain

    [outcome] = sweep(8, watcher=(listener := Listener())).outcomes
    assert (outcome.state, outcome.noise, winner(outcome), listener.notes) == ("tuned", "", 2, [])
    assert sorted(steps(folder.stored()[0][1][8:])) == list(range(6))
    assert sweep(8).measured == sweep(8, busy=True).measured == 0


def test_a_trial_that_a_burst_spoiled_is_timed_again_before_the_round(folder, sweep):
    bursts = iter([False, False, True])
    [outcome] = sweep(8, busy=lambda: next(bursts, False)).outcomes
    assert (steps(folder.stored()[0][1]), winner(outcome), outcome.noise) == ([0, 1, 2, 3, 4, 5, 2], 2, "")


def test_a_noisy_round_after_a_quiet_one_is_repeated_too(sweep):
    sweep(8, trials=1)
    [outcome] = sweep(8, busy=True, watcher=(listener := Listener())).outcomes
    assert (outcome.noise, len(listener.notes)) == ("", 1)
    assert winner(sweep(8).outcomes[0]) == 2


def test_a_noisy_trial_neither_replaces_a_quiet_one_nor_guides_another_search(folder, sweep):
    config = Config.of("own", {"step": 0})
    state = StudyState([Trial("a", config, "ok", (1,)), Trial("b", config, "ok", (9,), notes={NOISY: CAUSE})])
    assert (state.seconds(config), state.disturbed(())) == (1, [])
    sweep(8, busy=True)
    study = sweep(16).outcomes[0].study
    with open_store(folder.db) as store:
        priors = WarmStart(store, replace(study, problem=replace(study.problem, sizes=(("n", 32),)))).priors()
    assert [prior.distance for prior in priors] == [1]


def test_the_python_entry_point_warns(folder, loaded, monkeypatch):
    monkeypatch.setattr(local, "PrecompilingWorker", lambda *args, **options: loaded)
    loaded.busy = lambda: True
    with pytest.warns(FusetuneWarning, match=CAUSE):
        tune_problems([(folder.reference, locate(folder.reference).kernel.problem({}))], folder.db, Settings(trials=1))


@pytest.mark.parametrize(
    ("loads", "verdict"), [([True] * 3, "noisy"), ([False, True, False], "noisy"), ([False] * 3, "regressed")]
)
def test_a_check_cannot_tell_on_a_busy_machine(folder, loaded, loads, verdict):
    kernel = locate(folder.reference).kernel
    study = loaded.study(folder.reference, kernel.problem({}))
    entry, loaded.busy = (
        Entry(study.problem, study.device, study.environment, study.default, time_us=1),
        iter(loads).__next__,
    )
    finding = recheck(loaded, folder.reference, kernel, Table([entry]), entry, 0.25)
    assert (finding.verdict, CAUSE in finding.why) == (verdict, verdict == "noisy")


@pytest.mark.parametrize("budget", [float("inf"), 3000])
def test_new_problems_come_first_then_the_unfinished_the_noisy_and_the_finished(sweep, budget):
    sweep(1)
    sweep(3, 2, busy=True)
    sweep(4, trials=2)
    sweep(1, 2, 3, 4, 5, watcher=(listener := Listener()), deadline=time.monotonic() + budget)
    assert list(dict.fromkeys(listener.sizes)) == [5, 4, 3, 2, 1]


def test_problems_that_the_budget_does_not_reach_keep_their_results(sweep):
    sweep(1, trials=100)
    sweep(2, trials=100, busy=True)
    sweep(3, trials=2)
    outcomes = sweep(1, 2, 3, 4, trials=100, deadline=time.monotonic()).outcomes
    assert [(each.state, each.noise, each.decision is not None) for each in outcomes] == [
        *(("tuned", "", True), ("partial", CAUSE, True), ("partial", "", True), ("unreached", "", False))
    ]
