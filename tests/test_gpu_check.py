"""How `make gpu-check` counts and stops. CI also runs it to the end, on fewer tests and benchmarks."""

import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

SCRIPT = Path(__file__).parent.parent / "benchmarks/gpu_check.py"
CHECK = runpy.run_path(str(SCRIPT))


@pytest.mark.parametrize(
    ("lines", "ending", "outcome"),
    [
        ("planned a,planned b,passed a,skipped b", "passed", "passed (1 passed, 1 skipped)"),
        ("planned a,planned b,planned c,passed a", "OUT OF TIME", "passed (1 passed, 2 not reached)"),
        ("planned a,planned b,passed a,failed b", "FAILED (exit 1)", "FAILED (1 passed, 1 failed)"),
        ("planned a,planned b,passed a", "FAILED (exit -11)", "FAILED (1 passed, 1 not reached)"),
        ("planned a", "OUT OF TIME", "FAILED (0 passed, 1 not reached)"),
    ],
)
def test_only_running_out_of_time_is_forgiven(tmp_path, lines, ending, outcome):
    step = CHECK["Step"](["-c", "print('the last words')"], tmp_path / "tests-1.log")
    assert CHECK["finish"]([step], time.monotonic() + 60) == ["passed"]
    (tmp_path / "tests-1.tests").write_text(lines.replace(",", "\n"))
    said, failures = CHECK["tally"]({step: ending})
    assert said == outcome
    assert ("the last words" in failures) == ending.startswith("FAILED")


@pytest.mark.parametrize(("cards", "missing"), [(0, ["numba"]), (1, [])])
def test_numba_is_needed_only_without_a_gpu(monkeypatch, cards, missing):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr("torch.cuda.device_count", lambda: cards)
    assert [name for name in CHECK["missing_packages"]() if name != "triton"] == missing


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ({}, {"CUDA_VISIBLE_DEVICES": "0"}),
        ({"CUDA_VISIBLE_DEVICES": "5,2"}, {"CUDA_VISIBLE_DEVICES": "5"}),
        ({"CUDA_VISIBLE_DEVICES": ""}, {"CUDA_VISIBLE_DEVICES": ""}),
        ({"HIP_VISIBLE_DEVICES": "3,4"}, {"HIP_VISIBLE_DEVICES": "3"}),
    ],
)
def test_doctor_is_shown_only_the_card_that_is_checked(monkeypatch, given, shown):
    monkeypatch.setattr("os.environ", given)
    assert CHECK["first_card"]() == shown


def test_the_tests_on_the_device_are_collected_without_numba():
    code = "import sys, pytest; sys.modules['numba'] = None; sys.exit(pytest.main(sys.argv[1:]))"
    options = ["-q", "--collect-only", "--on-device", "-p", "no:cacheprovider", SCRIPT.parents[1] / "tests/kernels"]
    done = subprocess.run([sys.executable, "-c", code, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:]


def test_the_attention_benchmark_skips_the_math_backend_where_it_takes_gigabytes(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    benchmark = runpy.run_path(str(SCRIPT.with_name("attention.py")))

    def tried(shape):
        return {way.args[0].name for way in benchmark["pytorch_ways"](shape) if hasattr(way, "args")}

    assert tried(benchmark["ORDINARY"][0]) - tried(benchmark["ON_A_GPU"]) == {"MATH"}


def test_a_stopped_run_keeps_its_report_and_leaves_no_process(tmp_path):
    run = subprocess.Popen([sys.executable, SCRIPT, f"--out={tmp_path}", "--jobs=1"], stdout=subprocess.PIPE, text=True)
    assert run.stdout.readline().startswith("doctor: ")
    while not (children := psutil.Process(run.pid).children(recursive=True)):
        time.sleep(0.05)
    time.sleep(0.5)
    run.send_signal(signal.SIGTERM)
    assert run.wait(60) == 130
    assert psutil.wait_procs(children, 10)[1] == []
    report = (tmp_path / "report.md").read_text()
    assert all(text in report for text in ("## Doctor", "| tests | STOPPED", "| rope | not run |"))
