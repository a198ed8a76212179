"""Attention's problems: naming a real call, making inputs for a name, and what a call must cost."""

from typing import Any

import torch

from fusetune_core.axes import DTYPE, PASS, Axis, dtype_name
from fusetune_core.errors import InputError
from fusetune_core.types import Params, Problem
from fusetune_kernels.backends.layouts import name_layout, random_tensor, simplest_layout
from fusetune_kernels.ops.attention import arguments, reference
from fusetune_kernels.ops.attention.arguments import Options, Sizes
from fusetune_kernels.runtime.devices import DTYPES

ORDERS = {"none": (0, 1, 2, 3), "1-2": (0, 2, 1, 3), "0-1": (1, 0, 2, 3), "2-3": (0, 1, 3, 2)}
_UNUSUAL = ("0-1", "1-2", "2-3", "strided", "expanded")
_FOLLOWS = {"kv_len": "seq_len", "kv_heads": "heads", "value_dim": "head_dim"}

AXES = (
    DTYPE,
    PASS,
    Axis("seq_len", 2048, help="queries; all the tokens, when packed"),
    Axis("kv_len", 0, help="keys; seq_len unless given"),
    Axis("batch", 1, help="sequences"),
    Axis("heads", 32),
    Axis("kv_heads", 0, help="heads of k and v; heads unless given"),
    Axis("head_dim", 128),
    Axis("value_dim", 0, help="the head size of v; head_dim unless given"),
    Axis("causal", False, "option"),
    Axis("packed", False, "option", help="sequences of uneven lengths, divided by cu_seqlens"),
    Axis("window", 0, "option", help="the sliding window; 0 for none"),
    Axis("padded", False, "option", help="key_padding_mask is given"),
    Axis("lse_grad", False, "option", help="the backward pass is also given a gradient for lse"),
    Axis("transpose", "none", "layout", ("none", *_UNUSUAL), "how the (batch, seq, heads, dim) inputs are stored"),
    Axis("kv_transpose", "same", "layout", ("same", "none", *_UNUSUAL), "how k and v are stored, if not as q is"),
    Axis("grad_layout", "dense", "layout", ("dense", *_UNUSUAL), "how the incoming gradient is stored"),
)
ADDED_AXES = ("window", "padded")


def window(p: Problem) -> int:
    return int(p.axes.get("window", 0))


def is_padded(p: Problem) -> bool:
    return bool(p.axes.get("padded"))


def is_masked(p: Problem) -> bool:
    return bool(window(p)) or is_padded(p)


def _shapes(p: Params | Problem) -> tuple[tuple[int, int, int, int], ...]:
    """Of q, k, v and out."""
    batch = 1 if p["packed"] else p["batch"]
    queries, keys = (batch, p["seq_len"], p["heads"]), (batch, p["kv_len"], p["kv_heads"])
    return (*queries, p["head_dim"]), (*keys, p["head_dim"]), (*keys, p["value_dim"]), (*queries, p["value_dim"])


def kv_layout(p: Params | Problem) -> str:
    return p["transpose"] if p["kv_transpose"] == "same" else p["kv_transpose"]


def _layouts(p: Params | Problem) -> tuple[str, str, str]:
    """Of q, of k and v, and of the incoming gradient."""
    return p["transpose"], kv_layout(p), "none" if p["grad_layout"] == "dense" else p["grad_layout"]


def _collapse(p: dict[str, Any], q: str, kv: str, grad: str) -> dict[str, Any]:
    """Gives one name to calls that are the same work."""
    backward = p["pass"] == "backward"
    p["transpose"] = q
    p["kv_transpose"] = "same" if kv == simplest_layout(_shapes(p)[1], q, ORDERS) else kv
    p["grad_layout"] = grad if backward and grad != "none" else "dense"
    p["lse_grad"] &= backward
    p["window"] = Options(p["causal"], None, p["window"]).binding_window(p["seq_len"], p["kv_len"])
    p["causal"] &= p["seq_len"] > 1  # one query sees every key
    return p


def normalize(p: dict[str, Any]) -> dict[str, Any]:
    p |= {axis: p[axis] or p[leader] for axis, leader in _FOLLOWS.items()}
    if p["heads"] % p["kv_heads"]:
        raise InputError(f"heads must be a multiple of kv_heads, but they are {p['heads']} and {p['kv_heads']}")
    if p["window"] < 0:
        raise InputError(f"window must be above 0, or 0 for none, not {p['window']}")
    q, k, _, out = _shapes(p)
    return _collapse(p, *(simplest_layout(*each, ORDERS) for each in zip((q, k, out), _layouts(p), strict=True)))


