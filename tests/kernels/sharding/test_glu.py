"""The gated activations, and RoPE of q and k together, on DTensors on four real gloo ranks."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune_kernels.ops.rope.api import rotate_pair
from support.ranks import mesh, on_ranks


@pytest.fixture(scope="module", autouse=True)
def _compiled_once():
    """Fills Numba's disk cache, so that the ranks do not all compile."""
    x = torch.randn(1, 1, 1, 4, requires_grad=True)
    fk.swiglu(*rotate_pair(x, x, x[0].detach(), x[0].detach())).sum().backward()


def spread(tensor, placements):
    if placements is None:
        return tensor
    if placements == [Partial()]:
        return DTensor.from_local(tensor / 4, mesh(4), placements)
    return distribute_tensor(tensor, mesh(4) if len(placements) == 1 else mesh(2, 2), placements, src_data_rank=None)


def check_swiglu(of_gate, of_up, of_out):
    gate, up, grad = torch.randn(3, 5, 6, 10)
    inputs = [spread(t.clone(), p).requires_grad_() for t, p in ((gate, of_gate), (up, of_up))]
    with fk.trace() as calls, CommDebugMode() as mode:
        out = fk.swiglu(*inputs)
        found = torch.autograd.grad(out, inputs, spread(grad, of_out))
    assert list(out.placements) == of_out
    assert [call.config.implementation for call in calls] == ["numba"] * 2
    expected = F.silu(gate.requires_grad_()) * up.requires_grad_()
    whole = [t.full_tensor() if isinstance(t, DTensor) else t for t in (out, *found)]
    assert_close(whole, [expected, *torch.autograd.grad(expected, (gate, up), grad)])
    return mode.get_total_counts()


@pytest.mark.parametrize(
    "placements", [[Shard(0)], [Shard(1)], [Shard(2)], [Replicate()], [Shard(0), Shard(2)]], ids=str
)
def test_any_axis_stays_split_with_no_collective(placements):
    assert on_ranks(4, check_swiglu, placements, placements, placements) == [0] * 4


@pytest.mark.parametrize(
    ("of_gate", "of_up", "of_out"),
    [
        ([Replicate()], [Shard(1)], [Shard(1)]),
        ([Shard(0)], [Shard(1)], [Shard(0)]),
        ([Partial()], [Partial()], [Replicate()]),
        ([Partial()], [Shard(2)], [Shard(2)]),
        (None, [Shard(1)], [Shard(1)]),
    ],
    ids=str,
)
def test_other_placements_are_brought_together(of_gate, of_up, of_out):
    on_ranks(4, check_swiglu, of_gate, of_up, of_out)


def check_pair(of_q, of_k):
    q, k, (cos, sin) = torch.randn(2, 8, 6, 4), torch.randn(2, 2, 6, 4), torch.randn(2, 1, 6, 4)
    with CommDebugMode() as mode:
        found = rotate_pair(spread(q, of_q), spread(k, of_k), cos, sin)
    assert ([list(t.placements) for t in found], mode.get_total_counts()) == ([of_q, of_k], 0)
    assert_close([t.full_tensor() for t in found], list(rotate_pair(q, k, cos, sin)), rtol=0, atol=0)


@pytest.mark.parametrize(("of_q", "of_k"), [([Shard(1)], [Replicate()]), ([Shard(2)], [Shard(2)])], ids=str)
def test_q_and_k_keep_their_own_placements(of_q, of_k):
    on_ranks(4, check_pair, of_q, of_k)
