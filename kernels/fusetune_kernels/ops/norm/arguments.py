"""Validates a norm's call and restates it as rows, for every implementation.

All implementations take `(x, weight, bias, added, grad, stats, options)` and return three contiguous tensors or Nones.

            added                 grad, stats   returns
forward     the residual          None          output, x + residual, statistics
backward    the sum's gradient    given         the gradients of x, weight and bias

After a forward pass with a residual, the backward pass takes the sum as its `x`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fusetune_core.errors import InputError, unknown
from fusetune_kernels.backends.layouts import dense_strides, merge_axes
from fusetune_kernels.kernel import Launch

Tensor = torch.Tensor
ROUNDINGS = ("once", "llama", "gemma")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Options(NamedTuple):
    """What a call is, apart from its tensors."""

    centered: bool  # LayerNorm subtracts the mean
    shape: tuple[int, ...]  # the normalised axes
    eps: float
    rounding: str
    training: bool  # forward returns the statistics; backward returns the gradients of weight and bias


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return dense_strides(shape, range(len(shape)))


def output_dtype(x: torch.dtype, weight: torch.dtype | None, rounding: str) -> torch.dtype:
    return torch.promote_types(x, weight) if rounding == "llama" and weight is not None else x


def working_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def stats_shape(x: Tensor, options: Options) -> tuple[int, int]:
    """Each row's mean, if it is subtracted, and then each row's reciprocal deviation."""
    return 1 + options.centered, math.prod(x.shape[: x.dim() - len(options.shape)])


def validate_shape(x: Tensor, weight: Any, options: Options) -> None:
    shape = tuple(options.shape)
    ends = tuple(x.shape[-max(len(shape), 1) :])
    if not shape or ends != shape:
        name = "weight" if not options.centered and weight is not None and weight.shape == shape else "normalized_shape"
        raise InputError(f"{name} is {shape} but x, of shape {tuple(x.shape)}, ends in {ends}")
    if options.rounding not in ROUNDINGS:
        raise unknown("rounding", options.rounding, ROUNDINGS)


def validate(x: Tensor, weight: Any, bias: Any, added: Any, grad: Any, stats: Any, options: Options) -> None:
    validate_shape(x, weight, options)
    shape = tuple(options.shape)
    if not options.eps >= 0:
        raise InputError(f"eps must be a number from 0, not {options.eps!r}")
    for name, tensor, wanted, owner in (
        ("x", x, x.shape, "x"),
        ("weight", weight, shape, "normalized_shape"),
        ("bias", bias, shape, "normalized_shape"),
        ("residual", added, x.shape, "x"),
        ("grad", grad, x.shape, "x"),
    ):
        if tensor is None:
            continue
        if tensor.dtype not in _FLOATS:
            raise InputError(f"{name} must be fp32, bf16, fp16 or fp64, not {tensor.dtype}")
        if tensor.device != x.device:
            raise InputError(f"{name} is on {tensor.device} but x is on {x.device}")
        if tensor.shape != wanted:
            raise InputError(f"{name} is {tuple(tensor.shape)} but {owner} is {tuple(wanted)}")
    if added is not None and added.dtype != x.dtype:
        raise InputError(f"residual is {added.dtype} but x is {x.dtype}")
    if grad is not None:
        dtype = output_dtype(x.dtype, None if weight is None else weight.dtype, options.rounding)
        if grad.dtype != dtype:
            raise InputError(f"grad is {grad.dtype} but the output is {dtype}")
        if (stats.shape, stats.dtype, stats.device) != (stats_shape(x, options), working_dtype(x), x.device):
            raise InputError(f"stats, {stats.dtype} {tuple(stats.shape)}, are not from the forward pass of this x")


@dataclass(frozen=True)
class Rows:
    """A call as (outer, middle, inner) rows of `width`, in the order of a tensor stored by columns, or else of x.

    `fields` holds the sizes `middle` and `inner`, and strides named like `x_outer` and `grad_column`. The `out` strides
    count rows, and the others count elements.
    """

    count: int
    width: int
    fields: dict[str, int]
    copied: tuple[bool, ...]  # for each of the first five arguments, whether it has to be made contiguous first

    @classmethod
    def of(cls, x: Tensor, weight: Any, bias: Any, added: Any, grad: Any, options: Options, copy: bool) -> "Rows":
        """Only a layout that three row strides and one column stride cannot describe is copied without `copy`."""
        lead, dense = x.dim() - len(options.shape), contiguous_strides(x.shape)
        width, columns, tensors = math.prod(x.shape[lead:]), range(lead, x.dim()), (x, added, grad)
        copied = [t is not None and (copy or len(merge_axes(x.shape, [t.stride()], columns)) > 1) for t in tensors]
        strides = [dense if t is None or again else t.stride() for t, again in zip(tensors, copied, strict=True)]
        by_columns = (each for each in strides if any(each[axis] == 1 < x.shape[axis] for axis in range(lead)))
        leader = next(by_columns, strides[0])
        rows = merge_axes(x.shape, [*strides, dense], sorted(range(lead), key=lambda axis: -leader[axis]))
        if len(rows) > 3:
            return cls.of(x, weight, bias, added, grad, options, True)
        outer, middle, inner = [(1, 0, 0, 0, 0)] * (3 - len(rows)) + rows
        column = (merge_axes(x.shape, strides, columns) or [(1, 1, 1, 1)])[0]
        fields = {"middle": middle[0], "inner": inner[0]}
        for axis, (_, *steps) in (("outer", outer), ("middle", middle), ("inner", inner), ("column", column)):
            fields |= {f"{name}_{axis}": step for name, step in zip(("x", "added", "grad"), steps, strict=False)}
            if axis != "column":
                fields[f"out_{axis}"] = steps[3] // width
        gapped = [each is not None and not each.is_contiguous() for each in (weight, bias)]
        return cls(outer[0] * middle[0] * inner[0], width, fields, (copied[0], *gapped, *copied[1:]))

    def copying_first(self, launch: Launch, stats: Tensor | None) -> Launch:
        copied = *self.copied, stats is not None and not stats.is_contiguous(), False
        if not any(copied):
            return launch
        return lambda *args: launch(*(a.contiguous() if again else a for a, again in zip(args, copied, strict=True)))
