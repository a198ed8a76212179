"""The parts of a sweep that need no device, on made-up times."""

import time
from dataclasses import replace

import pytest

from fusetune.store import open_store
from fusetune.sweep.recheck import judge
from fusetune.sweep.scheduler import WORTHWHILE, Scheduler
from fusetune.sweep.state import StudyState
from fusetune.sweep.warmstart import WarmStart
from fusetune_core.records import Round, Run, Study, Trial
from fusetune_core.table import Entry
from fusetune_core.types import Config, Device, Environment, Problem

A, B, C, D, E = (Config.of("own", {"step": step}) for step in range(5))
DEVICE, ENVIRONMENT = Device("cpu", "made up", "x", 1), Environment("source", "2", "")


def problem(n=8, dtype="fp32"):
    return Problem.of("toy", "forward", dtype, {"n": n})


def timed(config, *samples, run="run"):
    return Trial(run, config, "ok", samples)


def test_the_time_left_is_shared_by_the_unfinished_problems(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: now)
    now, scheduler = 0, Scheduler("abcde", devices=1, deadline=100)
    for round_seconds in (None, 1, 1, 30, 1):
        task = scheduler.take()
        assert task.brief and task.until == 100
        scheduler.finish() if round_seconds is None else scheduler.postpone(task, round_seconds)
    now, ends = 20, []
    for took in (5, 25, 0):
        ends.append(scheduler.take().until)
        scheduler.finish()
        now += took
    assert ends == [20 + 80 / 4, 25 + 75 / 3, min(50 + WORTHWHILE * 30, 100)]
    now = 100
    assert scheduler.take() is None


@pytest.mark.parametrize(("slowest_sample", "count"), [(101, 3), (125, 6), (900, 20)])
def test_the_noisier_the_trials_the_more_finalists(slowest_sample, count):
    trials = [timed(Config.of("own", {"step": step}), (100 + 4.5 * step) * 1e-6) for step in range(1, 30)]
    assert len(StudyState([timed(A, 100e-6, slowest_sample * 1e-6), *trials]).finalists(())) == count


def test_a_config_whose_median_was_spoiled_is_still_a_finalist():
    state = StudyState([timed(A, 10, 10), timed(B, 11, 11), timed(C, 12, 12), timed(D, 13, 13), timed(E, 9, 30, 30)])
    assert state.finalists(()) == [A, B, C, E]
    assert state.finalists({A, E}) == [B, C, D]
    state.add(Round("run", (Trial("run", A, "wrong"), timed(B, 11))))
    assert (state.best(()), state.compared([B]), state.compared([A])) == (11, True, False)


def test_priors_are_nearer_for_the_same_problem_and_leave_out_other_kinds_of_device(tmp_path):
    ours = Study(problem(), DEVICE, ENVIRONMENT, (), {"own": {"step": range(5)}}, A, 1, 1)
    others = [
        ours,
        replace(ours, environment=Environment("older", "2", "")),
        replace(ours, device=replace(DEVICE, units=4)),
        replace(ours, problem=problem(64)),
        replace(ours, problem=problem(dtype="fp16")),
        replace(ours, device=replace(DEVICE, kind="cuda")),
    ]
    with open_store(tmp_path / "past.db", create=True) as store:
        for seconds, study in enumerate(others, 1):
            store.add_run(run := Run(study.device, "host"))
            store.add_trial(study, timed(A, seconds, run=run.id))
        warm_start = WarmStart(store, ours)
        assert {prior.times[A]: prior.distance for prior in warm_start.priors()} == {2: 0, 3: 1, 4: 3, 5: 2}
        assert [study.environment.source for study, _ in warm_start.stale] == ["older"]


@pytest.mark.parametrize(
    ("entry_us", "default_us", "pinned", "why"),
    [
        ([100] * 20, 150, False, ""),
        ([120] * 20, 150, False, ""),
        ([101, 400, 400, 400] * 5, 500, False, ""),
        ([100] * 20, 97, False, ""),
        ([100] * 20, 80, True, ""),
        ([100] * 20, 80, False, "the default is now 1.25× as fast"),
        ([200] * 20, 300, False, "it takes 2.00× as long as the table says"),
    ],
)
def test_a_check_tells_a_regression_from_noise(entry_us, default_us, pinned, why):
    entry = Entry(problem(), DEVICE, ENVIRONMENT, B, time_us=100, pinned=pinned)
    round_ = Round("run", (timed(B, *(us / 1e6 for us in entry_us)), timed(A, *[default_us / 1e6] * 20)))
    finding = judge(entry, round_, A, tolerance=0.25)
    assert (finding.verdict, finding.why) == ("regressed" if why else "ok", why)
