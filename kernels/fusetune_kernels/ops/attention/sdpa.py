"""Which backends of `scaled_dot_product_attention` can run a problem, and which of them torch's switches allow."""

import torch

from fusetune_core.space import Space
from fusetune_core.types import Device, Params, Problem
from fusetune_kernels._torch_compat import cudnn_sdp_enabled, efficient_sdp_enabled, flash_sdp_enabled, math_sdp_enabled
from fusetune_kernels.ops.attention.problems import is_masked

_MAX_GRID = 65535  # sequences or heads: CUDA's limit on the second and third axes of a grid


def switches() -> tuple[bool, bool, bool, bool]:
    """Whether flash, cudnn, efficient and math are on. Whatever remembers a choice of config has this in its key."""
    return flash_sdp_enabled(), cudnn_sdp_enabled(), efficient_sdp_enabled(), math_sdp_enabled()


def backends(p: Problem, device: Device) -> tuple[str, ...]:
    """Those that support the problem and are switched on, the usual best first. There may be none."""
    allowed = dict(zip(("flash", "cudnn", "efficient", "math"), switches(), strict=True))
    allowed["cudnn"] &= not torch.are_deterministic_algorithms_enabled()
    return tuple(name for name in (*_fused(p, device), "math") if allowed[name])


def default_backend(p: Problem, device: Device) -> str:
    """With every backend off, `math` is still the last resort for a call that none of our kernels can run."""
    return next(iter(backends(p, device)), "math")


def space(p: Problem, device: Device) -> Space:
    """`masked` keeps a backend that won without a mask from being looked up for a call with one: it skips no tile."""
    return Space({"backend": backends(p, device)} | ({"masked": (True,)} if is_masked(p) else {}))


def default(p: Problem, device: Device) -> Params:
    return {"backend": default_backend(p, device)} | ({"masked": True} if is_masked(p) else {})


def _fused(p: Problem, device: Device) -> tuple[str, ...]:
    dim, value_dim, half = p["head_dim"], p["value_dim"], p.dtype in ("bf16", "fp16")
    if p["lse_grad"] or not all(size for _, size in p.sizes) or not (half or p.dtype == "fp32"):
        return ()
    if device.kind == "cpu":
        return ("flash",) if dim == value_dim and not p["packed"] else ()
    sequences = p["batch"] + 2 * p["packed"]  # packing adds two, for the padding
    if device.kind != "cuda" or dim % 8 or value_dim % 8 or max(sequences, p["heads"]) > _MAX_GRID:
        return ()
    ampere = device.arch.startswith("sm_") and int(device.arch[3:]) >= 80
    modern = ampere or device.arch.startswith("gfx")
    flash = modern and half and dim == value_dim <= 256
    if is_masked(p):  # only this backend takes any mask, with rows that see nothing
        return ("efficient",) if not p["packed"] and (modern or p.dtype != "bf16") else ()
    if p["packed"]:
        return ("flash",) if flash and ampere else ()
    shifted = p["causal"] and 1 < p["seq_len"] < p["kv_len"]
    supported = {
        "flash": flash and (ampere or not shifted),
        "cudnn": ampere and half and p["kv_len"] > 1 and not shifted and _cudnn_takes_heads(p, device.arch),
        "efficient": modern or p.dtype != "bf16",
    }
    return tuple(name for name, works in supported.items() if works)


def _cudnn_takes_heads(p: Problem, arch: str) -> bool:
    dims = p["head_dim"], p["value_dim"]
    if max(dims) <= 128:
        return True
    if arch == "sm_90":
        fits = dims in ((192, 128), (256, 256)) if p.pass_ == "backward" else max(dims) <= 256
        return fits and _cudnn_version() >= 91000
    return arch in ("sm_100", "sm_103") and dims == (192, 128) and _cudnn_version() >= 91100


def _cudnn_version() -> int:
    try:
        return torch.backends.cudnn.version() or 0
    except RuntimeError:  # the library that was loaded is not the one that torch was built for
        return 0
