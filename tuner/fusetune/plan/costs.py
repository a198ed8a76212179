"""Ranks recorded problems by a rough cost. It has no unit, and nothing is measured for it."""

import math

from fusetune_core.types import Problem

_FLOPS_PER_BYTE = 50  # these two only rank problems, so a rough machine will do
_CALL_BYTES = 100_000
_GUESSED_BYTES = 8  # for each element: an fp32 read and write
_MAX_ELEMENTS = 2.0**36


def call_cost(moved: float, flops: float) -> float:
    return _CALL_BYTES + max(moved, flops / _FLOPS_PER_BYTE)


def guessed_cost(problem: Problem) -> float:
    """For a kernel that is not at hand to give its bytes and FLOPs: the sizes are taken for one tensor's shape."""
    return call_cost(_GUESSED_BYTES * min(math.prod(float(size) for _, size in problem.sizes), _MAX_ELEMENTS), 0)


def is_empty(problem: Problem) -> bool:
    """Whether it is a call on an empty tensor. A library's kernel also has sizes that are not its tensor's."""
    sizes = dict(problem.sizes)
    return not all(size for name, size in sizes.items() if "footprint" not in sizes or name.startswith("dim"))
