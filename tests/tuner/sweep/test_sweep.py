"""The sweep on a real worker and a real database, within this process."""

import threading
import time

import pytest

from fusetune.aot.worker import PrecompilingWorker
from fusetune.plan import Job
from fusetune.plan.grids import locate
from fusetune.select import build_table
from fusetune.store import Build, open_store
from fusetune.sweep import Settings, tune_problems
from fusetune.sweep.outcomes import Silent
from fusetune.sweep.sweep import Sweep
from fusetune.sweep.tuning import BRIEF
from fusetune.users import whoami
from fusetune_core.types import Config
from support.sweeps import steps

TORCH = Config.of("torch")
N = 2**18


def own(step):
    return Config.of("own", {"step": step})


def jobs_of(folder, *points):
    return [Job(folder.reference, locate(folder.reference).kernel.problem(point)) for point in points or [{}]]


@pytest.fixture
def store(folder):
    with open_store(folder.db, create=True) as store:
        yield store


@pytest.fixture
def sweep(folder, worker, store):
    def run(*points, workers=(worker,), watcher=None, **settings):
        settings = Settings(**{"strategy": "exhaustive", "trials": 4, **settings})
        return Sweep(jobs_of(folder, *points), workers, store, settings, watcher or Silent()).run()

    return run


def test_a_finished_sweep_measures_nothing_and_more_trials_add_only_the_new(folder, sweep, store):
    [first] = sweep().outcomes
    [(_, trials, [round_])] = folder.stored()
    timed = {trial.config for trial in round_.trials}
    assert (first.state, steps(trials)) == ("tuned", [0, 1, 2, 3])
    assert {own(0), TORCH} < timed and first.decision.round_id == round_.id
    assert first.measured == len(trials) + len(timed)

    revision, [again] = store.revision(), sweep().outcomes
    assert (again.state, again.measured, again.decision, store.revision()) == ("tuned", 0, first.decision, revision)

    sweep(trials=100)
    [(_, trials, rounds)] = folder.stored()
    assert steps(trials) == list(range(20))
    assert all(later.incumbent == first.decision.winner for later in rounds[1:])
    assert sweep(trials=100).measured == 0


def test_faults_are_stored_and_only_a_crash_is_tried_again(folder, sweep):
    [outcome] = sweep({"mode": "faulty"}).outcomes
    [(_, trials, [round_])] = folder.stored()
    assert list(zip(steps(trials), (trial.status for trial in trials), strict=True)) == [
        *((0, "ok"), (1, "wrong"), (2, "crash"), (3, "ok"), (2, "crash"))
    ]
    assert {trial.config for trial in round_.trials} == {own(0), own(3), TORCH}
    assert (outcome.state, outcome.failures) == ("tuned", {"wrong": 1, "crash": 1})
    assert sweep({"mode": "faulty"}).measured == 0


def test_a_problem_that_cannot_be_tuned_says_why_and_the_rest_go_on(sweep):
    outcomes = sweep({"n": 2**50}, {"mode": "no-inputs"}, {"mode": "hopeless"}, {}, trials=1).outcomes
    assert [outcome.state for outcome in outcomes] == ["skipped", "failed", "failed", "tuned"]
    for outcome, why in zip(outcomes, ("GB is free", "toy.py, line", "own step=0 is wrong", ""), strict=True):
        assert why in outcome.reason


def test_bans_and_failed_builds_are_not_tried_and_a_pin_is_in_the_round(folder, sweep, store):
    study = sweep(trials=2).outcomes[0].study
    store.rules.pin(study, own(1), who="test", reason="trusted")
    for config in (own(2), TORCH):
        store.rules.ban("toy", config, who="test", reason="distrusted")
    store.add_builds([Build(study.problem, study.device.arch, study.environment, own(3), "compile_error")])
    store.rules.ban("toy", own(0), who="test", reason="leaves room among the finalists")
    [outcome] = sweep().outcomes
    [(_, trials, rounds)] = folder.stored()
    assert steps(trials) == [0, 1, 4, 5]
    assert {trial.config for trial in rounds[-1].trials} == {own(1), own(4), own(5)}
    assert (outcome.decision.winner, outcome.decision.pinned) == (own(1), True)


