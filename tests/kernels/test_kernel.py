"""A user's own `Kernel` is callable: its calls find their problem, read the table, and fall back."""

import copy
import subprocess
import sys
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune_core.errors import FusetuneWarning, InputError
from fusetune_core.table import Entry, Table
from fusetune_core.types import Config
from fusetune_kernels.registry import find_kernel
from fusetune_kernels.runtime import tables
from fusetune_kernels.runtime.devices import describe_device
from support.conformance import EXAMPLE, USERS, described

CPU = describe_device(torch.device("cpu"))
swish = USERS["with a backward pass"]


def scaling(reference=lambda problem, x, by: x * by, launch=lambda x, by: x * by, **more):
    return described(
        "scaling", lambda p, device: (torch.randn(p["rows"], p["columns"], device=device), 2), reference, launch, **more
    )


def traced(kernel, *args):
    with fk.trace() as calls:
        kernel(*args)
    return calls[0]


def test_the_example_is_short_and_is_tuned_recorded_and_used(tmp_path, monkeypatch):
    assert len(EXAMPLE.read_text().splitlines()) < 80
    monkeypatch.chdir(tmp_path)
    sweep = [f"{EXAMPLE}:swish", "--pass", "forward,backward", "--rows", "64", "--columns", "8", "--trials", "2"]
    subprocess.run([sys.executable, "-m", "fusetune", "run", *sweep, "-o", "configs.json"], check=True)
    fk.load_configs("configs.json")
    for rows, source in ((64, "exact"), (80, "nearest")):
        x = torch.randn(rows, 8, requires_grad=True)
        with fk.trace() as calls:
            torch.compile(lambda x: swish(x, 1.5).sum(), backend="aot_eager", fullgraph=True)(x).backward()
        assert [(call.problem.pass_, call.source) for call in calls] == [("forward", source), ("backward", source)]
        assert_close(x.grad, torch.autograd.grad((x * (1.5 * x).sigmoid()).sum(), x)[0])


def test_the_table_decides_each_call():
    kernel, x = scaling(), torch.randn(6, 4)
    assert traced(kernel, x, 2).config == Config.of("pointers", {"block": 1})
    tuned = Config.of("pointers", {"block": 2})
    tables.install(Table([Entry(kernel.problem({"rows": 6}), CPU, kernel.environment(CPU), tuned, 1.0, 1.0)]))
    for _ in range(2):
        assert (traced(kernel, x, 2).config, traced(kernel, x, 2).source) == (tuned, "exact")


def test_every_point_is_found_from_its_own_inputs():
    def make_inputs(p, device):
        x = torch.randn(
            p["rows"] + 1,
            2 * p["pairs"],
            dtype=getattr(torch, {"fp32": "float", "bf16": "bfloat16"}[p.dtype]),
            device=device,
        )
        x = x.T.contiguous().T if p["layout"] == "columns" else x
        return x, torch.randn(2 * p["pairs"], device=device) if p["bias"] else None, p["mode"], p["scale"], 1e-5

    axes = (
        fk.Axis("dtype", "fp32", "option", ("fp32", "bf16")),
        *(fk.Axis("rows", 8), fk.Axis("pairs", 4), fk.Axis("scale", 0.5, "option"), fk.Axis("bias", False, "option")),
        *(fk.Axis("layout", "rows", "layout", ("rows", "columns")), fk.Axis("mode", "a", "option", ("a", "b"))),
    )
    kernel = described("many", make_inputs, None, None, axes=axes)
    for point in (
        {},
        {"rows": 3, "pairs": 7, "scale": 0.3},
        {"dtype": "bf16", "bias": True, "layout": "columns", "mode": "b"},
    ):
        problem = kernel.problem(point)
        assert kernel.problem_for(*make_inputs(problem, "cpu")[:-1], 1e-3) == problem


@pytest.mark.parametrize("args", [(torch.ones(2, 3, 4), 2), (torch.ones(2, 3).double(), 2), (torch.ones(2, 3),)])
def test_a_call_that_no_point_has_is_refused(args):
    with pytest.raises(InputError, match=r"no problem of scaling has .* make_inputs gives .*`describe`"):
        scaling()(*args)


