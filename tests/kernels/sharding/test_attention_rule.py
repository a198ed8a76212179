"""The pure sharding rule for attention."""

import pytest
import torch

from fusetune_core.errors import InputError
from fusetune_kernels.sharding.attention_rule import Sharding, infer_forward, infer_reverse, shards

SIZES = {"mesh": (2, 3), "heads": 64, "kv_heads": 64}
WHOLE, BY_BATCH, BOTH = (-1, -1, -1, -1), (0, -1, -1, -1), (0, -1, 1, -1)


def test_forward_and_reverse_agree():
    expected = Sharding(BOTH, BOTH, BOTH, BOTH, (0, 1, -1))
    assert infer_forward([0, -1, 1, -1], [0, -1, -1, -1], [0, -1, -1, -1], **SIZES) == expected
    assert infer_reverse([0, -1, 1, -1], [0, 1, -1], **SIZES) == expected
    assert infer_reverse(BY_BATCH, [-1, 1, -1], **SIZES) == expected


def test_only_batch_and_heads_stay_sharded():
    assert infer_forward((-1, 0, -1, 1), (-1, 1, -1, -1), (-1, -1, -1, 0), **SIZES) == (*[WHOLE] * 4, (-1, -1, -1))
    assert infer_forward((-1, 1, -1, -1), WHOLE, BOTH, **SIZES).q == BOTH
    assert infer_reverse(BY_BATCH, (-1, -1, 1), **SIZES).lse == (0, -1, -1)


def test_the_first_tensor_settles_a_disagreement():
    assert infer_forward(BOTH, (1, -1, 0, -1), WHOLE, **SIZES).k == BOTH
    assert infer_forward(BY_BATCH, (1, -1, 0, -1), WHOLE, **SIZES).k == ((0, 1), -1, -1, -1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "split"), [(12, 4, False), (12, 6, True), (12, 1, False), (16, 8, True), (10, 5, True)]
)
def test_grouped_heads_stay_with_their_keys(heads, kv_heads, split):
    rule = infer_forward(BOTH, BOTH, BOTH, mesh=(2, 3), heads=heads, kv_heads=kv_heads)
    assert (rule.q, rule.k, rule.v) == (BOTH, *[BOTH if split else BY_BATCH] * 2)
    assert infer_reverse(rule.out, rule.lse, mesh=(2, 3), heads=heads, kv_heads=kv_heads) == rule


@pytest.mark.parametrize("size", [1, 4, 5, 64])
def test_shards_are_torchs_chunks(size):
    parts = [list(range(*part)) for part in shards(size, [3])]
    assert [part for part in parts if part] == [c.tolist() for c in torch.arange(size).chunk(3)]


@pytest.mark.parametrize("q", [(0, -1, 0, -1), (0, -1, 2, -1), (0, -1, 1)])
def test_a_bad_mapping_is_named(q):
    with pytest.raises(InputError, match=r"q is \(batch, seq, heads, dim\) .* but its mapping is \(0, -1"):
        infer_forward(q, WHOLE, WHOLE, **SIZES)
