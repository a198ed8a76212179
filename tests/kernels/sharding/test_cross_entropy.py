"""Linear cross-entropy on DTensors over real gloo ranks equals the unsharded call."""

import itertools

import torch
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import fusetune_kernels as fk
from support.ranks import mesh, on_ranks


def compare(shape, of_x, of_weight, reduction, ignored=slice(1, None, 3)):
    """Returns the collectives of each pass, and the placements of the loss and of the weight's gradient."""
    x, weight, bias = (torch.randn(size, requires_grad=True) for size in ((2, 5, 8), (19, 8), (19,)))
    target = torch.randint(19, (2, 5))
    target[:, ignored] = -100
    expected = fk.fused_linear_cross_entropy(x, weight, target, bias, reduction=reduction)
    grad, whole = torch.randn(expected.shape), [Replicate()] * len(shape)
    leaves = [
        distribute_tensor(t.detach(), mesh(*shape), placements).requires_grad_()
        for t, placements in ((x, of_x), (weight, of_weight), (bias, whole))
    ]
    with CommDebugMode() as forward:
        loss = fk.fused_linear_cross_entropy(*leaves[:2], target, leaves[2], reduction=reduction)
    incoming = distribute_tensor(grad, mesh(*shape), loss.placements)
    with CommDebugMode() as backward:
        grads = torch.autograd.grad(loss, leaves, incoming)
    torch.testing.assert_close(
        [t.full_tensor() for t in (loss, *grads)],
        [expected, *torch.autograd.grad(expected, (x, weight, bias), grad)],
        equal_nan=True,
    )
    return forward.get_total_counts(), backward.get_total_counts(), loss.placements, grads[1].placements


def sharded_by_token():
    """Over 4 ranks, both axes leave some ranks with nothing."""
    for axis, reduction in itertools.product((0, 1), ("mean", "sum", "none")):
        collectives, placement = (0, Shard(axis)) if reduction == "none" else (1, Replicate())
        assert compare((4,), [Shard(axis)], [Replicate()], reduction) == (collectives, 0, (placement,), (Partial(),))
    compare((4,), [Shard(1)], [Replicate()], "mean", ignored=slice(None))


def sharded_otherwise():
    assert compare((4,), [Replicate()], [Replicate()], "mean") == (0, 0, (Replicate(),), (Replicate(),))
    assert compare((4,), [Shard(1)], [Shard(0)], "mean")[3] == (Shard(0),)
    compare((4,), [Shard(2)], [Shard(1)], "none")
    compare((2, 2), [Shard(0), Shard(1)], [Replicate(), Replicate()], "mean")
    compare((2, 2), [Shard(0), Replicate()], [Replicate(), Shard(0)], "mean")


def test_tokens_stay_sharded():
    on_ranks(4, sharded_by_token)


def test_other_axes_are_gathered():
    on_ranks(4, sharded_otherwise)
