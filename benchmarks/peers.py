"""Peers beyond eager PyTorch: `torch.compile`, and on a GPU the other libraries that are installed."""

import importlib
from typing import Any

import torch
from cases import Function
from device import DEVICE


def compiled(function: Function) -> Function:
    """`torch.compile` at its best: specialised to each shape."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
    torch._functorch.config.donated_buffer = False  # the backward pass is run many times
    return torch.compile(function, dynamic=False, fullgraph=True)


def _installed(module: str, name: str) -> Any:
    if DEVICE.type != "cuda":
        return None
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, OSError, RuntimeError):  # absent, or built for another torch
        return None


def rope_peers(variant: str, transposed: bool, backward: bool) -> dict[str, Function]:
    peers: dict[str, Function] = {}
    if variant == "freqs" and (apex := _installed("apex.transformer.functional", "fused_apply_rotary_pos_emb")):
        peers["apex"] = lambda t, freqs: apex(t, freqs, transposed)
    if variant == "freqs" and not (transposed or backward) and (autotuned := _installed("autotuned", "rope")):
        peers["@triton.autotune"] = autotuned
    return peers


def norm_peers(kernel: str, backward: bool) -> dict[str, Function]:
    peers: dict[str, Function] = {}
    if kernel == "rms_norm":
        if liger := _installed("liger_kernel.ops.rms_norm", "LigerRMSNormFunction"):
            peers["Liger"] = lambda x, w: liger.apply(x, w, 1e-6, 0.0, "gemma", False)  # False: keep the gradient
        if apex := _installed("apex.normalization.fused_layer_norm", "fused_rms_norm_affine"):
            peers["apex"] = lambda x, w: apex(x, w, w.shape, 1e-6)
        if not backward and (autotuned := _installed("autotuned", "rms_norm")):
            peers["@triton.autotune"] = autotuned
    else:
        if liger := _installed("liger_kernel.ops.layer_norm", "LigerLayerNormFunction"):
            peers["Liger"] = lambda x, w, b: liger.apply(x, w, b, 1e-5)
        if apex := _installed("apex.normalization.fused_layer_norm", "fused_layer_norm_affine"):
            peers["apex"] = lambda x, w, b: apex(x, w, b, w.shape, 1e-5)
    return peers


def glu_peers(activation: str, backward: bool) -> dict[str, Function]:
    """Liger's backward pass overwrites its saved inputs, so it gets copies: they are made outside the timed pass."""
    names = {"silu": ("swiglu", "LigerSiLUMulFunction"), "gelu-tanh": ("geglu", "LigerGELUMulFunction")}
    if activation not in names:
        return {}
    module, name = names[activation]
    if not (liger := _installed(f"liger_kernel.ops.{module}", name)):
        return {}
    return {"Liger": (lambda gate, up: liger.apply(gate.clone(), up.clone())) if backward else liger.apply}


def attention_peers(causal: bool) -> dict[str, Function]:
    flash = _installed("flash_attn", "flash_attn_func")
    return {"flash-attn": lambda q, k, v: flash(q, k, v, causal=causal)} if flash else {}
