"""What users made with release 65a888b still works. That release wrote every file in the folder of its name."""

import importlib
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune_core.shapes import read_shapes
from fusetune_core.table import Table
from fusetune_kernels.runtime import tables
from fusetune_kernels.runtime.devices import describe_device

SAVED = Path(__file__).with_name("65a888b")
step = runpy.run_path(str(SAVED / "job.py"))["step"]


@pytest.fixture(autouse=True)
def _no_table_afterwards():
    yield
    fk.load_configs(None)


@pytest.mark.parametrize(
    "name",
    [
        "fusetune_core.errors:FusetuneError",
        "fusetune_core.errors:InputError",
        "fusetune_core.words:Problem",
        "fusetune_kernels.description:Kernel",
        "fusetune_kernels.sharding.attention_rule:infer_forward",
        "fusetune_kernels.sharding.attention_rule:infer_reverse",
        "fusetune_kernels.rms_norm.api:FusedRMSNorm",
        "fusetune_kernels.layer_norm.api:FusedLayerNorm",
        "fusetune_kernels.rope.api:fused_apply_rotary_pos_emb",
        "fusetune_kernels.attention.api:flash_attention",
        "fusetune_kernels.kronecker.api:update_kronecker_factors",
        "fusetune.store:Filter",
        "fusetune.store:open_store",
    ],
)
def test_an_import_path(name):
    module, attribute = name.split(":")
    found = getattr(importlib.import_module(module), attribute)
    assert found is getattr(fk, attribute, found) and callable(found)


@pytest.mark.parametrize("schema", (SAVED / "schemas.txt").read_text().splitlines(), ids=lambda s: s.split("(")[0])
def test_an_operator_keeps_its_schema(schema):
    name = schema.removeprefix("fusetune::").partition("(")[0]
    assert str(getattr(torch.ops.fusetune, name).default._schema) == schema


@pytest.mark.parametrize(
    ("name", "kernels"), [("sequential", {"rms_norm", "layer_norm"}), ("llama", {"rms_norm", "rope"})]
)
def test_a_pickled_patched_model_runs_on_the_kernels(name, kernels):
    saved = torch.load(SAVED / f"{name}.pt", weights_only=False)
    with fk.trace() as calls:
        output = saved["model"](saved["input"])
    assert_close(getattr(output, "logits", output), saved["output"])
    assert {call.problem.kernel for call in calls} == kernels


def test_an_exported_program_runs():
    saved = torch.load(SAVED / "exported.pt")
    assert_close(torch.export.load(SAVED / "exported.pt2").module()(*saved["input"]), saved["output"])


def test_the_recorded_problems_are_those_of_the_same_calls_today():
    with fk.trace() as calls:
        step()
    recorded = set(read_shapes(SAVED / "shapes.jsonl"))
    # A forward norm that saves its statistics has since become a problem of its own, which falls back on these.
    assert len({call.problem for call in calls}) == len(recorded) == 9
    assert {call.problem.kernel for call in calls if call.problem not in recorded} == {"rms_norm", "layer_norm"}
    assert fk.warmup(SAVED / "shapes.jsonl", device="cpu") == 9


@pytest.mark.filterwarnings("ignore:.*another environment")
def test_a_table_answers_every_call_that_it_was_tuned_for():
    table, threads = Table.read(SAVED / "table.json"), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        here = describe_device(torch.device("cpu"))
        tables.install(Table([replace(entry, device=here) for entry in table.entries]))
        with fk.trace() as calls:
            step()
    finally:
        torch.set_num_threads(threads)
    assert [call.source for call in calls] == ["exact"] * 9
    assert {call.config for call in calls} == {entry.config for entry in table.entries}


def test_a_spec_in_utf16_is_planned(capsys):
    from fusetune.cli import build

    build()(["run", str(SAVED / "spec-utf16.yaml"), "--dry-run"], standalone_mode=False)
    assert "2 problems" in capsys.readouterr().out
