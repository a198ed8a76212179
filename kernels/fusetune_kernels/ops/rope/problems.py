"""RoPE's problems: naming a real call, making inputs for a name, and what a call must cost."""

from typing import Any

import torch

from fusetune_core.axes import DTYPE, PASS, Axis, dtype_name
from fusetune_core.errors import InputError
from fusetune_core.types import Params, Problem
from fusetune_kernels.backends.layouts import name_layout, random_tensor, simplest_layout
from fusetune_kernels.ops.rope import arguments
from fusetune_kernels.ops.rope.arguments import Options, Sizes
from fusetune_kernels.runtime.devices import DTYPES

ORDERS = {"none": (0, 1, 2, 3), "0-1": (1, 0, 2, 3), "2-3": (0, 1, 3, 2), "heads-first": (1, 2, 0, 3)}
_UNUSUAL = ("0-1", "2-3", "heads-first", "strided", "expanded")
_PACKED_ENDS = (0, 400, 542, 711, 727, 752, 1270, 1426, 1450, 1954, 2044, 2048)  # scaled to the number of tokens

AXES = (
    DTYPE,
    PASS,
    Axis("seq_len", 2048, help="positions; all the tokens, when packed"),
    Axis("batch", 1),
    Axis("heads", 32),
    Axis("head_dim", 128),
    Axis("rotary_fraction", 1.0, help="the share of each head's channels that rotate"),
    Axis("transpose", "none", "layout", ("none", *_UNUSUAL), "how the (seq, batch, heads, dim) input is stored"),
    Axis("output_transpose", False, "layout", help="store the output with batch before seq"),
    Axis("grad_layout", "dense", "layout", ("dense", *_UNUSUAL), "how the incoming gradient is stored"),
    Axis("variant", "freqs", "option", ("freqs", "cached", "cached-fp32", "packed"), "angles, or cached cos and sin"),
    Axis("pairs", "half", "option", ("half", "interleaved", "2d"), "which channels rotate together"),
    Axis("positions", "shared", "option", ("shared", "per-batch", "offsets"), "whether batch entries share angles"),
    Axis("key_heads", 0, "option", help="the heads of k, if it is rotated in the same launch"),
)


def _shape(p: Params | Problem) -> tuple[int, int, int, int]:
    return p["seq_len"], p["batch"], p["heads"], p["head_dim"]


def rotary_size(p: Params | Problem) -> int:
    return round(p["rotary_fraction"] * p["head_dim"])


def layout_of(p: Params | Problem) -> str:
    layout = p["grad_layout"] if p["pass"] == "backward" else p["transpose"]
    return "none" if layout == "dense" else layout


def _rows(p: Problem) -> int:
    """Each head of each token, those of k included."""
    return p["seq_len"] * p["batch"] * (p["heads"] + p.axes.get("key_heads", 0))


def size_of(p: Problem) -> int:
    return _rows(p) * p["head_dim"] * DTYPES[p.dtype].itemsize


def _collapse(p: dict[str, Any], layout: str) -> dict[str, Any]:
    """Gives one name to calls that are the same work."""
    backward = p["pass"] == "backward"
    p["transpose"] = "none" if backward else layout
    p["grad_layout"] = layout if backward and layout != "none" else "dense"
    p["output_transpose"] &= p["batch"] > 1 and p["seq_len"] > 1
    if (p["variant"], p["dtype"]) == ("cached-fp32", "fp32"):
        p["variant"] = "cached"
    if p["positions"] == "per-batch" and p["batch"] == 1:
        p["positions"] = "shared"
    return p