def test_the_seed_decides_the_order(folder, sweep):
    for n, seed in ((N, 1), (N + 1, 1), (N + 2, 2)):
        sweep({"n": n}, strategy="random", seed=seed, trials=6)
    orders = {study.problem["n"] - N: steps(trials) for study, trials, _ in folder.stored()}
    assert orders[0] == orders[1] != orders[2]


def test_a_budget_goes_wide_before_deep(folder, sweep):
    report = sweep({"n": N}, {"n": N + 1}, trials=5, deadline=time.monotonic() + 3000)
    assert [outcome.state for outcome in report.outcomes] == ["tuned", "tuned"]
    stored = folder.stored()
    all_have_winners = max(rounds[0].created for _, _, rounds in stored)
    for _, trials, _ in stored:
        assert (len(trials), sum(trial.created < all_have_winners for trial in trials)) == (5, BRIEF)


def test_the_deadline_cuts_a_stuck_trial_and_stores_nothing_of_it(folder, sweep):
    (folder.path / "gate").touch()
    with PrecompilingWorker("cpu", timeout=3000) as worker:
        sweep(workers=[worker], trials=5)
        report = sweep({}, workers=[worker], trials=6, deadline=time.monotonic() + 2)
    assert (report.error, report.interrupted, report.measured) == (None, False, 0)
    assert report.outcomes[0].state in ("partial", "unreached")
    assert steps(folder.stored()[0][1]) == [0, 1, 2, 3, 4]


def test_a_run_that_its_budget_ends_says_so(sweep, store, monkeypatch):
    monotonic = time.monotonic

    class Hourglass(Silent):
        def trying(self, study, done, trials):
            if done:
                monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 4000)

    sweep(watcher=Hourglass(), deadline=monotonic() + 3000)
    assert [row.state for row in store.runs().items] == ["out of budget"]


def test_a_round_from_a_fast_clock_yields_to_the_next_with_a_warning(folder, sweep, store):
    store.clock_error = -3600
    [first] = sweep(trials=1, labels={"rack": "7"}).outcomes
    store.clock_error, notes = 0, []

    class Listener(Silent):
        note = notes.append

    [second] = sweep(trials=3, watcher=Listener()).outcomes
    earlier, later = store.rounds(first.study)
    assert (first.decision.round_id, second.decision.round_id) == (earlier.id, later.id)
    assert earlier.created > later.created and ["60 minutes in the future" in note for note in notes] == [True]
    assert [(row.run.user, row.run.labels) for row in store.runs().items] == [(whoami(), {"rack": "7"}), (whoami(), {})]


def test_devices_share_the_problems_and_one_takes_over_from_a_lost_one(folder, sweep, worker):
    notes, both = [], threading.Barrier(2)

    class Saboteur(Silent):
        note = notes.append

        def trying(self, study, done, trials):
            if done == 1 and not both.broken and both.wait(500) == 0:
                second.abort()
            if done == 2:
                both.abort()

    with PrecompilingWorker("cpu") as second:
        report = sweep({"n": N}, {"n": N + 1}, workers=[worker, second], watcher=Saboteur())
    assert (report.error, [outcome.state for outcome in report.outcomes]) == (None, ["tuned", "tuned"])
    assert len(notes) == 1 and notes[0].startswith("Going on without cpu")
    stored = folder.stored()
    assert all(steps(trials) == [0, 1, 2, 3] for _, trials, _ in stored)
    assert len({trial.run_id for _, trials, _ in stored for trial in trials}) == 2


def test_the_python_entry_point(folder, worker):
    [job] = jobs_of(folder)
    report = tune_problems([(job.reference, job.problem)], folder.db, Settings(trials=2), devices=["cpu"])
    with open_store(folder.db) as store:
        assert [entry.config for entry in build_table(store).entries] == [report.outcomes[0].decision.winner]


def test_nothing_is_compiled_ahead_while_the_cpu_is_timed(worker):
    assert worker.lookahead == 0