def test_describe_takes_any_call_and_normalize_applies():
    kernel = scaling(
        describe=lambda x, by: {"rows": np.int64(x.numel() // x.shape[-1]), "columns": x.shape[-1]},
        normalize=lambda point: point | {"rows": max(point["rows"], 8)},
    )
    assert traced(kernel, torch.ones(2, 3, 4), 2).problem == kernel.problem({"rows": 6, "columns": 4})


def test_equal_numbers_of_other_types_are_other_calls():
    baked = fk.Implementation("baked", lambda problem, params, x, by: lambda x, _: x.long() * by)
    kernel, x = replace(scaling(), implementations=(baked,)), torch.ones(2, 2)
    for _ in range(2):
        assert [kernel(x, by).dtype for by in (1, 1.0, True, np.float32(1))] == [torch.int64, torch.float32] * 2


@pytest.mark.parametrize("value", [[1], {}, (torch.ones(1),), np.ones(1)], ids=repr)
def test_a_value_that_could_change_unseen_is_refused(value):
    with pytest.raises(InputError, match="values that cannot change"):
        scaling()(torch.ones(2, 2), value)


class Pair(NamedTuple):
    by: float
    name: str


@dataclass(frozen=True)
class Frozen:
    by: int
    dtype: torch.dtype


@pytest.mark.parametrize("make", [lambda by: Pair(by / 2, "a\nb"), lambda by: Frozen(by, torch.float32)])
def test_options_and_sizes_change_under_torch_compile(make):
    kernel = scaling(
        lambda problem, x, options: x * options.by / problem["rows"], lambda x, options: x * options.by / len(x)
    )
    compiled = torch.compile(kernel, backend="aot_eager", fullgraph=True)
    for rows in (3, 4, 5, 6):
        x = torch.randn(rows, 4, requires_grad=True)
        compiled(x, make(rows)).sum().backward()
        assert_close(x.grad, torch.full_like(x, make(rows).by / rows))


def test_one_graph_serves_every_size_and_namesakes_stay_apart():
    graphs, first, second = [], scaling(), scaling(lambda problem, x, by: x + by, lambda x, by: x + by)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda kernel, x: kernel(x, 3), backend=backend, fullgraph=True, dynamic=True)
    for rows in (3, 5, 9):
        assert_close(compiled(first, torch.ones(rows, 4)), torch.full((rows, 4), 3.0))
    assert len(graphs) == 1
    assert_close(compiled(second, torch.ones(3, 4)), torch.full((3, 4), 4.0))


def test_inductor_takes_a_result_that_aliases_an_input():
    kernel, x = scaling(lambda problem, x, by: x.T, lambda x, by: x.T), torch.randn(3, 4)
    assert_close(torch.compile(lambda x: kernel(x, 2).add_(1), fullgraph=True)(x.clone()), x.T + 1)


def test_autocast_does_not_reach_an_implementation():
    kernel, x = scaling(lambda problem, x, by: x @ x.T, lambda x, by: x @ x.T), torch.randn(3, 4, requires_grad=True)
    with torch.autocast("cpu"):
        results = [kernel(x, 2), kernel(x, 2), torch.compile(kernel, backend="aot_eager", fullgraph=True)(x, 2)]
        gradient = torch.autograd.grad(results[0].sum(), x)
    assert_close(results, [x @ x.T] * 3)
    assert_close(gradient, torch.autograd.grad((x @ x.T).sum(), x))


def test_an_update_that_fails_halfway_is_undone_before_the_next_implementation():
    def broken(x, y, scale):
        x[0] += 1
        raise RuntimeError("halfway")

    kernel = USERS["in place"]
    kernel = replace(kernel, implementations=(fk.Implementation("broken", lambda *_: broken), *kernel.implementations))
    x = torch.zeros(2, 2)
    with pytest.warns(FusetuneWarning, match="halfway"):
        kernel(x, torch.ones(2, 2), 1.0)
    assert_close(x, torch.ones(2, 2))


def test_where_no_implementation_runs_the_reference_does():
    kernel = replace(scaling(), implementations=(fk.Implementation("gpu", None, devices=("cuda",)),))
    assert traced(kernel, torch.ones(2, 2), 3).config.implementation == "reference"
    assert_close(kernel(torch.ones(2, 2), 3), torch.full((2, 2), 3.0))


def test_a_copied_model_calls_the_same_kernel():
    assert copy.deepcopy({"kernel": swish})["kernel"] is swish


@pytest.mark.parametrize("name", ["rope", "rms_norm", "glu"])
def test_a_sweep_streams_only_large_outputs_and_a_stored_config_any(name):
    kernel, device = find_kernel(name), CPU
    small, large = (kernel.problem({"seq_len": length}) for length in (16, 16384))
    tried = [{params["streaming"] for params in kernel.spaces(p, device)["numba"]} for p in (small, large)]
    assert tried == [{False}, {False, True}]
    assert kernel.accepts(small, device, Config.of("numba", kernel.default(small, device).params | {"streaming": True}))
