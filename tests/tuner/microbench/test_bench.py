"""`fusetune.bench`, with real workers."""

import csv
import ctypes
import importlib.util
import io
import json
import os
import pickle
import runpy
import shutil
import subprocess
import sys
import sysconfig
import threading
import time
from pathlib import Path

import pytest
import torch

import fusetune
from fusetune.microbench.shipping import Shipper
from fusetune_core.errors import InputError


def inputs(n, dtype, device):
    return (torch.randn(n, n, dtype=dtype, device=device),)


def softmax(x):
    return x.softmax(-1)


def by_candidate(result, **point):
    return {row["candidate"]: row for row in result.rows if point.items() <= row.items()}


def statuses(result, **point):
    return {name: row["status"] for name, row in by_candidate(result, **point).items()}


@pytest.fixture(scope="module")
def result():
    def slow(x):
        time.sleep(0.005)
        return (x.double().exp() / x.double().exp().sum(-1, keepdim=True)).to(x.dtype)

    def half_written(x):
        out = torch.empty_like(x)
        out[1:] = softmax(x)[1:]
        return out

    candidates = {
        "torch": softmax,
        "slow": slow,
        "=other|<axis>": lambda x: x.softmax(0),
        "half written": half_written,
        "in place": lambda x: x.copy_(softmax(x)),
        "in bf16": lambda x: softmax(x.bfloat16()).to(x.dtype),
        "raises": lambda x: x.nothing,
        "clone": torch.clone,
    }
    axes = {"n": [48], "dtype": ["bf16", torch.float32]}
    work = {"bytes": lambda n, dtype: 2 * n * n * dtype.itemsize, "flops": 1000}
    return fusetune.bench(candidates, inputs, axes, check={"clone": False}, **work)


def test_every_candidate_has_a_row_at_every_point_and_only_a_right_one_has_figures(result):
    expected = dict.fromkeys(("torch", "slow", "clone"), "ok") | {"raises": "crash"}
    expected |= dict.fromkeys(("=other|<axis>", "half written", "in place"), "wrong")
    assert statuses(result, dtype="bf16") == expected | {"in bf16": "ok"}
    assert statuses(result, dtype="fp32") == expected | {"in bf16": "wrong"}
    for row in result.rows:
        assert (row["time_us"] is None) == (row["speedup"] is None) == (row["status"] != "ok")
        assert row["checked"] == (row["candidate"] not in ("clone", "raises"))


def test_the_figures_of_a_row(result):
    first, slow = (by_candidate(result, dtype="fp32")[name] for name in ("torch", "slow"))
    assert (first["verdict"], first["speedup"]) == ("baseline", {"value": 1, "low": 1, "high": 1})
    assert slow["verdict"] == "slower"
    assert 5000 <= slow["time_us"]["low"] <= slow["time_us"]["value"] <= slow["time_us"]["high"]
    assert first["peak_bytes"] == 4 * 48 * 48 < slow["peak_bytes"]
    assert slow["gb_per_s"] == pytest.approx(8 * 48 * 48 / slow["time_us"]["value"] / 1e3)
    assert slow["flops_per_s"] == pytest.approx(1e9 / slow["time_us"]["value"])
    assert 0 < slow["roofline"] < first["roofline"]


def test_each_form_holds_every_row_and_keeps_names_as_text(result):
    assert json.loads(result.to_json()) == result.rows
    lines = list(csv.DictReader(io.StringIO(result.to_csv())))
    assert [line["candidate"] for line in lines[:3]] == ["torch", "slow", "'=other|<axis>"]
    assert float(lines[1]["speedup_low"]) == result.rows[1]["speedup"]["low"]
    table = [line for line in result.to_markdown().splitlines() if line.startswith("|")]
    assert len(table) == 2 + len(lines) == 2 + len(result.rows)
    assert r"| =other\|\<axis\> | wrong |" in table[4]
    assert "=other|&lt;axis&gt;" in result._repr_html_()
    assert "'Tensor' object has no attribute 'nothing' (test_bench.py, line" in str(result)
    assert {"torch", "slow"} <= {trace.name for trace in result.to_figure().data}


