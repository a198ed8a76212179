"""The gated activations' problems: naming a real call, making inputs for a name, and what a call must cost."""

import math
from typing import Any

import torch

from fusetune_core.axes import DTYPE, PASS, Axis, dtype_name
from fusetune_core.types import Params, Problem
from fusetune_kernels.backends.layouts import random_tensor
from fusetune_kernels.ops.glu import arguments
from fusetune_kernels.runtime.devices import DTYPES

Tensor = torch.Tensor

_ORDERS = {"none": (0, 1), "0-1": (1, 0)}
_UNUSUAL = ("halves", "0-1", "strided", "expanded")

AXES = (
    DTYPE,
    PASS,
    Axis("seq_len", 2048, help="rows are seq_len × batch, and a problem counts them all as seq_len"),
    Axis("batch", 1),
    Axis("intermediate_size", 8192, help="elements in a row of gate or up"),
    Axis("activation", "silu", "option", arguments.ACTIVATIONS, "what is applied to the gate"),
    Axis("transpose", "none", "layout", ("none", *_UNUSUAL), "how the (rows, intermediate) inputs are stored"),
    Axis("grad_layout", "dense", "layout", ("dense", *_UNUSUAL), "how the incoming gradient is stored"),
)


def size_of(p: Problem) -> int:
    """The bytes of one tensor."""
    return p["seq_len"] * p["intermediate_size"] * DTYPES[p.dtype].itemsize


def layouts_of(p: Problem) -> set[str]:
    return {p["transpose"], p["grad_layout"]} - {"none", "dense"}


def _layout(t: Tensor) -> str | None:
    """None if it is contiguous. "halves" stands for any contiguous rows that do not follow one another."""
    if t.is_contiguous():
        return None
    steps = [stride for size, stride in zip(t.shape, t.stride(), strict=True) if size > 1]
    return "expanded" if not any(steps) else "halves" if steps[-1] == 1 else "0-1" if 1 in steps else "strided"


def _random(rows: int, width: int, layout: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    if layout == "halves":
        return torch.randn(rows, 2 * width, dtype=dtype, device=device)[:, :width]
    return random_tensor((rows, width), "none" if layout == "dense" else layout, _ORDERS, dtype, device)


def normalize(p: dict[str, Any]) -> dict[str, Any]:
    rows, width = p["seq_len"] * p["batch"], p["intermediate_size"]

    def simplest(layout: str) -> str | None:
        """With one row or one column, some layouts are the same memory."""
        if min(rows, width) == 1:
            return _layout(_random(rows, width, layout, torch.float32, torch.device("meta")))
        return layout if layout in _UNUSUAL else None

    grad_layout = simplest(p["grad_layout"]) if p["pass"] == "backward" else None
    layouts = {"transpose": simplest(p["transpose"]) or "none", "grad_layout": grad_layout or "dense"}
    return p | {"seq_len": rows, "batch": 1} | layouts


def describe(gate: Tensor, up: Tensor, grad: Tensor | None, activation: str) -> Params:
    arguments.validate(gate, up, grad, activation)
    return {
        "dtype": dtype_name(gate.dtype),
        "pass": "forward" if grad is None else "backward",
        "seq_len": math.prod(gate.shape[:-1]),
        "intermediate_size": math.prod(gate.shape[-1:]),
        "activation": activation,
        "transpose": _layout(gate) or _layout(up) or "none",
        "grad_layout": (grad is not None and _layout(grad)) or "dense",
    }


def make_inputs(p: Problem, device: torch.device) -> tuple[Any, ...]:
    rows, width, dtype = p["seq_len"], p["intermediate_size"], DTYPES[p.dtype]
    if p["transpose"] == "halves":
        gate, up = torch.randn(rows, 2 * width, dtype=dtype, device=device).chunk(2, -1)
    else:
        gate, up = (_random(rows, width, p["transpose"], dtype, device) for _ in range(2))
    grad = _random(rows, width, p["grad_layout"], dtype, device) if p.pass_ == "backward" else None
    return gate, up, grad, p["activation"]


def moved_bytes(p: Problem) -> int:
    def read(layout: str) -> int:
        return DTYPES[p.dtype].itemsize if layout == "expanded" else size_of(p)

    forward = 2 * read(p["transpose"]) + size_of(p)
    return forward if p.pass_ == "forward" else forward + read(p["grad_layout"]) + size_of(p)


def flops(p: Problem) -> int:
    """SiLU's count, with an exponential as one. The GELUs take a few more."""
    return p["seq_len"] * p["intermediate_size"] * (4 if p.pass_ == "forward" else 11)
