"""Attention written out in full, to test against."""

import itertools
import math

import torch


def plain_attention(q, k, v, causal=False, scale=None, window=None, key_padding_mask=None):
    """out and lse in fp64, from the whole score matrix."""
    q, k, v = q.double(), *(t.double().repeat_interleave(q.shape[2] // k.shape[2], 2) for t in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    visible = visible_keys(q, k, causal, window)
    if key_padding_mask is not None:
        visible = visible & key_padding_mask.bool()[:, None, None]
    blind = ~visible.any(-1, keepdim=True)
    scores = scores.masked_fill(~visible & ~blind, -math.inf)
    out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).masked_fill(blind, 0), v)
    return out, scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)


def visible_keys(q, k, causal, window=None):
    visible, shift = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device), k.shape[1] - q.shape[1]
    if window is not None:
        visible = visible.triu(shift - window + 1).tril(shift + window - 1)
    return visible.tril(shift) if causal else visible


def plain_packed(q, k, v, q_ends, k_ends, causal=False, window=None, key_padding_mask=None):
    """For (1, tokens, heads, dim). The padding is a last sequence with no keys."""
    spans = zip(itertools.pairwise([*q_ends, q.shape[1]]), itertools.pairwise([*k_ends, k_ends[-1]]), strict=True)
    real = k.new_ones(k.shape[:2]) if key_padding_mask is None else key_padding_mask
    parts = [
        plain_attention(q[:, a:b], k[:, c:d], v[:, c:d], causal, None, window, real[:, c:d]) for (a, b), (c, d) in spans
    ]
    return torch.cat([out for out, _ in parts], 1), torch.cat([lse for _, lse in parts], 2)


def random_inputs(batch, queries, keys, heads, kv_heads, dim, value_dim, **options):
    shapes = (batch, queries, heads, dim), (batch, keys, kv_heads, dim), (batch, keys, kv_heads, value_dim)
    return [torch.randn(shape, **options) for shape in shapes]


def with_gradients(function, inputs, dout, dlse=None):
    """out, lse, dq, dk and dv."""
    inputs = [t.detach().requires_grad_() for t in inputs]
    out, lse = function(*inputs)
    given = [(out, dout.to(out.dtype))] + ([] if dlse is None else [(lse, dlse.to(lse.dtype))])
    outputs, grads = zip(*given, strict=True)
    return out.detach(), lse.detach(), *torch.autograd.grad(outputs, inputs, grads, materialize_grads=True)
