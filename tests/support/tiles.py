"""A Triton kernel whose configs show everything that compiling can find."""

from pathlib import Path

import torch
import triton
import triton.language as tl

from fusetune_core.axes import Axis
from fusetune_core.space import Space
from fusetune_kernels.kernel import Implementation, Kernel

MODES = ("wide", "narrow", "cosine", "spills", "too_much_shared", "tall_grid", "bad_code", "needs_values")


@triton.jit
def _tiles(x, out, stride, MODE: tl.constexpr):
    if MODE == "too_much_shared":
        at = tl.arange(0, 8192)
        total = tl.zeros((8192,), tl.float32)
        for row in tl.range(tl.num_programs(0), num_stages=9):  # eight tiles of 32 KiB in flight
            total += tl.load(x + row * 8192 + at)
        tl.store(out + at, total)
    elif MODE == "spills":
        at = tl.arange(0, 32768)  # 64 values a thread, all live until the sum is known
        values = tl.load(x + at)
        tl.store(out + at, values - tl.sum(values))
    else:
        at = tl.arange(0, 1000 if MODE == "bad_code" else 512) * stride
        values = tl.load(x + at)
        tl.store(out + at, tl.cos(values) if MODE == "cosine" else values)


def _prepare(problem, params, x):
    mode = params["mode"]

    def launch(x):
        if mode == "needs_values":
            x[0].item()
        out, grid = torch.empty_like(x), (1, 70_000 if mode == "tall_grid" else 1)
        options = {"num_warps": 16, "maxnreg": 24} if mode in ("spills", "too_much_shared") else {}
        _tiles[grid](x, out, 3 if mode == "narrow" else 1, mode, enable_fp_fusion=True, **options)
        return out

    return launch


tiles = Kernel(
    name="tiles",
    axes=(Axis("size", 1 << 20), Axis("first", "wide", "option", MODES)),
    make_inputs=lambda problem, device: (torch.randn(problem["size"], device=device),),
    reference=lambda problem, x: x.clone(),
    implementations=(
        Implementation(
            "triton",
            _prepare,
            lambda p, d: Space({"mode": MODES}),
            lambda p, d: {"mode": p["first"]},
            ("cuda",),
            "triton",
        ),
    ),
    bytes=lambda problem: 8 * problem["size"],
    flops=lambda problem: 0,
    sources=(Path(__file__),),
)
