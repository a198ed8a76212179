"""The rows of a chunk in Triton. A program reads its row for the loss, and again to replace it with its gradient."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from fusetune_core.types import Params, Problem
from fusetune_kernels.backends.triton.launch import TritonLaunch
from fusetune_kernels.kernel import Launch
from fusetune_kernels.ops.cross_entropy.chunks import Chunked

Tensor = torch.Tensor

_ALIGN = 64  # rows are padded to a multiple of this, so that a vocabulary of 50,257 is still read 128 bits at a time


@triton.jit
def _score(raw: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    """What the softmax sees. Near 0, tanh's exponential form cancels, so the series is used there."""
    score = raw.to(tl.float32)
    if CAPPED:
        u = score * (1.0 / cap)
        square, e = u * u, tl.exp(-2.0 * tl.abs(u))
        series = u + u * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        size = (1.0 - e) / (1.0 + e)
        score = cap * tl.where(square < 0.0625, series, tl.where(u < 0, -size, size))
    return score


@triton.jit(do_not_specialize=["vocabulary"])
def cross_entropy_rows(
    logits: tl.tensor, classes: tl.tensor, weights: tl.tensor, losses: tl.tensor,
    vocabulary: tl.tensor, stride: tl.tensor, smoothing: tl.tensor, cap: tl.tensor,
    BLOCK: tl.constexpr, SMOOTHED: tl.constexpr, CAPPED: tl.constexpr,
) -> None:  # fmt: skip
    token, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    smoothing, cap = tl.cast(smoothing, tl.float32), tl.cast(cap, tl.float32)
    row, chosen = logits + token.to(tl.int64) * stride, tl.load(classes + token).to(tl.int32)
    picked = _score(tl.load(row + chosen), cap, CAPPED)
    # The running maximum starts above -inf, so that a block of -inf logits never gives inf - inf.
    top, powers, scores = tl.full((), -3.4028234e38, tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for start in range(0, stride, BLOCK):
        columns = start + lanes
        score = _score(tl.load(row + columns, columns < stride, other=0.0), cap, CAPPED)
        if SMOOTHED:
            scores += tl.sum(tl.where(columns < vocabulary, score, 0.0))
        score = tl.where(columns < vocabulary, score, -float("inf"))
        higher = tl.maximum(top, tl.max(score))
        powers = powers * tl.exp(top - higher) + tl.sum(tl.exp(score - higher))
        top = higher
    loss = tl.log(powers) + (1.0 - smoothing) * (top - picked)
    if SMOOTHED:
        loss += smoothing * (top - scores / vocabulary)
    tl.store(losses + token, loss)

    if weights is not None:
        weight, per_sum, aim = tl.load(weights + token), 1.0 / powers, smoothing / vocabulary
        for start in range(0, stride, BLOCK):
            columns = start + lanes
            score = _score(tl.load(row + columns, columns < stride, other=0.0), cap, CAPPED)
            aims = tl.where(columns == chosen, aim + (1.0 - smoothing), aim)
            gradient = (tl.exp(score - top) * per_sum - aims) * weight
            if CAPPED:
                ratio = score * (1.0 / cap)
                gradient *= 1.0 - ratio * ratio
            gradient = tl.where(columns < vocabulary, gradient, 0.0)
            tl.store(row + columns, gradient.to(logits.dtype.element_ty), columns < stride)


def prepare(problem: Problem, params: Params, x: Tensor, weight: Tensor, *rest: Any) -> Launch:
    options, device, stride = rest[-1], x.device, triton.cdiv(len(weight), _ALIGN) * _ALIGN
    fixed = {
        "vocabulary": len(weight), "stride": stride,
        "smoothing": options.label_smoothing, "cap": options.softcap or 1.0,
        "BLOCK": params["block"], "SMOOTHED": options.label_smoothing > 0, "CAPPED": options.softcap is not None,
    }  # fmt: skip

    @cache
    def kernel(count: int) -> TritonLaunch:
        return TritonLaunch(cross_entropy_rows, count, device, fixed, num_warps=params["warps"])

    def rows(logits: Tensor, classes: Tensor, weights: Tensor | None, losses: Tensor) -> None:
        kernel(len(logits))(logits, classes, weights, losses)

    return Chunked(rows, params["chunk"], x.dtype, stride, skips=False)
