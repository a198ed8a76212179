"""How `make gpu-check` counts and stops. CI also runs it to the end, on fewer tests and benchmarks."""

import importlib
import runpy
import signal
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import fusetune_kernels as fk
from fusetune_core.table import Table
from fusetune_kernels.runtime import dispatch, tables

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


@pytest.mark.full
def test_the_tests_on_the_device_are_collected_without_numba():
    code = "import sys, pytest; sys.modules['numba'] = None; sys.exit(pytest.main(sys.argv[1:]))"
    options = ["-q", "--collect-only", "--on-device", "-p", "no:cacheprovider", SCRIPT.parents[1] / "tests/kernels"]
    done = subprocess.run([sys.executable, "-c", code, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:]


def test_the_attention_benchmark_skips_the_math_backend_where_it_takes_gigabytes(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    benchmark = runpy.run_path(str(SCRIPT.with_name("attention.py")))

    def tried(shape):
        return {way.args[0] for way in benchmark["pytorch_ways"](shape) if hasattr(way, "args")}

    assert tried(benchmark["ORDINARY"][0]) - tried(benchmark["ON_A_GPU"]) == {"MATH"}


@pytest.fixture
def judge(monkeypatch, tmp_path, capsys):
    """Runs a quick benchmark as if on a card, with made-up seconds, and gives the goals' rows of the report."""
    monkeypatch.syspath_prepend(SCRIPT.parent)
    goals = importlib.import_module("goals")

    def judged(name, card, seconds, **replaced):
        benchmark = runpy.run_path(str(SCRIPT.with_name(f"{name}.py")))["main"].__globals__
        real, gpu = benchmark["case"], torch.device("cuda" if card else "cpu")

        def case(*args):
            with monkeypatch.context() as patch:
                patch.setitem(benchmark, "DEVICE", torch.device("cpu"))
                return real(*args)

        benchmark |= {"DEVICE": gpu, "case": case, "options": lambda _: SimpleNamespace(quick=True)} | replaced
        benchmark["run_cases"] = lambda title, cases, *_, **__: {each.label: seconds(each.label) for each in cases}
        monkeypatch.setattr(goals, "DEVICE", gpu)
        monkeypatch.setattr(goals, "describe_device", lambda _: SimpleNamespace(name=card))
        benchmark["main"]()
        report = CHECK["Report"](tmp_path, [name])
        report.add(name, "passed", f"\n## Benchmark\n{capsys.readouterr().out}")
        return report.path.read_text("utf-8").partition("\n## Benchmark")[0].splitlines()[10:]

    return judged


@pytest.mark.parametrize(
    ("card", "peer", "result"),
    [
        ("NVIDIA H100 80GB HBM3", 1.6, "met: 1.60×"),
        ("NVIDIA H100 PCIe", 1.59, "MISSED: 1.59×"),
        ("NVIDIA A100", 1.2, "not judged on NVIDIA A100: 1.20×"),
        (None, 2, None),
    ],
)
def test_the_report_holds_the_worst_case_to_the_goal_on_an_h100_alone(judge, card, peer, result):
    rows = judge("kronecker", card, lambda label: {"tuned": 1, "matmul and lerp_": peer if "bf16" in label else 3})
    wanted = f"| the factor update at 1.60× the speed of cuBLAS | {result} at worst, for bf16 4096×4096 |"
    assert rows == ([wanted] if card else [])


def test_attention_is_held_to_its_rate_in_each_pass(judge):
    def case(shape, backward):
        return SimpleNamespace(label=f"case {backward:d}", backward=backward, work={"flops": 1e12}.get)

    rows = judge("attention", "H100", lambda label: {"tuned": 0.002 * (1 + int(label[-1])), "PyTorch": 1}, case=case)
    assert rows == [
        "| attention forward at 490 TFLOP/s | met: 500 TFLOP/s at worst, for case 0 |",
        "| attention backward at 490 TFLOP/s | MISSED: 250 TFLOP/s at worst, for case 1 |",
    ]


def test_bandwidth_counts_the_tensors_that_each_pass_moves(monkeypatch, capsys):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    goals = importlib.import_module("goals")
    gate = torch.randn(4, 64, dtype=torch.float64, requires_grad=True)
    cases = [
        goals.Case(label, lambda: (gate, gate), fk.swiglu, {}, label == "backward") for label in ("forward", "backward")
    ]
    monkeypatch.setattr(goals, "DEVICE", torch.device("cuda"))
    monkeypatch.setattr(goals, "describe_device", lambda _: SimpleNamespace(name="H100"))

    def said(**seconds):
        goals.bandwidth_goal("it", cases, {label: {"tuned": time, "clone": 2} for label, time in seconds.items()})
        return capsys.readouterr().out

    assert "not judged" in said(forward=3, backward=5)  # both are too small
    monkeypatch.setattr(goals, "BANDWIDTH_BOUND_BYTES", 0)
    assert "| met: 100.0% at worst" in said(forward=3)
    assert "| MISSED: 50.0% at worst, for backward" in said(forward=3, backward=10)


@pytest.fixture
def comparing(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    return importlib.import_module("comparing")


@pytest.mark.parametrize("backward", [False, True])
def test_default_and_tuned_keep_their_own_launches_from_the_first_call_on(comparing, monkeypatch, backward):
    def choices(*args, real=dispatch.choices):
        return [replace(call, source="exact" if tables.loaded() else "default") for call in real(*args)]

    def sources(name):
        with fk.trace() as calls:
            out = contenders[name](case, *(inputs := case.inputs()))
            contenders["tuned"](case, *case.inputs())  # another's turn comes between the passes
            del calls[-1]
            if backward:
                torch.autograd.grad(out, inputs, torch.ones_like(out))
        return [call.source for call in calls]

    case = comparing.Case(
        "", lambda: [torch.randn(4, 64, requires_grad=backward) for _ in "gu"], fk.swiglu, {}, backward
    )
    contenders = {name: comparing.Contender(name) for name in ("tuned", "default")}
    monkeypatch.setattr(dispatch, "choices", choices)
    tables.install(Table())
    try:
        with warnings.catch_warnings(action="ignore"):  # that the table is empty
            for each in contenders.values():
                each(case, *case.inputs())
        with monkeypatch.context() as patch:
            patch.delattr(dispatch, "choices")
            patch.delattr(tables, "switch")
            assert (sources("default"), sources("tuned")) == (["default"] * (1 + backward), ["exact"] * (1 + backward))
    finally:
        tables.install(None)


def test_a_wrong_peer_is_left_out_and_a_wrong_result_of_ours_stops_the_script(comparing):
    def case(label, ours, **peers):
        limits = {"pause": lambda x: time.sleep(0.02)}
        return comparing.Case(label, inputs, ours, {"eager": torch.sin, **peers}, True, limits)

    def inputs():
        return (torch.randn(8, 8, requires_grad=True),)

    first = case("first", torch.sin, other=torch.cos, broken=torch.mm, ways=[torch.mm, torch.sin])
    cases, timed = [first, case("second", torch.cos)], []
    with pytest.raises(SystemExit, match="second: tuned: wrong"):
        comparing.compare(cases, timed.append)
    ((_, times, noisy, notes),) = timed
    assert list(times) == ["tuned", "default", "eager", "ways", "pause"]
    assert times["pause"] >= 0.02  # its forward pass, in a round of backward passes
    assert [note.split(": ")[:2] for note in notes[:2]] == [
        ["other is left out", "wrong"],
        ["broken is left out", "crash"],
    ]
    assert len(notes) == 2 + noisy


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
