"""The calls that `shapes.jsonl` recorded, and that `table.json` was tuned for."""

import torch

import fusetune_kernels as fk


def step():
    x, weight = torch.randn(6, 3, 2, 16, requires_grad=True), torch.randn(16, requires_grad=True)
    y = fk.fused_apply_rotary_pos_emb(x, torch.randn(6, 1, 1, 16))
    y = fk.fused_layer_norm(fk.fused_rms_norm_fn(y, weight), 16, weight, weight)
    fk.flash_attention(y, y, y, causal=True).backward(torch.randn(6, 3, 2, 16))
    fk.update_kronecker_factors([torch.eye(8), torch.eye(16)], torch.randn(8, 16), 0.9)
