"""Whether a measurement had its cores: beside real busy processes, and on counters in files."""

import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest

from fusetune.measure import Worker, host
from fusetune.measure.timing import contention, peaks
from fusetune.measure.timing.contention import STOLEN, THROTTLED, WAITED, Monitor
from fusetune.measure.timing.retakes import RETAKES, Retakes
from fusetune.measure.timing.timers import SAMPLE, ClockTimer
from fusetune.measure.worker.messages import MeasureRequest
from fusetune.measure.worker.process import WorkerLost, WorkerProcess
from fusetune.measure.worker.runner import Runner
from fusetune_core.records import NOISY, Round
from support import faulty
from support.quiet import busy_cores

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux's counters")
two_cores = pytest.mark.skipif(host.cores() < 2, reason="needs two cores")
PROBLEM, CONFIGS = faulty.double.problem({}), (faulty.config("none"), faulty.config("workspace"))


class Machine:
    """The kernel's files for one thread in a cgroup v1 and a v2, and a timer during whose samples they change."""

    def __init__(self, root):
        self.root, self.counts = root, dict.fromkeys(("wait", "v1", "v2", "steal", "user"), 0)
        self.notes, self.script, self.taken = {"calls": 1}, [], 0
        self.write("self/cgroup", "3:cpu,cpuacct:/job/step\n0::/pod\n")
        self.add()

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def add(self, **more):
        now = self.counts = {name: count + more.get(name, 0) for name, count in self.counts.items()}
        self.write(f"self/task/{threading.get_native_id()}/schedstat", f"1 {int(now['wait'] * 1e9)} 1\n")
        self.write("cpu/job/cpu.stat", f"nr_periods 5\nnr_throttled 1\nthrottled_time {int(now['v1'] * 1e9)}\n")
        self.write("pod/cpu.stat", f"usage_usec 7\nnr_periods 5\nthrottled_usec {int(now['v2'] * 1e6)}\n")
        self.write("stat", f"cpu{min(os.sched_getaffinity(0))} {now['user']} 0 0 9 0 0 0 {now['steal']} 0 0\n")

    def sample(self):
        self.taken += 1
        lost = self.script.pop(0) if self.script else {}
        self.add(**lost)
        return 0.01 + sum(lost.values())


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(contention, "PROC", tmp_path)
    monkeypatch.setattr(contention, "CGROUPS", tmp_path)
    return Machine(tmp_path)


def take(machine, script, count=9, seconds=1000.0, deadline=None):
    machine.script = list(script)
    with Monitor(1) as monitor:
        monitor.begin()
        retakes = Retakes(monitor, seconds, deadline)
        return [retakes.sample(0, machine, lambda: None)[0] for _ in range(count)], retakes.noise()


@pytest.mark.parametrize(("counter", "cause"), [("wait", WAITED), ("v1", THROTTLED), ("v2", THROTTLED)])
def test_a_burst_is_taken_again_and_lasting_load_is_named(machine, counter, cause):
    assert take(machine, [{}, {counter: 0.02}, {counter: 0.02}]) == ([0.01] * 9, "")
    assert machine.taken == 11
    assert take(machine, [{counter: 0.02}] * 99)[1] == cause
    assert machine.taken == 11 + 9 * (1 + RETAKES)


def test_a_slow_sample_or_a_short_wait_is_no_disturbance(machine):
    assert take(machine, [{"user": 1}, {"wait": 0.001}])[1] == ""
    assert machine.taken == 9


@pytest.mark.parametrize("limit", [{"seconds": 0}, {"deadline": 0}])
def test_retakes_stop_with_their_time(machine, limit):
    assert (take(machine, [{"wait": 0.02}] * 99, **limit)[1], machine.taken) == (WAITED, 9)


def test_clean_gaps_in_a_steady_load_are_noisy(machine):
    assert take(machine, [{"wait": 100}, {}] * 9) == ([0.01] * 9, WAITED)


def test_a_graph_is_timed_by_the_device_whatever_the_host_does(machine):
    machine.notes["timer"] = "graph"
    assert (take(machine, [{"wait": 0.02}] * 99)[1], machine.taken) == ("", 9)