def describe(
    q: Any, k: Any, v: Any, q_ends: Any, k_ends: Any, key_mask: Any, options: Options, *results: Any
) -> Params:
    arguments.validate(q, k, v, q_ends, k_ends, key_mask, options, *results)
    sizes = zip(
        ("batch", "seq_len", "kv_len", "heads", "kv_heads", "head_dim", "value_dim"), Sizes.of(q, v), strict=True
    )
    point = {
        "dtype": dtype_name(q.dtype),
        "pass": "backward" if results else "forward",
        **dict(sizes),
        "causal": options.causal,
        "packed": q_ends is not None,
        "window": options.window or 0,
        "padded": key_mask is not None,
        "lse_grad": bool(results) and results[3] is not None,
    }
    if q_ends is not None:
        point["batch"] = q_ends.shape[0] - 1
    laid_out = q, k, results[2] if results else q
    return _collapse(point, *(name_layout(t.shape, t.stride(), ORDERS) for t in laid_out))


def _ends(tokens: int, sequences: int) -> list[int]:
    """Lengths in the proportions 3, 1, 4, 2, 3, 1 and so on. With one token a sequence, each gets one."""
    shares = [0]
    for i in range(sequences):
        shares.append(shares[-1] + (3, 1, 4, 2)[i % 4])
    least = int(tokens >= sequences)
    return [i * least + (tokens - least * sequences) * share // max(shares[-1], 1) for i, share in enumerate(shares)]


def _sequences(p: Problem) -> list[tuple[int, int, int]]:
    """Each one's queries, keys and real keys. The padding is on the left: a quarter, none, half, an eighth, in turn."""
    lengths = [(p["seq_len"], p["kv_len"])] * p["batch"]
    if p["packed"]:
        q, k = _ends(p["seq_len"], p["batch"]), _ends(p["kv_len"], p["batch"])
        lengths = [(q[i + 1] - q[i], k[i + 1] - k[i]) for i in range(p["batch"])]
    eighths = (2, 0, 4, 1) if is_padded(p) else (0, 0, 0, 0)
    return [(queries, keys, keys - keys * eighths[i % 4] // 8) for i, (queries, keys) in enumerate(lengths)]


def _key_mask(p: Problem, device: torch.device) -> torch.Tensor:
    rows = [torch.arange(keys) >= keys - real for _, keys, real in _sequences(p)]
    return torch.cat(rows).view(_shapes(p)[1][:2]).to(device)


def make_inputs(p: Problem, device: torch.device) -> tuple[Any, ...]:
    dtype, shapes, (q_layout, kv_layout, grad_layout) = DTYPES[p.dtype], _shapes(p), _layouts(p)
    q, k, v = (
        random_tensor(shape, layout, ORDERS, dtype, device)
        for shape, layout in zip(shapes, (q_layout, kv_layout, kv_layout), strict=False)
    )
    q_ends, k_ends = (
        torch.tensor(_ends(p[axis], p["batch"]), dtype=torch.int32, device=device) if p["packed"] else None
        for axis in ("seq_len", "kv_len")
    )
    key_mask = _key_mask(p, device) if is_padded(p) else None
    args = q, k, v, q_ends, k_ends, key_mask, Options(p["causal"], None, window(p) or None)
    if p.pass_ == "forward":
        return args
    if device.type == "meta":
        out, lse = q.new_empty(shapes[3]), q.new_empty(Sizes.of(q, v).lse_shape, dtype=arguments.wide_dtype(dtype))
    else:
        out, lse = reference.forward(*args)
    dout = random_tensor(shapes[3], grad_layout, ORDERS, dtype, device)
    return *args, out, lse, dout, torch.randn_like(lse) if p["lse_grad"] else None


def moved_bytes(p: Problem) -> int:
    """Each tensor once, without the keys that no query sees. The backward pass also moves a gradient for each."""
    elements = sum(batch * seq * heads * dim for batch, seq, heads, dim in _shapes(p)) * (1 + (p.pass_ == "backward"))
    batch = _shapes(p)[0][0]
    if is_masked(p):
        unseen = sum(keys - min(real, queries + (window(p) or keys) - 1) for queries, keys, real in _sequences(p))
        elements -= unseen * p["kv_heads"] * (p["head_dim"] + p["value_dim"])
    lse, mask = 4 * batch * p["seq_len"] * p["heads"], is_padded(p) * batch * p["kv_len"]
    return elements * DTYPES[p.dtype].itemsize + lse * (1 + p["lse_grad"]) + mask


def _scores_within(queries: int, keys: int, ahead: int) -> int:
    """The pairs whose key is fewer than `ahead` positions after the query."""

    def up_to(end: int) -> int:  # the sum of each number below `end`, clamped to 0 and `keys`
        rising = min(max(end, 0), keys)
        return rising * (rising - 1) // 2 + max(end - keys, 0) * keys

    return up_to(keys + ahead) - up_to(keys - queries + ahead)


def _visible_scores(queries: int, keys: int, causal: bool, window: int) -> int:
    window = window or queries + keys
    return _scores_within(queries, keys, 1 if causal else window) - _scores_within(queries, keys, 1 - window)


def flops(p: Problem) -> int:
    """The matrix products on the scores that the masks leave: two forward, and five backward."""
    scores = sum(_visible_scores(queries, real, p["causal"], window(p)) for queries, _, real in _sequences(p))
    by_dim, by_value = (3, 2) if p.pass_ == "backward" else (1, 1)
    return 2 * scores * p["heads"] * (by_dim * p["head_dim"] + by_value * p["value_dim"])