def test_a_crash_or_a_hang_costs_one_row():
    candidates = {"a": softmax, "dies": lambda x: ctypes.string_at(0), "hangs": lambda x: time.sleep(99), "b": softmax}
    found = fusetune.bench(candidates, inputs, {"n": 8}, timeout=2)
    assert statuses(found) == {"a": "ok", "dies": "crash", "hangs": "timeout", "b": "ok"}
    assert found.rows[-1]["speedup"]


def test_what_the_first_candidate_does_decides_the_check():
    weight = torch.randn(16, 16)
    cases = {  # the first, a right one and a wrong one
        "weights": (lambda x: x @ weight, lambda x: (x.double() @ weight.double()).float(), lambda x: x @ weight.T),
        "updates": (lambda x: x.mul_(2), lambda x: x.add_(x), lambda x: x.mul_(3)),
        "numbers": (lambda x: (x.sum().item(), 3), lambda x: (x.T.sum().item(), 3), lambda x: (x.sum().item(), 4)),
        "arrays": (lambda x: x.numpy() * 2, lambda x: x.numpy() + x.numpy(), lambda x: x.numpy()),
        "sparse": (lambda x: x.to_sparse(), lambda x: x.T.to_sparse().t(), lambda x: x.T.to_sparse()),
        "fails": (lambda x: 1 / 0, softmax, torch.neg),
        "random": (torch.randn_like, softmax, torch.neg),
        "nothing": (lambda x: None,) * 3,
    }

    def make(case):
        if case == "no inputs":
            raise MemoryError("too large")
        return case, torch.randn(16, 16)

    candidates = {
        name: lambda case, x, at=at: cases[case][at](x) for at, name in enumerate(("first", "right", "wrong"))
    }
    found = fusetune.bench(candidates, make, {"case": [*cases, "no inputs"]}, cache="warm")
    for case in list(cases)[:5]:
        assert statuses(found, case=case) == {"first": "ok", "right": "ok", "wrong": "wrong"}, str(found)
    for case in list(cases)[5:]:
        row = by_candidate(found, case=case)["wrong"]
        assert (row["status"], row["checked"], row["speedup"] is None) == ("ok", False, case == "fails"), found
    assert (
        "making the inputs failed: MemoryError: too large" in by_candidate(found, case="no inputs")["right"]["message"]
    )


def test_the_backward_pass_is_checked_and_timed_alone():
    def slow_forward(x):
        time.sleep(0.02)
        return x.sin()

    candidates = {
        "torch": torch.sin,
        "slow forward": slow_forward,
        "wrong gradient": lambda x: x.sin().detach() + (x - x.detach()),
        "wrong output": lambda x: x.sin() + 1,
        "compiled": torch.compile(lambda x: x.sin(), backend="aot_eager"),
        "roughly": lambda x: x.sin() * 1.001,
    }
    check = {"roughly": lambda ours, theirs: torch.allclose(ours, theirs, rtol=0.01)}
    found = fusetune.bench(candidates, inputs, {"n": [8]}, backward=True, check=check)
    assert statuses(found) == {name: "wrong" if "wrong" in name else "ok" for name in candidates}
    assert found.rows[1]["time_us"]["value"] < 20_000


def test_a_compiled_function_is_still_compiled_after_its_checks():
    def wasteful_if_eager(x):
        return x + (1 if torch.compiler.is_compiling() else torch.ones(1000)[0])

    compiled = torch.compile(wasteful_if_eager, backend="eager", fullgraph=True)
    found = fusetune.bench({"eager": wasteful_if_eager, "compiled": compiled}, inputs, {"n": [2]})
    assert [row["peak_bytes"] > 4000 for row in found.rows] == [True, False], str(found)