@pytest.fixture
def runner(machine, monkeypatch):
    """In this process, with the machine's script played as its configs are sampled."""
    monkeypatch.setattr("fusetune.measure.heap.settle", lambda: None)
    monkeypatch.setattr(Monitor, "crowded", lambda self: "")
    monkeypatch.setattr("fusetune.measure.timing.timers.Cpu.timer", lambda *args: machine)
    progress = SimpleNamespace(announce=lambda *args: None)
    return Runner(progress, "cpu", None, 60, None)


@pytest.mark.parametrize(("script", "noise"), [([{"steal": 50}], ""), ([{"steal": 1, "user": 1}] * 999, STOLEN)])
def test_stolen_time_repeats_the_round_once(machine, runner, script, noise, monkeypatch):
    monkeypatch.setattr("fusetune.measure.timing.warm.fits_in_cache", lambda *_: False)  # only cold samples count
    machine.script = list(script)
    trials = runner.round(MeasureRequest(faulty.ref(), PROBLEM, CONFIGS, "run", None, None))
    assert Round("run", tuple(trials)).noise == noise
    assert machine.taken == sum(len(trial.samples) + trial.notes["retaken_samples"] for trial in trials) <= 2 * 2 * 60


def test_a_disturbed_peak_is_left_out(machine, runner):
    assert peaks._fastest(machine.sample, runner._hardware) > 0
    machine.script = [{"wait": 100}] * 99
    assert peaks._fastest(machine.sample, runner._hardware) is None


def test_a_timer_that_was_fitted_under_load_is_fitted_again(runner, monkeypatch):
    workload = runner._load(faulty.ref(), PROBLEM)
    checked, times = workload.check(CONFIGS[0], lambda: None), [0.004] * 3
    monkeypatch.setattr(ClockTimer, "_time", lambda self, calls: times.pop() if times else SAMPLE / 32)
    timer = ClockTimer(workload, checked)
    times.clear()
    assert (timer.sample(), timer.notes["calls"]) == (SAMPLE / 32, 32)


@two_cores
def test_real_load_and_threads_held_on_one_core_are_seen(monkeypatch):
    monkeypatch.setattr(Worker, "_RUNNER", "fusetune.measure.worker.runner:Runner")
    with Worker("cpu") as worker:
        worker.trial(faulty.ref(), PROBLEM, CONFIGS[0], "run")
        child, core = psutil.Process(worker._process._process.pid), min(os.sched_getaffinity(0))
        os.sched_setaffinity(child.pid, {core})
        with busy_cores([core] * 3):
            round_ = worker.round(faulty.ref(), PROBLEM, CONFIGS, "run")
        assert round_.noise and all(trial.notes[NOISY] == round_.noise for trial in round_.trials)
        if worker.device.units > 1:
            for thread in child.threads():
                os.sched_setaffinity(thread.id, {core})
            trial = worker.trial(faulty.ref(), PROBLEM, CONFIGS[0], "run")
            assert trial.notes[NOISY] == f"{worker.device.units} threads were held on 1 core"
            assert (worker.run().peak_bytes_per_s, worker.run().peak_flops) == (None, {})


PINNED = """
import os, sys
os.sched_setaffinity(0, map(int, sys.argv[1:]))
import torch
from fusetune.measure.worker.process import WorkerProcess
assert len(os.sched_getaffinity(0)) == 1
child = WorkerProcess("support.quiet:Surroundings", bound=True)
print(*sorted(child.call("cores")), len(os.sched_getaffinity(0)))
child.close()
"""


@two_cores
@pytest.mark.parametrize(("name", "value", "count"), [("OMP_PROC_BIND", "true", 2), ("OMP_PLACES", "threads", 1)])
def test_a_worker_has_the_cores_of_a_job_and_no_others(name, value, count):
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))[-count:]]
    variables = os.environ | {name: value, "PYTHONPATH": os.pathsep.join(sys.path)}
    said = subprocess.check_output([sys.executable, "-c", PINNED, *cores], env=variables, text=True)
    assert said.split() == [*cores, "1"]


def test_a_worker_prints_anything_in_any_locale():
    child = WorkerProcess("support.quiet:Surroundings", environment={"LC_ALL": "C", "PYTHONUTF8": "0"})
    with pytest.raises(WorkerLost, match="status 3\n5 µs\n\ufffd\ufffd"):
        child.call("babble")
