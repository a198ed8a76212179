"""Published libraries, unedited, in the interpreter: flash-linear-attention and Liger."""

import json
import sys
from pathlib import Path

import pytest
import torch

from fusetune_core.shapes import read_recording
from fusetune_core.table import Entry, Table
from fusetune_kernels.runtime.devices import describe_device
from support.adopting import Job

LAYER = Path(__file__).parents[3] / "examples/fla_layer.py"
# Counts what reaches Triton's own `run` or timing, from underneath the hook.
COUNTING = f"""
import runpy, sys, triton
from triton.runtime.autotuner import Autotuner
import fusetune_kernels as fk

Autotuner._bench = None
launches, run = [], Autotuner.run
Autotuner.run = lambda *args, **keywords: launches.append(1) or run(*args, **keywords)
with fk.trace() as calls:
    runpy.run_path({str(LAYER)!r}, run_name="__main__")
print(len(launches), *(call.source for call in calls))
"""
LIGER = """
import torch
from liger_kernel.ops.mlp import gemm_swiglu

x, gate, up = torch.randn(1, 40, 32), torch.randn(48, 32), torch.randn(48, 32)
out, _ = gemm_swiglu(x, gate, up, 1.0)
torch.testing.assert_close(out[..., :48], torch.nn.functional.silu(x @ gate.T) * (x @ up.T), rtol=1e-4, atol=1e-4)
"""


@pytest.fixture(scope="module")
def fla(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("fla"))
    job.tune("record", "-o", "shapes.jsonl", "--", sys.executable, LAYER, "--save", "recorded.pt")
    job.recording = read_recording(job.folder / "shapes.jsonl")
    return job


def test_no_config_of_the_gated_delta_rule_is_called_wrong(fla):
    assert not fla.recording.reasons and fla.recording.launches.keys() == fla.recording.calls.keys()
    rows = fla.audit("shapes.jsonl")
    assert {row["status"] for row in rows} == {"ok"} and len(rows) > 100
    assert len({json.dumps(row["problem"]) for row in rows}) == len(fla.recording.launches)
    assert {name for row in rows for name in row["not_comparable"]} == {"dv"}


def test_the_layer_takes_every_config_from_a_table_and_gives_the_same_result(fla):
    from fusetune_core.types import Config, Environment

    device, unknown = describe_device(torch.device("cpu")), Environment("", "", "")
    last = {
        p: Config.of("triton", launches[0]["configs"][-1]["params"]) for p, launches in fla.recording.launches.items()
    }
    Table([Entry(problem, device, unknown, config) for problem, config in last.items()]).write(fla.folder / "last.json")
    options = "--configs", "last.json", "--on-miss", "error"
    count, *sources = fla.tune("exec", *options, sys.executable, "-c", COUNTING, "--save", "frozen.pt").stdout.split()
    assert sources == ["exact"] * int(count) and int(count) == sum(fla.recording.calls.values())
    results = (torch.load(fla.folder / name) for name in ("frozen.pt", "recorded.pt"))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def compiled(fla, *args):
    rows = json.loads(fla.tune("compile", "shapes.jsonl", "--target", "sm_90", *args, "--json").stdout)
    assert all(row["status"] in ("ok", "out_of_resources") or "pruner" in row["message"] for row in rows), rows
    assert all(row["registers"] for row in rows if row["status"] == "ok")
    return rows


def test_one_kernel_compiles_for_sm_90(fla):
    rows = compiled(fla, "--kernel", "chunk_local_cumsum_scalar_kernel", "--reverse", "true", "--jobs", 1)
    assert [row["status"] for row in rows] == ["ok"] * 8


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_every_config_compiles_for_sm_90(fla):
    assert len(compiled(fla)) == sum(len(launches[0]["configs"]) for launches in fla.recording.launches.values())


def test_ligers_kernel_with_descriptors_and_pre_hooks(job):
    job.tune("record", "--", sys.executable, "-c", LIGER)
    rows = job.audit("shapes.jsonl")
    assert {(row["kernel"], row["status"]) for row in rows} == {("liger_kernel.ops.mlp._swiglu_kernel_forward", "ok")}
    assert len({row["config"]["params"]["BLOCK_M"] for row in rows}) > 1 and not rows[0]["not_comparable"]
