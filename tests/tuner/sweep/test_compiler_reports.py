"""A sweep spends no trial on a config that the compiler has shown to be unpromising."""

from concurrent.futures import Future

import pytest

from fusetune.aot.worker import PrecompilingWorker
from fusetune.measure.worker.messages import UNKNOWN, Compiled
from fusetune.plan import Job
from fusetune.plan.grids import locate
from fusetune.store import Build, open_store
from fusetune.sweep import Settings
from fusetune.sweep.outcomes import Silent
from fusetune.sweep.sweep import Sweep
from fusetune_core.types import Config
from support.sweeps import steps

CLEAN, SMALL, HEAVY = (Compiled("ok", spill_bytes=spill) for spill in (0, 24, 4000))
MISFIT = Compiled("out_of_resources")


class Compilers:
    """Like the real ones, it gives figures only from `build`."""

    def __init__(self, reports):
        self.reports, self.started = reports, []

    def start(self, request):
        self.started.append(step := request.config.params["step"])
        future = Future()
        future.set_result((request, Compiled(self.reports(step).status)))
        return future

    def build(self, requests):
        return [(request, self.reports(request.config.params["step"])) for request in requests]


@pytest.fixture
def store(folder):
    with open_store(folder.db, create=True) as store:
        yield store


@pytest.fixture
def sweep(folder, worker, store):
    def run(trials):
        job = Job(folder.reference, locate(folder.reference).kernel.problem({"n": 64}))
        [outcome] = Sweep([job], [worker], store, Settings(trials=trials), Silent()).run().outcomes
        assert outcome.state == "tuned"
        return outcome.study, steps(store.trials(outcome.study))

    return run


@pytest.fixture
def compile_with(worker, monkeypatch):
    def install(reports):
        monkeypatch.setattr(PrecompilingWorker, "lookahead", 1)
        monkeypatch.delitem(vars(worker), "lookahead", raising=False)
        monkeypatch.setattr(worker, "_ahead", {})
        monkeypatch.setattr(worker, "_compilers", compilers := Compilers(reports))
        return compilers

    return install


def test_only_what_fits_and_spills_little_is_tried(sweep, compile_with):
    reports = {0: MISFIT, 3: SMALL, 7: Compiled(UNKNOWN), 11: CLEAN, 15: CLEAN, 19: SMALL}
    compile_with(lambda step: reports.get(step, MISFIT))
    _, tried = sweep(7)
    assert tried[0] == 0  # the default is tried whatever the report
    assert set(tried[:6]) == set(reports)


def test_a_heavy_spill_is_deferred_once_a_lighter_one_is_known(sweep, compile_with):
    compilers = compile_with(lambda step: HEAVY if step in compilers.started[1:3] else CLEAN)
    _, tried = sweep(4)
    assert len(tried) == 4
    assert set(tried).isdisjoint(compilers.started[1:3])


def test_compiling_is_bounded_when_nothing_fits(sweep, compile_with):
    compilers = compile_with(lambda step: MISFIT)
    assert len(sweep(3)[1]) == 3
    assert len(compilers.started) <= 9


def test_stored_builds_defer_heavy_spills(sweep, store):
    study, _ = sweep(1)
    spills = dict.fromkeys(range(20), 4000) | {6: 24, 13: 0, 17: 1000}
    configs = {step: Config.of("own", {"step": step}) for step in spills}
    where = study.problem, study.device.arch, study.environment
    store.add_builds([Build(*where, configs[step], "ok", spill_bytes=spill) for step, spill in spills.items()])
    _, tried = sweep(4)
    assert (set(tried[1:3]), tried[3]) == ({6, 13}, 17)
