"""Plans from the shapes that a job recorded."""

import os
import random
import subprocess
import sys
from dataclasses import replace

import pytest

from fusetune.plan.grids import Found, locate
from fusetune.plan.recorded import FEW, plan_recorded
from fusetune.plan.request import make_plan
from fusetune_core.axes import Axis
from fusetune_core.errors import InputError
from fusetune_core.lookup import MAX_DISTANCE, distance
from fusetune_core.types import Problem

ROPE = locate("rope")


def rope(**axes):
    return ROPE.kernel.problem(axes)


def planned(calls, **flags):
    return [job.problem for job in plan_recorded(calls, [ROPE], flags, chosen=False).jobs]


def test_the_costliest_come_first_and_a_few_near_sizes_are_all_kept():
    rare, near, frequent = rope(seq_len=2048), rope(seq_len=2000), rope(seq_len=1)
    assert planned({near: 1, rare: 1, frequent: 100_000}) == [frequent, rare, near]


@pytest.mark.parametrize("batches", [1, 64])
def test_thousands_of_lengths_fold_into_a_few_within_reach(batches):
    draw = random.Random(0)
    calls = {rope(seq_len=draw.randint(2, 8192), batch=draw.randint(1, batches)): 1 for _ in range(4000)}
    calls[rope(seq_len=1)] = 5000
    kept = planned(calls)
    assert 3 < len(kept) <= 2 * FEW
    assert rope(seq_len=1) in kept
    reach = max(min(distance(problem, each) for each in kept) for problem in calls)
    assert reach <= (1 if batches == 1 else MAX_DISTANCE)
    assert planned(dict(reversed(calls.items()))) == kept


def test_what_cannot_be_tuned_is_left_out_with_a_note():
    calls = {
        rope(): 1,
        ROPE.kernel.problem_of({**rope().axes, "seq_len": 0}): 1,
        Problem.of("rope", "forward", "bf16", {"old_axis": 1}): 1,
        Problem.of("mine", "forward", "fp32", {"n": 1}): 1,
    }
    plan = plan_recorded(calls, [ROPE], {}, chosen=False)
    assert [job.problem for job in plan.jobs] == [rope()]
    for note, why in zip(plan.notes, ("empty tensor", "no such axes", "'mine' is not an installed"), strict=True):
        assert why in note


def test_flags_filter_a_recording():
    calls = {rope(dtype="fp16"): 1, rope(dtype="fp32"): 1}
    assert planned(calls, dtype=["half"]) == [rope(dtype="fp16")]
    with pytest.raises(InputError, match="no problem to tune"):
        planned(calls, dtype=["bf16"])


def test_a_real_recording_with_a_torn_line(tmp_path):
    path = tmp_path / "shapes.jsonl"
    call = "fk.fused_apply_rotary_pos_emb(torch.ones(5, 2, 3, 8), torch.ones(5, 1, 1, 8))"
    job = f"import torch, fusetune_kernels as fk; {call}"
    subprocess.run([sys.executable, "-c", job], env={**os.environ, "FUSETUNE_RECORD": str(path)}, check=True)
    path.write_text(path.read_text() + '{"format":1,"prob')
    plan = make_plan(str(path))
    assert [job.problem for job in plan.jobs] == [rope(dtype="fp32", seq_len=5, batch=2, heads=3, head_dim=8)]
    assert any("shapes.jsonl" in note for note in plan.notes)


def test_a_recording_from_before_an_axis_was_added_is_planned_and_filtered():
    axes = (*ROPE.kernel.axes, Axis("later", False, "option"))
    found = Found("rope", replace(ROPE.kernel, axes=axes, added_axes=("key_heads", "later")))
    old = rope(seq_len=8)
    new = found.kernel.problem_of({**old.axes, "later": True})
    for flags, wanted in [({}, {old, new}), ({"later": ["false"]}, {old}), ({"later": ["true"]}, {new})]:
        assert {job.problem for job in plan_recorded({old: 1, new: 1}, [found], flags, chosen=False).jobs} == wanted