def normalize(p: dict[str, Any]) -> dict[str, Any]:
    exact, multiple = p["rotary_fraction"] * p["head_dim"], 4 if p["pairs"] == "2d" else 2
    if p["rotary_fraction"] > 1:
        raise InputError(f"rotary_fraction must be at most 1, not {p['rotary_fraction']:g}")
    if p.get("key_heads", 0) < 0:
        raise InputError(f"key_heads must be a count from 0, not {p['key_heads']}")
    rot = int(exact + 1e-6)  # models truncate
    if rot % multiple or not rot:
        raise InputError(
            f"rotary_fraction {p['rotary_fraction']:g} of head_dim {p['head_dim']} gives a rotary size of {rot}, "
            f"but it must be {'even' if multiple == 2 else 'a multiple of 4'} and above 0"
        )
    p["rotary_fraction"] = rot / p["head_dim"]
    if p["variant"] == "packed":
        p["batch"] = 1
    return _collapse(p, simplest_layout(_shape(p), layout_of(p), ORDERS))


def describe(*args: Any) -> Params:
    arguments.validate(*args)
    t, table, sin, cu_seqlens, offsets, options, *keys = args
    g = Sizes.of(t, table, options)
    cached = "cached" if table.dtype == t.dtype else "cached-fp32"
    shared = arguments.table_view(table, options).shape[1] == 1
    point = {
        "dtype": dtype_name(t.dtype),
        "pass": "backward" if options.backward else "forward",
        **dict(zip(("seq_len", "batch", "heads", "head_dim"), g.shape, strict=True)),
        "rotary_fraction": g.rot / max(g.shape[3], 1),
        "output_transpose": options.batch_first,
        "variant": "packed" if cu_seqlens is not None else "freqs" if sin is None else cached,
        "pairs": options.pairs,
        "positions": "offsets" if offsets is not None else "shared" if shared else "per-batch",
        "key_heads": keys[0].shape[arguments.AXES[options.order][2]] if keys else 0,
    }
    return _collapse(point, name_layout(g.shape, g.strides, ORDERS))


def make_inputs(p: Problem, device: torch.device) -> tuple[Any, ...]:
    seq, batch, *_ = _shape(p)
    t = random_tensor(_shape(p), layout_of(p), ORDERS, DTYPES[p.dtype], device)
    spare = 16 if p["positions"] == "offsets" else 0
    rows = (seq + spare, batch if p["positions"] == "per-batch" else 1, 1, rotary_size(p))
    table, sin, cu_seqlens, offsets = torch.randn(rows, device=device) * 100, None, None, None
    if p["variant"] == "packed":
        t = t[:, 0]
        cu_seqlens = torch.tensor([end * seq // 2048 for end in _PACKED_ENDS], dtype=torch.int32, device=device)
    elif p["variant"] != "freqs":
        dtype = t.dtype if p["variant"] == "cached" else torch.float32
        table, sin = table.cos().to(dtype), table.sin().to(dtype)
    if spare:
        offsets = torch.randint(spare, (batch if cu_seqlens is None else len(_PACKED_ENDS) - 1,), device=device)
    options = Options("sbhd" if cu_seqlens is None else "thd", p["pairs"], p["output_transpose"], p.pass_ == "backward")
    if not (key_heads := p.axes.get("key_heads")):
        return t, table, sin, cu_seqlens, offsets, options
    k = random_tensor((seq, batch, int(key_heads), p["head_dim"]), layout_of(p), ORDERS, t.dtype, device)
    return t, table, sin, cu_seqlens, offsets, options, k if cu_seqlens is None else k[:, 0]


def moved_bytes(p: Problem) -> int:
    item = DTYPES[p.dtype].itemsize
    per_angle = {"cached": 2 * item, "cached-fp32": 8}.get(p["variant"], 4)
    rows = p["seq_len"] * (p["batch"] if p["positions"] == "per-batch" else 1)
    if p["variant"] == "packed":
        rows = -(-rows * 518 // 2048)  # the longest sequence
    return size_of(p) + (item if layout_of(p) == "expanded" else size_of(p)) + rows * rotary_size(p) * per_angle


def flops(p: Problem) -> int:
    return 3 * _rows(p) * rotary_size(p)
