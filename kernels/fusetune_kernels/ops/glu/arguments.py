"""Validates a gated activation's call and restates it as rows, for every implementation.

All implementations take `(gate, up, grad, activation)`. The forward pass has no `grad`, and returns one contiguous
tensor. The backward pass returns two, the gradients of `gate` and `up`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusetune_core.errors import InputError, unknown
from fusetune_kernels.backends.layouts import dense_strides, merge_axes
from fusetune_kernels.kernel import Launch

Tensor = torch.Tensor

ACTIVATIONS = ("silu", "gelu-tanh", "gelu")
INPUTS = ("gate", "up", "grad")


def output_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return dense_strides(shape, range(len(shape)))


def validate(gate: Tensor, up: Tensor, grad: Tensor | None, activation: str, one_dtype: bool = True) -> None:
    if activation not in ACTIVATIONS:
        raise unknown("activation", activation, ACTIVATIONS)
    for name, tensor in zip(INPUTS, (gate, up, grad), strict=True):
        if tensor is None:
            continue
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            raise InputError(f"{name} must be fp32, bf16, fp16 or fp64, not {tensor.dtype}")
        if tensor.device != gate.device:
            raise InputError(f"{name} is on {tensor.device} but gate is on {gate.device}")
        if tensor.shape != gate.shape:
            raise InputError(f"{name} is {tuple(tensor.shape)} but gate is {tuple(gate.shape)}")
        if one_dtype and tensor.dtype != gate.dtype:
            raise InputError(f"{name} is {tensor.dtype} but gate is {gate.dtype}")


@dataclass(frozen=True)
class Rows:
    """A call as (outer, inner) rows of `width`. `strides` count elements, and have names such as `gate_outer`."""

    count: int
    inner: int
    width: int
    strides: dict[str, int]
    copied: bool  # whether the inputs have to be made contiguous first

    @classmethod
    def of(cls, gate: Tensor, up: Tensor, grad: Tensor | None, copy: bool, longest: bool = False) -> "Rows":
        """A row is the last axis, or if `longest`, as many of the last axes as can be merged.

        Without `copy`, only a layout that three strides cannot describe is copied.
        """
        shape, dense = gate.shape, output_strides(gate.shape)
        strides = [dense if t is None or copy else t.stride() for t in (gate, up, grad)]
        axes, single = range(len(shape)), (1, 1, 1, 1)
        if longest:
            *rows, column = merge_axes(shape, strides, axes) or [single]
        else:
            rows, (column,) = merge_axes(shape, strides, axes[:-1]), merge_axes(shape, strides, axes[-1:]) or [single]
        if len(rows) > 2:
            return cls.of(gate, up, grad, True, longest)
        outer, inner = [(1, 0, 0, 0)] * (2 - len(rows)) + rows
        named = {
            f"{name}_{axis}": step
            for axis, (_, *steps) in (("outer", outer), ("inner", inner), ("column", column))
            for name, step in zip(INPUTS, steps, strict=True)
        }
        return cls(outer[0] * inner[0], inner[0], column[0], named, copy)

    def copying_first(self, launch: Launch) -> Launch:
        def copying(gate: Tensor, up: Tensor, grad: Tensor | None, activation: str) -> Any:
            return launch(gate.contiguous(), up.contiguous(), None if grad is None else grad.contiguous(), activation)

        return copying if self.copied else launch
