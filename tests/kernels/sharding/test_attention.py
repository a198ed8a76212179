"""Attention on DTensors, on 6 real gloo ranks in a 2×3 mesh."""

from functools import partial

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune_core.errors import InputError
from support.attention import plain_attention, plain_packed, random_inputs, with_gradients
from support.ranks import mesh, on_ranks

R = Replicate()
BOTH, BY_BATCH = (Shard(0), Shard(2)), (Shard(0), R)
attend = partial(fk.flash_attention, causal=True, return_lse=True)


def spread(t, placements):
    return distribute_tensor(t, mesh(2, 3), placements, src_data_rank=None)


def compare(shape, q_placements, kv_placements, compiled=False):
    """Checks values and gradients. Returns the placements, each pass's collectives, and the local heads."""
    inputs = random_inputs(*shape)
    dout, dlse = torch.randn(*inputs[0].shape[:3], shape[6]), torch.randn(shape[0], shape[3], shape[1])
    expected = with_gradients(partial(plain_attention, causal=True), inputs, dout, dlse)
    sharded = [spread(t, kv_placements if i else q_placements).requires_grad_() for i, t in enumerate(inputs)]
    function = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    if compiled:
        out, lse = function(*sharded)
    with CommDebugMode() as forward, fk.trace() as calls:
        out, lse = (out, lse) if compiled else function(*sharded)
    given = spread(dout, out.placements), spread(dlse, lse.placements)
    with CommDebugMode() as backward:
        grads = torch.autograd.grad((out, lse), sharded, given)
    assert_close([t.full_tensor() for t in (out, lse, *grads)], expected, atol=5e-5, rtol=1e-4, check_dtype=False)
    return {
        "out": out.placements, "lse": lse.placements, "dk": grads[1].placements,
        "collectives": (forward.get_total_counts(), backward.get_total_counts()),
        "heads": [(call.problem["heads"], call.problem["kv_heads"]) for call in calls],
    }  # fmt: skip


@pytest.mark.parametrize(
    "shape", [(2, 4, 8, 64, 64, 32, 16), pytest.param((2, 64, 128, 64, 64, 1024, 512), marks=pytest.mark.full)]
)
def test_keys_follow_the_queries_heads_for_free(shape):
    results = on_ranks(6, compare, shape, BOTH, BY_BATCH)
    assert [result["heads"] for result in results] == [[(22, 22)], [(22, 22)], [(20, 20)]] * 2
    for result in results:
        assert (result["out"], result["lse"], result["collectives"][0]) == (BOTH, (Shard(0), Shard(1)), 0)


@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "placements"),
    [(2, 7, 7, BOTH), (3, 12, 6, BOTH), (1, 4, 4, BOTH), (7, 2, 1, (Shard(0), Shard(0))), (1, 12, 6, (Shard(2),) * 2)],
)
def test_inputs_that_agree_cost_no_collective(batch, heads, kv_heads, placements):
    """Among the shards are uneven and empty ones."""
    for result in on_ranks(6, compare, (batch, 5, 6, heads, kv_heads, 16, 16), placements, placements):
        assert (result["out"], result["dk"], result["collectives"]) == (placements, placements, (0, 0))


def test_groups_that_straddle_ranks_keep_their_own_keys():
    for result in on_ranks(6, compare, (2, 5, 6, 12, 4, 16, 16), BOTH, BOTH):
        assert (result["out"], result["dk"], result["collectives"]) == (BOTH, BOTH, (2, 2))


@pytest.mark.parametrize(("heads", "kv_heads"), [(12, 4), (6, 1), (4, 1)])
def test_shared_keys_get_partial_gradients(heads, kv_heads):
    for result in on_ranks(6, compare, (2, 5, 6, heads, kv_heads, 16, 16), BOTH, BY_BATCH):
        assert (result["out"], result["dk"], result["collectives"]) == (BOTH, (Shard(0), Partial()), (0, 0))


def test_a_mesh_axis_that_parts_groups_leaves_the_other_sharded():
    results = on_ranks(6, compare, (1, 5, 6, 12, 2, 16, 16), (Shard(2), Shard(2)), (Shard(2), R))
    assert [(result["heads"], result["collectives"]) for result in results] == [([(2, 1)], (0, 0))] * 6


@pytest.mark.parametrize(
    ("q", "kv", "out"),
    [
        ((Shard(0), Shard(1)), (Shard(0), Shard(1)), BY_BATCH),
        ((Shard(3), Shard(2)), (Shard(1), Shard(3)), (R, Shard(2))),
        ((Shard(1), Shard(1)), BOTH, BOTH),
    ],
)
def test_sequence_and_head_size_shards_are_redistributed(q, kv, out):
    for result in on_ranks(6, compare, (2, 7, 8, 6, 3, 16, 32), q, kv):
        assert result["out"] == out
        assert result["collectives"][0] > 0


@pytest.mark.full
def test_under_torch_compile():
    for result in on_ranks(6, compare, (2, 5, 6, 6, 3, 16, 16), BOTH, BOTH, compiled=True):
        assert result["out"] == BOTH


def packed():
    inputs, ends = random_inputs(1, 9, 9, 6, 3, 16, 16), [0, 4, 9]
    out, lse = attend(*(spread(t[0], (Shard(0), Shard(1))) for t in inputs), cu_seqlens=torch.tensor(ends))
    expected = plain_packed(*inputs, ends, ends, causal=True)
    assert_close([out.full_tensor(), lse.full_tensor()], [t[0].float() for t in expected])
    return out.placements, lse.placements


def test_packed_sequences_keep_only_their_heads_sharded():
    assert on_ranks(6, packed) == [((R, Shard(1)), (R, Shard(0)))] * 6


def masked(placements):
    """Three rows over two ranks. The mask is a plain tensor if it has no placements."""
    inputs, mask = random_inputs(3, 5, 6, 3, 3, 16, 16), torch.rand(3, 6) > 0.4
    options = {"causal": True, "window": 3}
    expected = with_gradients(partial(plain_attention, key_padding_mask=mask, **options), inputs, inputs[0])
    sharded, given = [spread(t, BOTH) for t in inputs], spread(mask, placements) if placements else mask
    with CommDebugMode() as both_passes:
        results = with_gradients(partial(attend, key_padding_mask=given, **options), sharded, sharded[0])
    assert_close([t.full_tensor() for t in results], expected, atol=5e-5, rtol=1e-4, check_dtype=False)
    return both_passes.get_total_counts()


@pytest.mark.parametrize("placements", [None, (R, R), BY_BATCH, (Shard(0), Shard(1))], ids=str)
def test_the_mask_follows_the_batch(placements):
    assert on_ranks(6, masked, placements) == [int(placements == (Shard(0), Shard(1)))] * 6


def bad_input():
    q, k, v = random_inputs(2, 4, 4, 6, 4, 16, 16)
    with pytest.raises(InputError, match="DTensor, Tensor, Tensor"):
        attend(spread(q, BOTH), k, v)
    with pytest.raises(InputError, match="6 heads, which is not a multiple of the 4"):
        attend(*(spread(t, BOTH) for t in (q, k, v)))


def test_bad_input_names_the_global_sizes_on_every_rank():
    on_ranks(6, bad_input)
