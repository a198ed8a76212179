"""`@fk.autotune` on plain functions, and the whole loop on the CPU example."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fusetune_kernels as fk
from fusetune_core.errors import FusetuneWarning, InputError
from fusetune_core.table import Table
from fusetune_core.types import Config
from fusetune_kernels.registry import find_kernel
from fusetune_kernels.runtime.devices import describe_device
from support.sweeps import QUIETLY
from support.user_kernels import CPU, EXAMPLES, load_table

SOFTMAX = EXAMPLES / "cpu_softmax.py"


def scaler(**changes):
    def scaled(x, N, twice=False, *, factor, **_):
        if factor == 0:
            raise RuntimeError("no such factor")
        return x * factor

    options = {
        "configs": fk.Space({"factor": [2.0, 3.0, 0]}),
        "key": ["N", "twice"],
        "axes": {"N": 4, "twice": False},
        "make_inputs": lambda N, twice, dtype, device: (torch.ones(N, dtype=dtype, device=device), N, twice),
        "reference": lambda x, N, twice=False: -x,
    }
    return fk.autotune(**options | changes)(scaled)


def factor(value):
    return Config.of("function", {"factor": value})


def test_calls_follow_the_table_however_arguments_are_passed():
    scaled, x = scaler(), torch.ones(1)
    assert scaled(x, 4).item() == 2
    load_table(scaled.description, {"n": 4}, factor(3))
    assert [scaled(x, 4).item(), scaled(N=4, x=x).item(), scaled(x, 5, 0).item()] == [3, 3, 3]
    assert [scaled(x, 4, twice=True).item(), scaled(x.half(), 4).item(), scaled(x, 4000).item()] == [2, 2, 2]
    load_table(scaled.description, {"n": 4}, Config("torch"))
    assert scaled(x, 4).item() == -1


def test_a_table_cannot_break_a_call():
    scaled, x = scaler(), torch.ones(1)
    load_table(scaled.description, {}, factor(0))
    with pytest.warns(FusetuneWarning, match="no such factor"):
        assert scaled(x, 4).item() == 2
    for foreign in (factor(5), Config.of("triton", {"factor": 3}), Config.of("function", {"other": 3})):
        load_table(scaled.description, {}, foreign)
        assert scaled(x, 4).item() == 2


def test_a_table_loaded_after_torch_compile_takes_effect():
    scaled, x = scaler(), torch.ones(1, requires_grad=True)
    compiled = torch.compile(lambda x: scaled(x + 1, 4) + 1, backend="eager")
    assert compiled(x).item() == 5
    load_table(scaled.description, {}, factor(3))
    assert compiled(x).item() == 7
    assert torch.autograd.grad(compiled(x), x)[0].item() == 3


def test_a_list_keeps_values_that_a_table_cannot_hold():
    scaled = scaler(configs=[{"factor": 2, "shape": (1, 2)}, {"factor": 3, "shape": None, "extra": 1}])
    kernel = scaled.description
    configs = [Config.of("function", p) for p in kernel.spaces(kernel.problem({}), describe_device(CPU))["function"]]
    assert [str(config) for config in configs] == [
        "function extra=1 factor=3 shape=None",
        "function extra=unset factor=2 shape=(1, 2)",
    ]
    load_table(kernel, {}, configs[0])
    assert scaled(torch.ones(1), 4).item() == 3


def trial(scaled, config):
    kernel = scaled.description
    inputs = kernel.make_inputs(kernel.problem({}), CPU)
    return kernel.prepare(kernel.problem({}), config, *inputs)(*inputs)


def test_a_trial_forces_its_config_on_its_own_thread_only():
    def call(x, *rest):
        with ThreadPoolExecutor(1) as other:
            return scaled(x, *rest)[0].item(), other.submit(scaled, x, *rest).result()[0].item()

    scaled = scaler(call=call)
    assert trial(scaled, factor(3)) == (3, 2)
    with pytest.raises(RuntimeError, match="no such factor"):
        trial(scaled, factor(0))


def test_a_trial_must_launch_the_problem_that_it_is_stored_under():
    with pytest.raises(InputError, match=r"made for scaled forward fp32 n=4 .* launch of scaled forward fp32 n=9"):
        trial(scaler(make_inputs=lambda **_: (torch.ones(9), 9)), factor(2))
    with pytest.raises(InputError, match="never launched"):
        trial(scaler(call=lambda x, *_: x), factor(2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": ["n", "twice"]}, "unknown argument in key 'n'"),
        ({"key": ["N"]}, "they need the same names"),
        ({"axes": {"N": [1, 2], "twice": False}}, "one default value"),
        ({"axes": {"N": 4, "twice": False, "dtype": "fp31"}}, "unknown dtype"),
        ({"axes": {"N": 4, "n": 4}}, "more than their case"),
        ({"configs": []}, "at least one"),
        ({"configs": {"factor": [1]}}, "must be an fk.Space"),
        ({"configs": [3]}, "triton.Config or a dict"),
        ({"configs": fk.Space({"factor": [None]})}, "values of factor"),
        ({"configs": fk.Space({"factor": []})}, "is empty"),
        ({"default": {"factor": 9}}, "not one of the configs"),
        ({"restore_value": ["y"]}, "unknown argument 'y'"),
        ({"prune_configs_by": {"early_config_prune": print}}, "needs a list"),
    ],
)
def test_mistakes_in_the_decorator(changes, message):
    with pytest.raises(InputError, match=message):
        scaler(**changes)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_config_that_fails_halfway_through_an_update_is_undone(by_name):
    @fk.autotune([{"ok": False}, {"ok": True}], [], axes={}, make_inputs=print, reference=print, mutates=[0])
    def increment(x, *, ok):
        x[:2] += 1
        assert ok
        x[2:] += 1

    x = torch.zeros(4)
    with pytest.warns(FusetuneWarning):
        increment(x=x) if by_name else increment(x)
    assert (x.tolist(), increment.best_config) == ([1] * 4, {"ok": True})


def test_the_reference_runs_when_every_config_fails():
    with pytest.warns(FusetuneWarning, match="no such factor"):
        assert scaler(configs=[{"factor": 0}])(torch.ones(1), 4).item() == -1


def test_a_function_is_given_memory_that_holds_the_values():
    @fk.autotune([{"unused": 1}], [], axes={}, make_inputs=print, reference=print)
    def total(x, *, unused):
        return x.numpy().sum()

    assert (total(torch.ones(3)._neg_view()), total(x=torch._efficientzerotensor(3))) == (-3, 0)


def test_mistakes_in_a_call():
    scaled, x = scaler(), torch.ones(1)
    for call, message in [
        (lambda: scaled(x), "N is missing"),
        (lambda: scaled(1, 4), "needs a tensor"),
        (lambda: scaled(x, x), "not a tensor"),
        (lambda: scaled(x, 4, factor=3), "factor comes from the config"),
        (lambda: scaled[(1,)], "takes no grid"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_every_config_of_the_example_is_right(dtype):
    kernel = find_kernel(f"{SOFTMAX}:softmax")
    problem = kernel.problem({"rows": 70, "columns": 33, "dtype": dtype})
    inputs = kernel.make_inputs(problem, CPU)
    for params in kernel.spaces(problem, describe_device(CPU))["function"]:
        result = kernel.prepare(problem, Config.of("function", params), *inputs)(*inputs)
        torch.testing.assert_close(result, kernel.reference(problem, *inputs))


def test_the_example_is_tuned_exported_replayed_and_used(tmp_path):
    def tune(*words):
        done = subprocess.run([sys.executable, "-c", QUIETLY, *words], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    tune("run", f"{SOFTMAX}:softmax", "--rows=48", "--columns=32", "--trials=4", "--device=cpu")
    tune("export", "-o", "configs.json")
    tune("export", "--format=replay", "-o", "space.csv")
    assert json.loads(tune("replay", "space.csv", "--trials=20", "--seeds=1", "--json"))[0]["score"] == 1

    (entry,) = Table.read(tmp_path / "configs.json").entries
    find_kernel(f"{SOFTMAX}:softmax")
    fk.load_configs(tmp_path / "configs.json")
    scores = torch.randn(48, 32)
    with fk.trace() as calls:
        result = sys.modules["cpu_softmax"].softmax(scores, 0.5)
    torch.testing.assert_close(result, torch.softmax(scores * 0.5, -1))
    assert [(call.config, call.source) for call in calls] == [(entry.config, "exact")]
