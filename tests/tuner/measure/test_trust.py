"""Faulty configs, through a real worker and worker."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from fusetune.measure import OutOfTime, ProblemError, Worker, host
from fusetune_core.errors import FusetuneError, InputError
from fusetune_core.types import TORCH, Config
from support import faulty
from support.faulty import config, ref

PROBLEM = faulty.double.problem({})


@pytest.fixture(scope="module")
def worker(scratch):
    with Worker("cpu", timeout=4) as worker:
        yield worker


def trial(worker, fault, kernel="double", **options):
    return worker.trial(ref(kernel), PROBLEM, config(fault), "run", **options)


def pid_of(worker):
    worker.study(ref(), PROBLEM)
    return worker._process._process.pid


def eventually(condition):
    end = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def hanging(folder):
    """The hung worker and the process that it started."""
    mark = folder / "hanging"
    eventually(lambda: mark.exists() and mark.read_text().endswith("\n"))
    pids = [int(word) for word in mark.read_text().split()]
    mark.unlink()
    return pids


def test_a_right_config_is_timed(worker):
    result = trial(worker, "workspace")
    assert (result.status, result.repeatable, result.workspace_bytes) == ("ok", True, 4000)
    assert 3 <= len(result.samples) <= 50
    assert trial(worker, "none").workspace_bytes == 0


def test_a_run_and_a_study_describe_the_device_and_the_kernel(worker):
    run, study = worker.run("tune run"), worker.study(ref(), PROBLEM)
    assert run.device == study.device == worker.device
    assert (worker.device.kind, run.command) == ("cpu", "tune run")
    assert run.peak_bytes_per_s > 0
    assert run.peak_flops.keys() == {"fp32", "bf16", "fp16"}
    assert (study.default, study.bytes, study.spaces["torch"]) == (config("none"), 8 * 4096, {})


@pytest.mark.parametrize(
    ("fault", "status", "says"),
    [
        ("wrong", "wrong", "error against the fp64 reference"),
        ("skips_last_tile", "wrong", "8 of 4,096 values are NaN"),
        ("skips_last_tile_in_numpy", "wrong", "output 0"),
        ("wrong_dtype", "wrong", "torch.float64"),
        ("changes_input", "wrong", "changed argument 0"),
        ("changes_input_while_timed", "wrong", "changed argument 0"),
        ("varies", "unrepeatable", "different bits"),
        ("raises", "crash", "IndexError: tile 7 of 6 (faulty.py, line"),
        ("no_build", "compile_error", "no such tile"),
        ("no_memory", "out_of_resources", "allocate"),
    ],
)
def test_a_fault_gets_its_status_and_the_worker_is_kept(worker, fault, status, says):
    child = pid_of(worker)
    assert trial(worker, "none").status == "ok"  # leaves right values in freed memory
    result = trial(worker, fault)
    assert (result.status, result.samples) == (status, ())
    assert says in result.message
    assert trial(worker, "none").status == "ok"
    assert pid_of(worker) == child


@pytest.mark.parametrize(
    ("fault", "status", "says"),
    [
        ("past_the_end", "wrong", "4 bytes after the end"),
        ("segfaults", "crash", "killed by SIGSEGV"),
        ("exits", "crash", "exited with status 3\nlast words"),
    ],
)
def test_a_grave_fault_gets_its_status_and_a_new_worker(worker, fault, status, says):
    child = pid_of(worker)
    result = trial(worker, fault)
    assert result.status == status
    assert says in result.message
    assert gone(child)
    assert trial(worker, "none").status == "ok"


def test_varying_is_allowed_to_pytorch_and_where_waived(worker):
    for result in (worker.trial(ref(), PROBLEM, Config.of(TORCH), "run"), trial(worker, "varies", "waived")):
        assert (result.status, result.repeatable) == ("ok", False)


def test_a_hang_times_out_and_takes_its_children_along(worker, scratch):
    assert trial(worker, "hangs").status == "timeout"
    eventually(lambda pids=hanging(scratch): all(map(gone, pids)))  # noqa: B008


def test_a_runaway_is_stopped_before_the_machine_runs_out(worker, monkeypatch):
    assert trial(worker, "none").status == "ok"
    child = psutil.Process(pid_of(worker))
    limit = child.memory_info().rss + (200 << 20)
    monkeypatch.setattr(host, "free_memory", lambda: limit - child.memory_info().rss)
    assert trial(worker, "hoards").status == "out_of_resources"


def test_a_round_blames_the_killer_and_times_the_rest(worker):
    configs = [config(fault) for fault in ("none", "exits_while_timed", "wrong", "workspace")]
    round_ = worker.round(ref(), PROBLEM, [*configs, configs[0]], "run", incumbent=configs[0])
    assert [(t.config, t.status) for t in round_.trials] == list(
        zip(configs, ("ok", "crash", "wrong", "ok"), strict=True)
    )
    assert 10 <= len(round_.trials[0].samples) == len(round_.trials[3].samples) <= 60
    assert round_.incumbent == configs[0]


def test_a_broken_reference_is_the_problems_fault(worker):
    with pytest.raises(ProblemError, match=r"faulty.py, line \d+"):
        trial(worker, "none", "no_reference")
    with pytest.raises(ProblemError, match="exited with status 1"):
        trial(worker, "none", "fatal_reference")


def test_a_problem_too_big_is_named_without_allocating_it(worker):
    assert worker.too_big(ref(), PROBLEM) is None
    assert "GB is free" in worker.too_big(ref(), faulty.double.problem({"size": 2**44}))


def test_signals_meant_for_the_parent_spare_the_worker(worker):
    child = pid_of(worker)
    os.kill(child, signal.SIGINT)
    os.kill(child, signal.SIGTERM)
    assert trial(worker, "none").status == "ok"
    assert pid_of(worker) == child


def test_a_deadline_is_no_configs_fault(worker, scratch):
    assert trial(worker, "none").status == "ok"
    with pytest.raises(OutOfTime):
        trial(worker, "hangs", deadline=time.monotonic() + 0.5)
    (scratch / "hanging").unlink(missing_ok=True)


def test_a_trial_waits_for_another_processes_trial(worker):
    with host.exclusive("cpu"), pytest.raises(OutOfTime, match="before the measurement began"):
        trial(worker, "none", deadline=time.monotonic() + 0.2)


def test_a_worker_outlives_the_thread_that_started_it_and_abort_ends_it(scratch):
    worker, errors = Worker("cpu"), []
    starter = threading.Thread(target=worker.__enter__)
    starter.start()
    starter.join()
    first = worker._process._process.pid

    def hang():
        with pytest.raises(FusetuneError, match="stopped") as error:
            trial(worker, "hangs")
        errors.append(error)

    thread = threading.Thread(target=hang)
    thread.start()
    pids = hanging(scratch)
    worker.abort()
    thread.join()
    assert (pids[0], len(errors)) == (first, 1)
    eventually(lambda: all(map(gone, pids)))
    with pytest.raises(FusetuneError, match="stopped"):
        trial(worker, "none")


def test_nothing_is_left_when_the_parent_is_killed(tmp_path):
    script = tmp_path / "no_main_guard.py"
    script.write_text(
        "import sys\n"
        "from fusetune.measure import Worker\n"
        "from fusetune_core.types import Config, Problem\n"
        "assert 'torch' not in sys.modules\n"
        "with Worker('cpu') as worker:\n"
        "    problem = Problem.of('double', 'forward', 'fp32', {'size': 64})\n"
        f"    worker.trial({ref()!r}, problem, Config.of('ours', {{'fault': 'hangs'}}), 'run')\n"
    )
    with subprocess.Popen([sys.executable, script], env={**os.environ, "TMPDIR": str(tmp_path)}) as parent:
        try:
            pids = hanging(tmp_path)
        finally:
            parent.kill()
    eventually(lambda: all(map(gone, pids)))


def test_interpreted_and_edited_kernels_are_never_timed(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    text = Path(faulty.__file__).read_text() + "\nimport triton\n"
    edited, interpreted = tmp_path / "edited.py", tmp_path / "interpreted.py"
    edited.write_text(text)
    interpreted.write_text(text + "os.environ['TRITON_INTERPRET'] = '1'\n")
    with Worker("cpu") as worker:
        worker.study(f"{edited}:double", PROBLEM)
        assert worker.trial(f"{edited}:double", PROBLEM, config("none"), "run").status == "ok"
        with pytest.raises(ProblemError, match="interpreter"):
            worker.trial(f"{interpreted}:double", PROBLEM, config("none"), "run")
        edited.write_text(text + "EDITED = True\n")
        worker._process.close()
        with pytest.raises(ProblemError, match="edited during the sweep"):
            worker.trial(f"{edited}:double", PROBLEM, config("none"), "run")


@pytest.mark.parametrize("name", ["gpu", "cuda:-1", "cuda:x", "cuda:300", ""])
def test_an_unknown_device_is_bad_input(name):
    with pytest.raises(InputError, match="cpu, cuda or cuda:N"):
        Worker(name)
