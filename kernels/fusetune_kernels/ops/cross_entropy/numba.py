"""The rows of a chunk on the CPU, in Numba. Each is read three times while it is in the cache, and changed in place."""

import math
from functools import cache
from typing import Any

import torch

from fusetune_core.types import Params, Problem
from fusetune_kernels.backends.numba.exp import exp
from fusetune_kernels.backends.numba.pointers import pointer, scratch
from fusetune_kernels.backends.numba.simd import absolute, fma, load, rounded, store, total, where_less, zeros
from fusetune_kernels.backends.numba.threads import Frame, Task, inline, next_item
from fusetune_kernels.kernel import Launch
from fusetune_kernels.ops.cross_entropy.chunks import Chunked

Tensor = torch.Tensor

_FRAME = Frame(each_call="logits classes weights losses rows", fixed="vocabulary smoothing:d cap:d")
_RUN = 1024  # terms that are summed in fp32 before they join the row's fp64 total
_NEGLIGIBLE = -60.0  # a smaller log-probability counts as 0, since subnormal gradients would slow the matmuls


@inline
def _tanh(u: Any) -> Any:
    """Near 0 the exponential's form cancels, and a large cap would magnify that. The series is used there."""
    square, e = u * u, exp(absolute(u) * -2.0)
    series = fma(fma(fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
    size = (1.0 - e) / (1.0 + e)
    return where_less(square, 0.0625, fma(series * square, u, u), where_less(u, 0.0, -size, size))


@inline
def _score(raw: Any, given: Any, cap: float, capped: bool) -> Any:
    """What the softmax sees. `given` is a pointer of the inputs' dtype."""
    logit = rounded(raw, given)
    return _tanh(logit / cap) * cap if capped else logit


@inline
def _largest(row: Any, count: int) -> float:
    tops, lanes = zeros(16) - math.inf, pointer(scratch(64), "fp32")
    for i in range(0, count - 15, 16):
        values = load(row + i, tops)
        tops = where_less(tops, values, values, tops)
    store(lanes, tops)
    top = lanes[0]
    for i in range(1, 16):
        top = max(top, lanes[i])
    for i in range(count & -16, count):
        top = max(top, row[i])
    return top


@inline
def _gradient(score: Any, top: float, per_sum: float, aim: float, weight: float, cap: float, capped: bool) -> Any:
    """`aim` is the probability that the smoothed target gives this class."""
    shifted = score - top
    gradient = (where_less(shifted, _NEGLIGIBLE, 0.0, exp(shifted)) * per_sum - aim) * weight
    if capped:
        ratio = score / cap
        gradient = gradient * (1.0 - ratio * ratio)
    return gradient


@cache
def _task(dtype: str, stored: str, capped: bool) -> Task:
    def work(f: Any) -> None:
        count, cap, smoothing, given = f.vocabulary, f.cap, f.smoothing, pointer(0, dtype)
        body, wide, one = count & -16, zeros(16), zeros(1)
        while True:
            item = next_item(f)
            if item >= f.rows:
                break
            row, chosen = pointer(f.logits, stored) + item * count, pointer(f.classes, "i64")[item]
            top = total(_score(one + _largest(row, count), given, cap, capped))  # rounding and capping keep the order
            powers, shifts = 0.0, 0.0
            for start in range(0, body, _RUN):
                some_powers, some_shifts = wide, wide
                for i in range(start, min(start + _RUN, body), 16):
                    shifted = _score(load(row + i, wide), given, cap, capped) - top
                    some_powers, some_shifts = some_powers + exp(shifted), some_shifts + shifted
                powers, shifts = powers + total(some_powers), shifts + total(some_shifts)
            for i in range(body, count):
                last = _score(load(row + i, one), given, cap, capped) - top
                powers, shifts = powers + total(exp(last)), shifts + total(last)
            picked = _score(load(row + chosen, one), given, cap, capped)
            loss = math.log(powers) - (1 - smoothing) * total(picked - top)
            pointer(f.losses, "fp32")[item] = loss - smoothing * shifts / count if smoothing else loss
            if f.weights:
                weight, per_sum, aim = pointer(f.weights, "fp32")[item], 1 / powers, smoothing / count
                for i in range(0, body, 16):
                    scores = _score(load(row + i, wide), given, cap, capped)
                    store(row + i, _gradient(scores, top, per_sum, aim, weight, cap, capped))
                for i in range(body, count):
                    score = _score(load(row + i, one), given, cap, capped)
                    store(row + i, _gradient(score, top, per_sum, aim, weight, cap, capped))
                store(row + chosen, _gradient(picked, top, per_sum, aim + 1 - smoothing, weight, cap, capped))

    return _FRAME.compile(work)


def prepare(problem: Problem, params: Params, x: Tensor, weight: Tensor, *rest: Any) -> Launch:
    options, widen = rest[-1], params["widen"]
    run = _task(problem.dtype, "fp32" if widen else problem.dtype, options.softcap is not None).bind(
        params["threads"], vocabulary=len(weight), smoothing=options.label_smoothing, cap=options.softcap or 1.0
    )

    def rows(logits: Tensor, classes: Tensor, weights: Tensor | None, losses: Tensor) -> None:
        scales = 0 if weights is None else weights.data_ptr()
        run(logits.data_ptr(), classes.data_ptr(), scales, losses.data_ptr(), len(logits))

    return Chunked(rows, params["chunk"], torch.float32 if widen else x.dtype, len(weight), skips=True)
