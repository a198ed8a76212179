"""A norm's problems: naming a real call, making inputs for a name, and what a call must cost.

A problem's input is (seq_len, batch, hidden_size). A kernel sees only rows, so `seq_len` is the longer of the two:
(1, n, h), (n, 1, h) and (n, h) are one problem.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fusetune_core.axes import DTYPE, PASS, Axis, dtype_name
from fusetune_core.types import Params, Problem
from fusetune_kernels.backends.layouts import dense_strides, random_tensor
from fusetune_kernels.ops.norm import arguments, reference
from fusetune_kernels.ops.norm.arguments import Options
from fusetune_kernels.runtime.devices import DTYPES

ORDERS = {"none": (0, 1, 2), "0-1": (1, 0, 2), "1-2": (0, 2, 1), "0-2": (2, 1, 0)}
_UNUSUAL = ("0-1", "1-2", "0-2", "strided", "expanded")
PARAMETER_DTYPES = ("same", "none", *DTYPES)

AXES = (
    DTYPE,
    PASS,
    Axis("seq_len", 2048, help="rows are seq_len × batch, and the larger of the two is called seq_len"),
    Axis("batch", 1),
    Axis("hidden_size", 4096, help="elements in a row"),
    Axis("transpose", "none", "layout", ("none", *_UNUSUAL), "how the (seq, batch, hidden) input is stored"),
    Axis("grad_layout", "dense", "layout", ("dense", *_UNUSUAL), "how the incoming gradient is stored"),
    Axis("weight", "same", "option", PARAMETER_DTYPES, "the weight's dtype"),
    Axis("frozen", False, "option", help="backward gives the input's gradient alone"),
    Axis("training", False, "option", help="forward also saves the statistics that backward needs"),
)
ADDED_AXES = ("training",)


def shape_of(p: Params | Problem) -> tuple[int, int, int]:
    return p["seq_len"], p["batch"], p["hidden_size"]


def _name_layout(shape: Sequence[int], strides: Sequence[int], lead: int) -> str:
    rows = [(shape[axis], strides[axis]) for axis in range(lead) if shape[axis] > 1]
    steps, columns = [step for _, step in rows], arguments.merge_axes(shape, [strides], range(lead, len(shape)))
    column = columns[0][1] if len(columns) == 1 else -1 if columns else 1
    if math.prod(shape) <= 1:
        return "none"
    if not any(steps) and not any(step for _, step in columns):
        return "expanded"
    if column == 1:
        return "none" if steps == sorted(steps, reverse=True) else "0-1"
    if column <= 0 or 1 not in steps:
        return "strided"
    return "0-2" if max(rows, key=lambda row: row[0])[1] == 1 else "1-2"


def _collapse(p: dict[str, Any], leading: Sequence[int], layout: str, grad_layout: str) -> dict[str, Any]:
    """Gives one name to calls that are the same work."""
    longest, backward = max(leading, default=1), p["pass"] == "backward"
    sizes = sorted((longest, math.prod(leading) // longest)) if all(leading) else (1, 0)
    p["batch"], p["seq_len"] = sizes
    p["transpose"] = "none" if backward and p.get("residual") else layout  # backward reads the sum, which is dense
    p["grad_layout"] = grad_layout if backward and grad_layout != "none" else "dense"
    for name in {"weight", "bias"} & p.keys():
        p[name] = "same" if p[name] == p["dtype"] else p[name]
    p["frozen"] = backward and p["frozen"] and (p["weight"] != "none" or p.get("bias", "none") != "none")
    p["training"] = not backward and p["training"]
    if "rounding" in p and p["weight"] == "none":
        p["rounding"] = "once"
    return p


def normalize(p: dict[str, Any]) -> dict[str, Any]:
    shape = shape_of(p)

    def as_stored(layout: str) -> str:
        if layout not in ORDERS:
            return layout if math.prod(shape) > 1 and (shape[2] > 1 or layout == "expanded") else "none"
        return _name_layout(shape, dense_strides(shape, ORDERS[layout]), 2)

    return _collapse(p, shape[:2], as_stored(p["transpose"]), as_stored(p["grad_layout"].replace("dense", "none")))


def describe(*args: Any) -> Params:
    arguments.validate(*args)
    x, weight, bias, added, grad, _, options = args
    lead = x.dim() - len(options.shape)
    point = {
        "dtype": dtype_name(x.dtype),
        "pass": "forward" if grad is None else "backward",
        "hidden_size": math.prod(x.shape[lead:]),
        "weight": "none" if weight is None else dtype_name(weight.dtype),
        "bias": "none" if bias is None else dtype_name(bias.dtype),
        "frozen": not options.training,
        "training": options.training,
        "rounding": options.rounding,
        "residual": added is not None,
    }
    layouts = ("none" if t is None else _name_layout(t.shape, t.stride(), lead) for t in (x, grad))
    return _collapse(point, x.shape[:lead], *layouts)


def parameter_dtype(p: Problem, name: str) -> torch.dtype | None:
    chosen = p.axes.get(name, "none")
    return None if chosen == "none" else DTYPES[p.dtype if chosen == "same" else chosen]


def _output_dtype(p: Problem) -> torch.dtype:
    return arguments.output_dtype(DTYPES[p.dtype], parameter_dtype(p, "weight"), p.axes.get("rounding", "once"))


def make_inputs(p: Problem, device: torch.device) -> tuple[Any, ...]:
    shape, dtype, backward = shape_of(p), DTYPES[p.dtype], p.pass_ == "backward"
    x = random_tensor(shape, p["transpose"], ORDERS, dtype, device)
    weight, bias = (
        None if kind is None else torch.randn(shape[2], dtype=kind, device=device)
        for kind in (parameter_dtype(p, "weight"), parameter_dtype(p, "bias"))
    )
    added = torch.randn(shape, dtype=dtype, device=device) if p.axes.get("residual") else None
    training = not p["frozen"] if backward else bool(p.axes.get("training"))
    options = Options("bias" in p.axes, shape[2:], 1e-5, p.axes.get("rounding", "once"), training)
    if not backward:
        if training and p["transpose"] != "expanded":
            # Standard normal rows all have statistics near 0 and 1, and wrong ones would pass the check.
            per_row = torch.rand((2, *shape[:2], 1), dtype=dtype, device=device)
            x.mul_(0.5 + 2 * per_row[0]).add_(2 * per_row[1] - 1)
        return x, weight, bias, added, None, None, options
    grad = random_tensor(shape, p["grad_layout"].replace("dense", "none"), ORDERS, _output_dtype(p), device)
    return x, weight, bias, added, grad, reference.pack(x, reference.moments(x, options), options), options


def moved_bytes(p: Problem) -> int:
    elements, item, out_item = math.prod(shape_of(p)), DTYPES[p.dtype].itemsize, _output_dtype(p).itemsize
    kinds = [parameter_dtype(p, name) for name in ("weight", "bias")]
    weight, bias = (0 if kind is None else p["hidden_size"] * kind.itemsize for kind in kinds)
    x, residual = item * (1 if p["transpose"] == "expanded" else elements), item * elements * p.axes.get("residual", 0)
    stats = 4 * p["seq_len"] * p["batch"] * (1 + ("bias" in p.axes))
    if p.pass_ == "forward":
        return x + weight + bias + elements * out_item + 2 * residual + (stats if p.axes.get("training") else 0)
    grad = out_item * (1 if p["grad_layout"] == "expanded" else elements)
    return x + grad + stats + weight + residual + elements * item + (0 if p["frozen"] else weight + bias)


def flops(p: Problem) -> int:
    centered, backward = "bias" in p.axes, p.pass_ == "backward"
    return math.prod(shape_of(p)) * ((9 if backward else 4) + 4 * centered + p.axes.get("residual", 0))
