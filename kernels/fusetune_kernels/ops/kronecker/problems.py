"""The factor update's problems: naming a real call, making inputs for a name, and what a call must cost."""

from dataclasses import replace
from typing import Any

import torch

from fusetune_core.axes import DTYPE, PASS, Axis, dtype_name
from fusetune_core.types import Params, Problem
from fusetune_kernels.backends.layouts import name_layout, random_tensor, simplest_layout
from fusetune_kernels.ops.kronecker import arguments
from fusetune_kernels.runtime.devices import DTYPES, tf32_allowed

ORDERS = {"none": (0, 1), "0-1": (1, 0)}

AXES = (
    replace(DTYPE, default="fp32", help="the gradient's element type"),
    replace(PASS, choices=("forward",), help="the update has no gradient"),
    Axis("rows", 1024),
    Axis("columns", 1024),
    Axis("transpose", "none", "layout", ("none", "0-1", "strided"), "how the gradient is stored"),
    Axis("factor_dtype", "fp32", "option", ("fp32",)),
    Axis("tf32", False, "option", help="whether torch's matmul precision allows TF32, for an fp32 gradient"),
)


def normalize(p: dict[str, Any]) -> dict[str, Any]:
    layout = simplest_layout((p["rows"], p["columns"]), p["transpose"], ORDERS)
    return p | {"transpose": layout, "tf32": p["tf32"] and p["dtype"] == "fp32"}


def describe(left: torch.Tensor, right: torch.Tensor, grad: torch.Tensor, weight: float) -> Params:
    arguments.validate(left, right, grad, weight)
    return {
        "dtype": dtype_name(grad.dtype),
        "rows": grad.shape[0],
        "columns": grad.shape[1],
        "transpose": name_layout(grad.shape, grad.stride(), ORDERS),
        "factor_dtype": dtype_name(left.dtype),
        "tf32": tf32_allowed() and grad.dtype == torch.float32,
    }


def make_inputs(p: Problem, device: torch.device) -> tuple[Any, ...]:
    shape = p["rows"], p["columns"]
    left, right = (torch.randn(size, size, dtype=DTYPES[p["factor_dtype"]], device=device) for size in shape)
    return left, right, random_tensor(shape, p["transpose"], ORDERS, DTYPES[p.dtype], device), 0.05


def moved_bytes(p: Problem) -> int:
    factors = 2 * (p["rows"] ** 2 + p["columns"] ** 2) * DTYPES[p["factor_dtype"]].itemsize
    return factors + p["rows"] * p["columns"] * DTYPES[p.dtype].itemsize


def flops(p: Problem) -> int:
    """One triangle of each product."""
    return p["rows"] * p["columns"] * (p["rows"] + p["columns"] + 2)
