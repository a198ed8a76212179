"""The operators behind `scaled_dot_product_attention` and `varlen_attn`, each with our mask and our `lse`."""

import math
from typing import Any

import torch
from torch.nn.functional import pad

from fusetune_kernels._torch_compat import aten_operator

Tensor = torch.Tensor


def _bottom_right(q: Tensor, k: Tensor) -> Tensor:
    """The additive causal mask. Its rows are padded to the alignment that the efficient backend needs."""
    queries, keys = q.shape[2], k.shape[2]
    mask = q.new_full((queries, -(-keys // 16) * 16), -math.inf).triu_(keys - queries + 1)
    return mask[:, :keys].expand(*q.shape[:3], keys)


def additive(visible: Tensor, q: Tensor) -> Tensor:
    """(batch or 1, queries or 1, keys) of bool as an additive mask, padded in the same way."""
    keys = visible.shape[2]
    mask = q.new_full((*visible.shape[:2], -(-keys // 16) * 16), -math.inf)[:, :, :keys]
    return mask.masked_fill_(visible, 0).unsqueeze(1).expand(*q.shape[:3], keys)


def _no_dropout(q: Tensor, device: torch.device | str, dtype: torch.dtype = torch.int64) -> tuple[Tensor, Tensor]:
    """A seed and an offset, which are never read."""
    return q.new_empty(2, dtype=dtype, device=device), q.new_empty((), dtype=dtype, device=device)


# Each pair takes (batch, heads, seq, dim) with no more queries than keys if `causal`, and masks bottom-right.
# Two also take an additive `mask`, in place of `causal`.


def _cpu_flash(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, mask: Tensor | None = None) -> Any:
    operator = aten_operator("scaled_dot_product_flash_attention_for_cpu")
    if mask is None and (not causal or q.shape[2] == k.shape[2]):
        return operator(q, k, v, 0.0, causal, scale=scale)
    return operator(q, k, v, attn_mask=_bottom_right(q, k) if mask is None else mask, scale=scale)


def _cpu_flash_backward(
    dout: Tensor, q: Tensor, k: Tensor, *rest: Tensor, causal: bool, scale: float, mask: Tensor | None = None
) -> Any:
    mask = _bottom_right(q, k) if causal and q.shape[2] != k.shape[2] else mask
    operator = aten_operator("scaled_dot_product_flash_attention_for_cpu_backward")
    return operator(dout, q, k, *rest, 0.0, causal and mask is None, attn_mask=mask, scale=scale)


def _flash(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Any:
    operator = aten_operator("scaled_dot_product_flash_attention")  # its mask is already bottom-right
    return operator(q, k, v, 0.0, causal, scale=scale)[:2]


def _flash_backward(dout: Tensor, q: Tensor, k: Tensor, *rest: Tensor, causal: bool, scale: float) -> Any:
    lengths, seeds = (None, None, q.shape[2], k.shape[2]), _no_dropout(q, q.device, torch.uint64)
    operator = aten_operator("scaled_dot_product_flash_attention_backward")
    return operator(dout, q, k, *rest, *lengths, 0.0, causal, *seeds, scale=scale)


def _cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Any:
    out, lse, *_ = aten_operator("scaled_dot_product_cudnn_attention")(q, k, v, None, True, 0.0, causal, scale=scale)
    return out, lse.reshape(q.shape[:3])


def _cudnn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *, causal: bool, scale: float
) -> Any:
    offset, lengths = _no_dropout(q, q.device)[1], (None, None, q.shape[2], k.shape[2])
    operator = aten_operator("scaled_dot_product_cudnn_attention_backward")
    return operator(dout, q, k, v, out, lse.unsqueeze(3), offset, offset, None, *lengths, 0.0, causal, scale=scale)


def _ungrouped(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """k and v with a head for each of q's, and the mask if `is_causal` would be wrong."""
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    return k, v, _bottom_right(q, k) if causal and q.shape[2] != k.shape[2] else mask


def _efficient(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, mask: Tensor | None = None) -> Any:
    k, v, mask = _ungrouped(q, k, v, causal, mask)
    operator = aten_operator("scaled_dot_product_efficient_attention")
    out, lse, *_ = operator(q, k, v, mask, True, 0.0, causal and mask is None, scale=scale)
    return out, lse[:, :, : q.shape[2]]


def _efficient_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    causal: bool,
    scale: float,
    mask: Tensor | None = None,
) -> Any:
    kv_heads, offset = k.shape[1], _no_dropout(q, "cpu")[1]
    k, v, mask = _ungrouped(q, k, v, causal, mask)
    if q.shape[2] % 32 and not torch.version.hip:
        lse = pad(lse, (0, -q.shape[2] % 32), value=math.inf)
    dq, dk, dv, _ = aten_operator("scaled_dot_product_efficient_attention_backward")(
        dout, q, k, v, mask, out, lse, offset, offset, 0.0, [True, True, True, False], causal and mask is None,
        scale=scale,
    )  # fmt: skip
    if kv_heads != q.shape[1]:
        dk, dv = (each.unflatten(1, (kv_heads, -1)).sum(2) for each in (dk, dv))
    return dq, dk, dv


ON_CPU = {"flash": (_cpu_flash, _cpu_flash_backward)}
ON_GPU = {
    "flash": (_flash, _flash_backward),
    "cudnn": (_cudnn, _cudnn_backward),
    "efficient": (_efficient, _efficient_backward),
}


# The packed pair takes (tokens, heads, dim), an lse of (heads, tokens), and both `cu_seqlens` as the user gave them.


def _spans(q: Tensor, k: Tensor, q_ends: Tensor, k_ends: Tensor) -> tuple[Tensor, Tensor, int, int]:
    """Both `cu_seqlens` as the operator needs them, and a bound on each side's longest sequence.

    The operator trusts the values, so they are made to rise within bounds. It writes nothing for padding, so the
    padding becomes two more sequences: queries with no keys, and keys with no queries. It fills those with zeros.
    """
    queries, keys = q.shape[0], k.shape[0]
    q_ends, k_ends = q_ends.clamp(0, queries).int().cummax(0)[0], k_ends.clamp(0, keys).int().cummax(0)[0]
    q_ends, k_ends = pad(q_ends, (0, 2), value=queries), pad(torch.cat((k_ends, k_ends[-1:])), (0, 1), value=keys)
    return q_ends, k_ends, max(queries, 2), keys  # a bound of 1 would promise exactly one query in every sequence


def packed_flash(q: Tensor, k: Tensor, v: Tensor, *ends: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    operator = aten_operator("flash_attention_forward")
    out, lse, *_ = operator(q, k, v, *_spans(q, k, *ends), 0.0, causal, False, scale=scale)
    # Its lse is +inf both for a query with no keys, whose row is 0, and for a NaN query, whose row is NaN.
    return out, torch.where(lse == math.inf, out[:, :, 0].T - math.inf, lse)


def packed_flash_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *ends: Tensor, causal: bool, scale: float
) -> Any:
    lse, seeds = lse.masked_fill(lse == -math.inf, math.inf).contiguous(), _no_dropout(q, q.device, torch.uint64)
    operator = aten_operator("flash_attention_backward")
    return operator(dout, q, k, v, out, lse, *_spans(q, k, *ends), 0.0, causal, *seeds, scale=scale)
