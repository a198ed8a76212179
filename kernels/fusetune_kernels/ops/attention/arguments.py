"""Validates an attention call, and states the arguments that every implementation takes.

    forward(q, k, v, q_ends, k_ends, key_mask, options)                         -> out, lse
    backward(q, k, v, q_ends, k_ends, key_mask, options, out, lse, dout, dlse)  -> dq, dk, dv

Tensors are (batch, seq, heads, dim), and every result is contiguous. Packed sequences have a batch of 1 and both
`ends`; otherwise those are None. `key_mask` is None, or (batch, keys) of bool. `dlse` is None if no loss reads `lse`.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch

from fusetune_core.errors import InputError
from fusetune_kernels.runtime.tensors import is_readable

Tensor = torch.Tensor


class Options(NamedTuple):
    """What a call is, apart from its tensors."""

    causal: bool
    scale: float | None = None
    window: int | None = None

    def factor(self, dim: int) -> float:
        return dim**-0.5 if self.scale is None else self.scale

    def binding_window(self, queries: int, keys: int) -> int:
        """The window, or 0 if there is none or it hides no key."""
        farthest = keys if self.causal else max(queries, keys)
        return self.window if self.window is not None and self.window < farthest else 0


class Sizes(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int
    value_dim: int

    @classmethod
    def of(cls, q: Tensor, v: Tensor) -> "Sizes":
        return cls(q.shape[0], q.shape[1], v.shape[1], q.shape[2], v.shape[2], q.shape[3], v.shape[3])

    @property
    def group(self) -> int:
        """The query heads that share one head of k and v."""
        return self.heads // self.kv_heads if self.kv_heads else 1

    @property
    def out_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.queries, self.heads, self.value_dim

    @property
    def lse_shape(self) -> tuple[int, int, int]:
        return self.batch, self.heads, self.queries


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic, and of `lse`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def named_strides(**tensors: Tensor) -> dict[str, int]:
    """`q_batch`, `q_seq`, `q_head`, `q_dim` and so on."""
    return {
        f"{name}_{axis}": stride
        for name, tensor in tensors.items()
        for axis, stride in zip(("batch", "seq", "head", "dim"), tensor.stride(), strict=True)
    }


def validate(
    q: Tensor, k: Tensor, v: Tensor, q_ends: Any, k_ends: Any, key_mask: Any, options: Options, *results: Any
) -> None:
    """Checks everything but tensor values."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.dim() != 4:
            raise InputError(f"{name} must be (batch, seq, heads, dim), not {tuple(tensor.shape)}")
    if not (q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        raise InputError(f"q, k and v must have one floating-point dtype, not {q.dtype}, {k.dtype} and {v.dtype}")
    others = ("k", k), ("v", v), ("cu_seqlens", q_ends), ("cu_seqlens_k", k_ends), ("key_padding_mask", key_mask)
    for name, other in others:
        if other is not None and other.device != q.device:
            raise InputError(f"{name} is on {other.device} but q is on {q.device}")
    if not q.shape[0] == k.shape[0] == v.shape[0]:
        raise InputError(f"q, k and v must have one batch size, not {q.shape[0]}, {k.shape[0]} and {v.shape[0]}")
    if k.shape[1] != v.shape[1]:
        raise InputError(f"k has {k.shape[1]} positions but v has {v.shape[1]}")
    if k.shape[2] != v.shape[2]:
        raise InputError(f"k has {k.shape[2]} heads but v has {v.shape[2]}")
    if q.shape[2] != k.shape[2] and (k.shape[2] == 0 or q.shape[2] % k.shape[2]):
        raise InputError(f"q has {q.shape[2]} heads, which is not a multiple of the {k.shape[2]} heads of k and v")
    if q.shape[3] != k.shape[3] or q.shape[3] == 0:
        raise InputError(f"q and k must have one head size above 0, not {q.shape[3]} and {k.shape[3]}")
    if options.window is not None and options.window < 1:
        raise InputError(f"window must be a whole number above 0, or None, not {options.window}")
    if key_mask is not None and key_mask.dtype != torch.bool:
        raise InputError(f"key_padding_mask must hold bools or integers, 1 for a real key, not {key_mask.dtype}")
    if key_mask is not None and key_mask.shape != k.shape[:2]:
        raise InputError(f"key_padding_mask must be (batch, keys), {tuple(k.shape[:2])}, not {tuple(key_mask.shape)}")
    if results:
        _validate_results(q, v, *results)
    if q_ends is None and k_ends is None:
        return
    if q_ends is None or k_ends is None:
        raise InputError("cu_seqlens_k needs cu_seqlens too")
    if q.shape[0] != 1:
        raise InputError(f"packed sequences are (tokens, heads, dim) or have a batch of 1, but q is {tuple(q.shape)}")
    for name, ends in (("cu_seqlens", q_ends), ("cu_seqlens_k", k_ends)):
        if ends.dim() != 1 or ends.dtype not in (torch.int32, torch.int64) or ends.shape[0] == 0:
            raise InputError(f"{name} must be a vector of int32 or int64 from 0, not {ends.dtype} {tuple(ends.shape)}")
    if q_ends.shape != k_ends.shape:
        raise InputError(f"cu_seqlens has {q_ends.shape[0]} entries but cu_seqlens_k has {k_ends.shape[0]}")


def validate_ends(q: Tensor, k: Tensor, v: Tensor, q_ends: Any, k_ends: Any, *rest: Any) -> None:
    """Checks the values of `cu_seqlens`. On a GPU that would stall the host, so the kernels clamp instead."""
    if q_ends is None or not is_readable(q_ends, k_ends):
        return
    for name, tensor, tokens in (("cu_seqlens", q_ends, q.shape[1]), ("cu_seqlens_k", k_ends, k.shape[1])):
        ends = tensor.tolist()
        if ends[0] != 0 or ends[-1] > tokens or any(start > end for start, end in pairwise(ends)):
            raise InputError(f"{name} must rise from 0 to at most the {tokens} tokens, not {ends!r:.200}")


def _validate_results(q: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None) -> None:
    """Checks what the backward pass is given besides the inputs."""
    g = Sizes.of(q, v)
    like_out, like_lse = (g.out_shape, q.dtype, q.device), (g.lse_shape, wide_dtype(q.dtype), q.device)
    given = ("out", out, like_out), ("dout", dout, like_out), ("lse", lse, like_lse), ("dlse", dlse, like_lse)
    for name, tensor, wanted in given:
        if tensor is not None and (found := (tuple(tensor.shape), tensor.dtype, tensor.device)) != wanted:
            raise InputError(f"{name} must be {wanted}, not {found}")
