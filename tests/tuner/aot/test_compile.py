import json
import os
import subprocess
import sys
from concurrent.futures import wait
from pathlib import Path

import pytest
import torch

from fusetune.aot.targets import TARGETS, find_target
from fusetune.store import open_store
from fusetune_core.types import Config
from fusetune_kernels.registry import find_kernel
from support import faulty, libcuda
from support.fake_cuda import StandInWorker

pytest.importorskip("triton")
SUPPORT = Path(faulty.__file__).parent
TILES = f"{SUPPORT / 'tiles.py'}:tiles"


def tune(folder, *words):
    environment = {**os.environ, "TRITON_CACHE_DIR": str(folder / "cache")}
    command = [sys.executable, "-m", "fusetune", "compile", *words]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


@pytest.fixture(scope="module")
def report(folder):
    done = tune(folder, TILES, "--target", "sm_90", "--all", "--json", "--jobs", "1")
    assert done.returncode == 0, done.stderr
    return {row["config"]["params"]["mode"]: row for row in json.loads(done.stdout)}


def test_it_reports_what_each_binary_uses(report):
    wide, narrow = report["wide"], report["narrow"]
    assert (wide["default"], wide["load_bits"], wide["store_bits"], wide["shared_bytes"]) == (True, 128, 128, 0)
    assert (narrow["default"], narrow["load_bits"], narrow["store_bits"]) == (False, 32, 32)
    assert report["cosine"]["load_bits"] == 128
    assert 0 < wide["registers"] <= 32
    assert wide["spill_bytes"] == report["cosine"]["spill_bytes"] == 0 < report["spills"]["spill_bytes"]
    assert report["too_much_shared"]["shared_bytes"] > TARGETS["sm_90"].shared_bytes
    assert "power of 2" in report["bad_code"]["message"]


def test_only_what_holds_on_a_real_card_is_stored(report, folder):
    kernel = find_kernel(TILES)
    with open_store(folder / "fusetune.db") as store:
        builds = store.builds(kernel.problem({}), "sm_90", kernel.environment(TARGETS["sm_90"].device))
    assert {build.config.params["mode"]: build.status for build in builds} == {
        **dict.fromkeys(("wide", "narrow", "cosine", "spills"), "ok"),
        **dict.fromkeys(("too_much_shared", "tall_grid"), "out_of_resources"),
        "bad_code": "compile_error",
    }
    assert report["needs_values"]["status"] == "unknown"


LAUNCH = """
import sys, torch, triton
from fusetune_core.types import Config
from fusetune_kernels.registry import find_kernel
from support.libcuda import FakeCuda

cuda, kernel, x = FakeCuda(sys.argv[1]), find_kernel(sys.argv[2]), torch.zeros(1 << 20)
triton.knobs.compilation.listener = lambda cache_hit, **rest: print(cache_hit)
for each in (x, x[1:]):
    kernel.prepare(kernel.problem({}), Config.of("triton", {"mode": "wide"}), each)(each)
"""


@pytest.mark.skipif(libcuda.COMPILER is None or torch.cuda.is_available(), reason="needs the fake libcuda")
def test_the_real_driver_finds_the_binary_in_the_cache(report, folder):
    environment = {**os.environ, "TRITON_CACHE_DIR": str(folder / "cache")}
    hits = subprocess.check_output([sys.executable, "-c", LAUNCH, folder, TILES], cwd=SUPPORT.parent, env=environment)
    assert hits.split() == [b"True", b"False"]  # a misaligned call is another binary


def test_a_default_that_cannot_launch_exits_1_and_amd_has_its_own_limits(folder):
    done = tune(folder, TILES, "--target", "SM_80,gfx942", "--first", "tall_grid", "--trials", "1", "--jobs", "1")
    rows = {line.split()[0]: line.split()[4:] for line in done.stdout.splitlines() if "(default)" in line}
    assert done.returncode == 1
    assert rows["sm_80"] == ["out_of_resources"]
    assert rows["gfx942"][0] == "ok"
    assert rows["gfx942"][2:] == ["0", "0", "64", "64"]


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["rope", "--target", "sm_91"], "Did you mean 'sm_90'"),
        (["rope", "--target", "sm_90", "--all", "--trials", "3"], "not both"),
        ([faulty.ref(), "--target", "sm_90"], "nothing to compile"),
    ],
)
def test_bad_input_changes_nothing(tmp_path, words, says):
    done = tune(tmp_path, *words)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert says in done.stderr
    assert "Traceback" not in done.stderr


def test_a_target_has_several_spellings():
    assert {find_target(name).device.arch for name in ("sm90", "SM_90a", " h100 ")} == {"sm_90"}


def test_access_widths_in_the_forms_that_small_kernels_do_not_emit():
    from fusetune.aot.binaries import access_widths

    assert access_widths(
        "ld.global.L1::evict_last.L2::cache_hint.v2.b32 { %r1, %r2 }, [ %rd1 ];\nst.shared.v4.b32 ["
    ) == (64, 0)
    assert access_widths("cp.async.cg.shared.global [ %r1 + 0 ], [ %rd2 + 0 ], 0x10, %r3;") == (128, 0)
    assert access_widths("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rd1") == (0, 128)
    assert access_widths("global_load_ushort v1\nbuffer_store_dwordx4 v[0:3]") == (16, 128)


def test_a_wide_weight_does_not_hide_a_narrow_input_nor_a_statistic_a_wide_one():
    from fusetune.aot.binaries import access_widths

    def loads(count, kind):
        return "".join(f"ld.global.{kind} {{ %r1 }}, [ %rd{n} + 0 ];\n" for n in range(count))

    assert access_widths(loads(16, "b16") + loads(8, "v4.b32")) == (16, 0)  # bf16 rows, with an fp32 weight and bias
    assert access_widths(loads(3, "v4.b32") + 16 * loads(2, "b32")) == (128, 0)


def test_a_gpu_worker_compiles_ahead_in_the_background(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("fusetune.aot.worker.affordable_workers", lambda: 4)  # two cores for each of two cards
    configs = [Config.of("triton", {"mode": mode}) for mode in ("wide", "bad_code", "narrow", "wide")]
    with StandInWorker("cuda:0") as worker:
        assert worker.lookahead == 1
        worker.compile_ahead(TILES, find_kernel(TILES).problem({}), configs)
        assert len(wait(worker._ahead.values()).done) == 3
    assert len(list(tmp_path.glob("*/*.cubin"))) == 2