@pytest.mark.full
def test_a_compiled_candidate_is_one_more_and_runs_compiled():
    found = fusetune.bench({"chain": lambda x: (x.sin() * 2 + 1).cos()}, inputs, {"n": [64, 96]}, compile=True)
    for n in (64, 96):
        eager, compiled = by_candidate(found, n=n).values()
        assert (compiled["candidate"], compiled["status"]) == ("chain (compiled)", "ok")
        assert compiled["peak_bytes"] == 4 * n * n < eager["peak_bytes"]


def test_a_decorated_function_of_a_script_can_be_sent():
    tuned = runpy.run_path(str(Path(__file__).parents[3] / "examples/cpu_softmax.py"))["softmax"]
    sent, x = pickle.loads(Shipper("").pack("softmax", tuned)), torch.randn(4, 8)
    torch.testing.assert_close(sent(x, 1.0), softmax(x))


EXTENSION = """
#include <Python.h>
static PyObject *same(PyObject *, PyObject *x) { return Py_NewRef(x); }
static PyMethodDef methods[] = {{"same", same, METH_O}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "loose", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_loose() { return PyModule_Create(&definition); }
"""


def test_an_extension_that_no_import_would_find(tmp_path):
    headers = sysconfig.get_path("include")
    if not (shutil.which("g++") and os.path.exists(f"{headers}/Python.h")):
        pytest.skip("it needs g++ and Python's headers")
    command = ["g++", "-shared", "-fPIC", f"-I{headers}", "-xc++", "-", "-o", tmp_path / "loose.so"]
    subprocess.run(command, input=EXTENSION, text=True, check=True)
    loose = importlib.util.module_from_spec(importlib.util.spec_from_file_location("loose", tmp_path / "loose.so"))
    found = fusetune.bench({"direct": loose.same, "wrapped": lambda x: loose.same(x)}, inputs, {"n": [2]})
    assert statuses(found) == {"direct": "ok", "wrapped": "ok"}, str(found)


CELL = """
import torch, triton, triton.language as tl, fusetune

@triton.jit
def kernel(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 1)

def source(x):
    assert "tl.store" in kernel.src
    return x + 1

print("once", flush=True)
result = fusetune.bench({"a": lambda x: x + 1, "b": source}, lambda shape: torch.ones(shape), {"shape": [(2, 3)]})
print([(row["shape"], row["status"]) for row in result.rows])
"""


def test_from_code_that_is_in_no_file_and_has_no_guard(tmp_path):
    pytest.importorskip("triton")
    code = f"""
import linecache
linecache.cache["<cell 1>"] = 0, None, {CELL.splitlines(True)!r}, "<cell 1>"
exec(compile({CELL!r}, "<cell 1>", "exec"))
"""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout == "once\n[((2, 3), 'ok'), ((2, 3), 'ok')]\n", done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"candidates": {}}, "1 to 64 names"),
        ({"candidates": {"a": 3}}, "a must be a function"),
        ({"candidates": {"a\n": softmax}}, "printable text"),
        ({"candidates": {"a": lambda x, lock=threading.Lock(): x}}, "a cannot be sent to the worker"),  # noqa: B008
        ({"axes": {"n": []}}, "has no values"),
        ({"axes": {"n": [1], "m": [1]}}, "has no parameter m"),
        ({"axes": {}}, r"inputs must take \(dtype, device\)"),
        ({"axes": {"n": [1], "status": [1]}}, "cannot be named status"),
        ({"axes": {"n": [1], "dtype": ["bf17"]}}, "bf17"),
        ({"axes": {"n": range(10**12)}}, "limit of 10,000"),
        ({"cache": "hot"}, "hot"),
        ({"compile": "b"}, "candidate"),
        ({"bytes": -1}, "bytes must be a number"),
        ({"flops": lambda n: n / 0}, "flops failed: ZeroDivisionError"),
        ({"device": "tpu"}, "a device is"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_arguments_are_named(given, cause):
    with pytest.raises(InputError, match=cause):
        fusetune.bench(**{"candidates": {"a": softmax}, "inputs": inputs, "axes": {"n": [4]}} | given)
