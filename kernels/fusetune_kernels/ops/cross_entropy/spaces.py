"""The configs of each implementation, and their defaults. Nothing here needs either compiler."""

import torch

from fusetune_core.gpus import power_of_two
from fusetune_core.space import Space
from fusetune_core.types import Device, Params, Problem
from fusetune_kernels.backends.pages import thread_choices
from fusetune_kernels.runtime.devices import FUSED_DTYPES

_CHUNKS = tuple(1 << power for power in range(6, 14))
_BLOCKS = tuple(1 << power for power in range(8, 15))


def _chunks(p: Problem) -> tuple[int, ...]:
    """The largest chunk is usually the fastest, so memory sets the limit: a quarter of the tokens, rounded up."""
    return tuple(n for n in _CHUNKS if n <= max(power_of_two(p["tokens"]) // 4, _CHUNKS[0]))


def _has_bf16_instructions() -> bool:
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _widens(p: Problem, device: Device) -> bool:
    """On a CPU, fp16 gradients are multiplied in fp32 either way."""
    return device.kind == "cpu" and (p.dtype == "fp16" or (p.dtype == "bf16" and not _has_bf16_instructions()))


def _default_chunk(p: Problem, device: Device) -> int:
    """Each chunk reads the weight and rewrites its fp32 gradient. Faster matmuls need more tokens to hide that."""
    enough = 4096 if device.kind != "cpu" else 512 if p.dtype == "bf16" and not _widens(p, device) else 256
    return min(_chunks(p)[-1], enough)


def numba_space(p: Problem, device: Device) -> Space | None:
    if p.dtype not in FUSED_DTYPES:
        return None
    widen = (False,) if p.dtype == "fp32" else (False, True)
    return Space({"chunk": _chunks(p), "widen": widen, "threads": thread_choices(device.units)})


def numba_default(p: Problem, device: Device) -> Params:
    chunk = _default_chunk(p, device)
    most = min(chunk, p["tokens"]) * p["vocab_size"] >> 14
    threads = max(n for n in thread_choices(device.units) if n == 1 or n <= most)
    return {"chunk": chunk, "widen": _widens(p, device), "threads": threads}


def _blocks(p: Problem) -> tuple[int, ...]:
    return tuple(n for n in _BLOCKS if n <= max(power_of_two(p["vocab_size"]), _BLOCKS[0]))


def triton_space(p: Problem, device: Device) -> Space | None:
    if p.dtype not in FUSED_DTYPES:
        return None
    parameters = {"chunk": _chunks(p), "block": _blocks(p), "warps": (1, 2, 4, 8, 16)}
    return Space(parameters, lambda c: 8 <= c["block"] // (32 * c["warps"]) <= 32)


def triton_default(p: Problem, device: Device) -> Params:
    block = min(_blocks(p)[-1], 4096)
    return {"chunk": _default_chunk(p, device), "block": block, "warps": max(block // 512, 1)}


def _operator_applies(p: Problem) -> bool:
    """`F.linear_cross_entropy` has no cap, holds all the logits to smooth labels, and gives no fp32 loss for halves."""
    plain = p.dtype == "fp32" and not p["softcap"] and not p["smoothing"] and all(size for _, size in p.sizes)
    return plain and hasattr(torch.nn, "LinearCrossEntropyOptions")


def torch_space(p: Problem, device: Device) -> Space:
    chunks = sorted({torch_default(p, device)["chunk"], _chunks(p)[-1]})
    operator = (False, True) if _operator_applies(p) else (False,)
    return Space({"chunk": chunks, "widen": (_widens(p, device),), "operator": operator})


def torch_default(p: Problem, device: Device) -> Params:
    """Its rows take further copies of the chunk, so the chunk is smaller."""
    return {"chunk": min(_default_chunk(p, device), _chunks(p)[-2:][0]), "widen": _widens(p, device), "operator": False}
