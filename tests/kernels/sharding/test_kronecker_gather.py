"""Gather-then-update on real gloo ranks is bit-identical to the unsharded update."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import CommDebugMode

import fusetune_kernels as fk
from fusetune_core.errors import InputError
from support.ranks import on_ranks

F32 = (torch.float32,) * 3
DTYPES = [F32, (torch.int64,) * 3, (torch.bfloat16, torch.float64, torch.int8)]


def my_part(whole, axis):
    chunks = whole.chunk(dist.get_world_size(), axis)
    return chunks[dist.get_rank()] if dist.get_rank() < len(chunks) else whole.narrow(axis, 0, 0)


def gather_everything():
    counts = []
    for (rows, columns), axis, dtypes in itertools.product([(16, 32), (32, 16), (96, 200), (5, 7)], (0, 1), DTYPES):
        shapes = (rows, columns), (rows, rows), (columns, columns)
        grad, *factors = (torch.randint(-5, 6, shape).to(dtype) for shape, dtype in zip(shapes, dtypes, strict=True))
        with CommDebugMode() as collectives:
            whole, gathered = fk.all_gather_grad_and_kronecker_factors_tp(
                [my_part(each, 0) for each in factors], my_part(grad, axis), axis, dist.group.WORLD
            )
        counts.append(collectives.get_total_counts())
        if dtypes == F32:
            fk.update_kronecker_factors(gathered, whole, 0.95)
            fk.update_kronecker_factors(factors, grad, 0.95)
        torch.testing.assert_close((whole, gathered), (grad, factors), rtol=0, atol=0)
    with pytest.raises(InputError, match=r"grad is \(8, 8\), but rank \d of \d holds \(\d, 8\)"):
        parts = [my_part(torch.ones(8, 8), 0)] * 2
        fk.all_gather_grad_and_kronecker_factors_tp(parts, torch.ones(8, 8), 0, dist.group.WORLD)
    return counts


@pytest.mark.parametrize("ranks", [2, 4])
def test_one_collective_gives_the_whole_tensors(ranks):
    assert on_ranks(ranks, gather_everything) == [[1] * 24] * ranks
