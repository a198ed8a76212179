"""RoPE of q and k in one launch gives the bits of two calls."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune_core.errors import InputError
from fusetune_core.lookup import Index
from fusetune_core.table import Table
from fusetune_kernels.ops.rope.api import rotate_heads_first, rotate_pair
from fusetune_kernels.ops.rope.description import KERNEL
from support.targets import sample_space

LAYOUTS = {
    "as projected": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "contiguous": lambda t: t,
    "by heads": lambda t: t.movedim(1, 3).contiguous().movedim(3, 1),
    "sliced": lambda t: torch.cat((t, t[..., :3]), -1)[..., :-3],
}


def inputs(device="cpu", heads=(6, 2), dtype=torch.bfloat16, seq=5, rot=24, rows=2):
    q, k = (torch.randn(2, count, seq, 24, device=device).to(dtype) for count in heads)
    angles = torch.randn(rows, seq, rot, device=device)
    return q, k, angles.cos().to(dtype), angles.sin().to(dtype)


def two_calls(q, k, *rest):
    return rotate_heads_first(q, *rest), rotate_heads_first(k, *rest)


def launches_for(q, k, *rest):
    """Compares both passes with two calls, and returns the calls that the pair made."""
    q, k, found = q.requires_grad_(), k.requires_grad_(), []
    grads = [torch.randn_like(each) for each in (q, k)]
    for function in (two_calls, rotate_pair):
        with fk.trace() as calls:
            outputs = function(q, k, *rest)
            found.append((*outputs, *torch.autograd.grad(outputs, (q, k), grads)))
    assert_close(found[1], found[0], rtol=0, atol=0, check_stride=True)
    return calls


@pytest.mark.parametrize(("of_q", "of_k"), list(zip(LAYOUTS, [*list(LAYOUTS)[1:], "as projected"], strict=True)))
@pytest.mark.parametrize(
    ("heads", "rot", "interleaved", "dtype"),
    [((6, 2), 24, False, torch.bfloat16), ((3, 20), 8, True, torch.float32)],
    ids=["fewer keys", "more keys"],
)
def test_one_launch_in_each_pass(under, of_q, of_k, heads, rot, interleaved, dtype):
    q, k, cos, sin = inputs(under.device, heads, dtype, rot=rot, rows=1 + interleaved)
    calls = launches_for(LAYOUTS[of_q](q), LAYOUTS[of_k](k), cos, sin, interleaved)
    assert [(call.problem.pass_, call.problem["key_heads"]) for call in calls] == [
        ("forward", heads[1]),
        ("backward", heads[1]),
    ]


@pytest.mark.parametrize("under", ["triton", "cpu"], indirect=True)
def test_sampled_configs(under):
    point = {"seq_len": 5, "batch": 2, "heads": 6, "head_dim": 24, "transpose": "heads-first"}
    name = "numba" if under.role == "cpu" else "triton"
    for params in sample_space("rope", point, under.hardware, name, 24 if name == "numba" else 4):
        for layout in ("contiguous", "by heads"):
            q, k, cos, sin = inputs(under.device, (6, 9))
            with under.using(params):
                assert len(launches_for(q, LAYOUTS[layout](k), cos, sin)) == 2


@pytest.mark.parametrize("sizes", [{"seq": 0}, {"seq": 1}, {"rot": 0}, {"heads": (2, 0)}, {"heads": (0, 2)}], ids=str)
def test_the_smallest_calls(under, sizes):
    launches_for(*inputs(under.device, **sizes))


def test_tensors_that_differ_in_more_than_heads_take_two_launches():
    q, k, cos, sin = inputs()
    for other in (k.float(), k[:, :, :3].clone(), torch.cat((k, k), -1)):
        assert len(launches_for(q, other, cos, sin)) == 4
    assert [each.requires_grad for each in rotate_pair(q, k, cos, sin)] == [True, False]
    with pytest.raises(InputError, match="differ only in how many"):
        torch.ops.fusetune.rope_pair(q, k[:1], cos, sin, None, None, "bhsd", "half", True, False)


@pytest.mark.parametrize("variant", ["freqs", "packed"])
def test_a_sweeps_inputs_are_the_problem_that_it_names(under, variant):
    problem = KERNEL.problem({"seq_len": 6, "heads": 3, "key_heads": 2, "head_dim": 8, "variant": variant})
    args = KERNEL.make_inputs(problem, under.device)
    assert KERNEL.problem_for(*args) == problem
    assert_close(KERNEL(*args), KERNEL.reference(problem, *args))


def test_a_table_that_has_only_q_answers_for_the_pair(request):
    saved = Table.read(request.config.rootpath / "tests/compatibility/65a888b/table.json")
    q, k, cos, sin = inputs()
    with fk.trace() as calls:
        rotate_heads_first(q, cos, sin)
        rotate_pair(q, k, cos, sin)
    alone, pair = (call.problem for call in calls)
    assert "key_heads" not in alone.axes
    entry = replace(next(each for each in saved.entries if each.problem.kernel == "rope"), problem=alone)
    assert Index(Table([entry]), entry.device).find(pair) == entry
