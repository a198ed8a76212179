"""`fk.patch_triton` with Triton's real compiler and autotuner, on a stand-in driver. Each case runs in one child."""

import multiprocessing
import sys
import types
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import fusetune_kernels as fk
from fusetune_core.errors import FusetuneError, FusetuneWarning
from fusetune_core.table import Ban, Entry, Table
from fusetune_core.types import Config
from fusetune_kernels.external.adopted.naming import environment_of
from fusetune_kernels.runtime import tables
from support.user_kernels import call_in_file

triton = pytest.importorskip("triton")
standin = pytest.importorskip("fusetune.aot.standin")
tl = triton.language


def copy(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n), at < n)


def library(blocks=(32, 64, 128), name="kernel", **options):
    """A tuner that a module holds. Its timing prefers the largest BLOCK, and counts its calls."""

    def do_bench(call, quantiles):
        tuner.timed += 1
        return [-tuner.timed] * 3

    module = sys.modules.setdefault("library", types.ModuleType("library"))
    configs = [triton.Config({"BLOCK": size}) for size in blocks]
    tuner = triton.autotune(configs, key=[], do_bench=do_bench, **options)(triton.jit(copy))
    module.__file__, tuner.timed = "library.py", 0
    setattr(module, name, tuner)
    return tuner


def launch(tuner, n=1024):
    x = torch.empty(n)
    tuner[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, torch.empty(n), n)
    return tuner.best_config.kwargs["BLOCK"]


def config(block, kind="triton", warps=4):
    return Config.of(kind, {"BLOCK": block, "num_warps": warps, "num_stages": 3})


def load(tuner, chosen=None, banned=None):
    fk.patch_triton("first")
    with fk.trace() as calls:
        launch(tuner)
    problem, device = calls[0].problem, calls[0].device
    entries = [Entry(problem, device, environment_of(tuner), chosen)] if chosen else []
    tables.install(Table(entries, [Ban(problem.kernel, banned)] if banned else []))
    fk.patch_triton("tune")
    return problem


def a_hit_times_nothing_and_a_miss_follows_the_rule():
    tuner = library()
    assert load(tuner, config(64)).kernel == "library.kernel"
    assert ([launch(tuner), launch(tuner, 4000)], tuner.timed) == ([64, 64], 0)
    assert (launch(tuner, 1 << 20), tuner.timed) == (128, 3)
    fk.patch_triton("first")
    assert launch(tuner, 1 << 20) == 32
    fk.patch_triton("error")
    with pytest.raises(FusetuneError, match="no usable config"):
        launch(tuner, 1 << 20)
    assert launch(library([256], "single")) == 256


def the_pruner_and_a_new_list_overrule_the_table():
    tuner = library(prune_configs_by={"early_config_prune": lambda configs, named, **_: configs[: named["n"] // 512]})
    load(tuner, config(64))
    assert [launch(tuner), launch(tuner, 600)] == [64, 32]
    first, tuner.configs = tuner.configs, [triton.Config({"BLOCK": 16})]
    assert launch(tuner) == 16
    tuner.configs = first
    assert launch(tuner) == 64


def expanded_warps_are_launched_unless_the_pruner_objects():
    def few_warps(configs, named, **_):
        return [each for each in configs if each.num_warps < 16]

    tuner = library(prune_configs_by={"early_config_prune": few_warps})
    driver = standin.activate("sm_90")
    for warps, expected in ((8, 8), (16, 4)):
        load(tuner, config(64, "expanded", warps))
        launch(tuner)
        assert driver.launched[-1].binary.metadata.num_warps == expected
    assert [each.num_warps for each in tuner.configs] == [4] * 3


def triton_does_not_pick_a_banned_config():
    tuner = library()
    load(tuner, banned=config(128))
    with pytest.warns(FusetuneWarning, match="has nothing"):
        assert launch(tuner) == 64


def layers_and_another_devices_entries_reach_a_librarys_kernel():
    tuner = library()
    load(tuner, config(32))
    site = tables.loaded().table
    other = replace(site.entries[0].device, name="Other", units=7)
    theirs = Table([replace(site.entries[0], device=other, config=config(64))])
    fk.load_configs([site, Table([replace(site.entries[0], config=config(128))])])
    assert launch(tuner) == 128
    fk.load_configs(theirs, entries_from="Other")
    with fk.trace() as calls:
        assert (launch(tuner), tuner.timed) == (64, 0)
    assert calls[0].entries_from == other
    fk.load_configs([theirs, Table(bans=[Ban("library.kernel", config(128), None, other)])], entries_from=other)
    assert launch(tuner, 1 << 20) == 64  # on a miss, Triton leaves out what the other device bans


def a_tables_config_that_cannot_launch_gives_way():
    tuner = library([32, 48])
    load(tuner, config(48))
    fk.patch_triton("first")
    with pytest.warns(FusetuneWarning, match="BLOCK=48.*failed"):
        assert launch(tuner) == 32


def two_tuners_of_one_function_have_two_names_and_threads_share_one():
    first, second = library(name="first"), library(name="second")
    assert [load(each, config(64)).kernel for each in (first, second)] == ["library.first", "library.second"]
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda n: launch(second, n), range(1024, 4096, 16))) == {64}


def under_torch_compile_the_graph_that_runs_eagerly_takes_the_tables_config():
    """Inductor, which needs a card, does its own tuning instead."""
    from unittest import mock

    import torch.utils._triton

    tuner = library()
    load(tuner, config(64))

    def step(x):
        out = torch.empty_like(x)
        tuner[lambda meta: (triton.cdiv(1024, meta["BLOCK"]),)](x, out, 1024)
        return out

    driver = standin.activate("sm_90")
    with mock.patch.object(torch.utils._triton, "has_triton", lambda: True):
        torch.compile(step, backend="aot_eager", fullgraph=True)(torch.empty(1024))
    assert (driver.launched[-1].grid, tuner.timed) == ((16, 1, 1), 0)


CASES = [name for name, value in list(globals().items()) if name.count("_") > 4 and callable(value)]


@pytest.fixture(scope="module")
def child():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), standin.activate, ("sm_90",)) as pool:
        yield pool


@pytest.mark.parametrize("case", CASES)
def test_with_a_stand_in_driver(child, case):
    child.submit(call_in_file, __file__, case, ()).result()
