"""How near the CPU kernels come to the machine's limits, with their default configs.

python benchmarks/limits.py [attention] [factors] [rope] [norms] [first-step] [--only TEXT]
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import attention
import kronecker
import norms
import rope
import torch
from cases import Case, Function
from comparing import Timed, compare
from peak import PEAK_FLOPS, multiply_adds
from printing import heading, row

import fusetune_kernels as fk

PEAK = {"peak": multiply_adds}
FIRST_STEP = """
import time, torch, fusetune_kernels as fk
x, w = (torch.randn(s).bfloat16().requires_grad_() for s in ((128, 2, 4, 64), (64,)))
started = time.perf_counter()
q = fk.fused_apply_rotary_pos_emb(fk.fused_rms_norm_fn(x, w), torch.rand(128, 1, 1, 64)).transpose(0, 1)
fk.flash_attention(q, q, q, causal=True).sum().backward()
print(time.perf_counter() - started)
"""


def measure(sized: list[tuple[Case, float]], peer: str) -> list[float]:
    """The peer's time over ours for each case. One that comes with its FLOPs is timed warm, beside the float32 peak."""
    flops, ratios = {case.label: count for case, count in sized}, []

    def report(timed: Timed) -> None:
        label, times = timed.case.label, timed.times
        ratios.append(times[peer] / times["tuned"])
        share = f"{flops[label] / times['tuned'] / (PEAK_FLOPS / times['peak']):.0%}" if flops[label] else ""
        row(label, f"{times['tuned'] * 1e6:,.1f}{' (noisy)' * timed.noisy}", f"{ratios[-1]:.2f}", share)

    compare([case for case, _ in sized], report, default=False, cache="warm" if any(flops.values()) else "cold")
    return ratios


def _widened(way: Function, *inputs: torch.Tensor) -> torch.Tensor:
    return way(*(t.float() for t in inputs)).to(inputs[0].dtype)


def attention_cases() -> Iterator[tuple[Case, float]]:
    """Without bf16 instructions, PyTorch may be at its best when it is given float32."""
    for (length, dim, causal), backward in itertools.product(
        ((768, 64, False), (1024, 128, True), (1536, 64, True), (1536, 128, False)), (False, True)
    ):
        shape = attention.Shape("bf16", 1, length, length, 8, 8, dim, dim, causal)
        label = f"{length} tokens, head dim {dim}{', causal' * causal}, {'backward' if backward else 'forward'}"
        ours, way = partial(fk.flash_attention, causal=causal), attention.pytorch_ways(shape)[0]
        flops = (10 if backward else 4) * 8 * length**2 * dim / (1 + causal)
        peers = {"PyTorch": [way, partial(_widened, way)]}
        yield Case(label, partial(shape.inputs, backward), ours, peers, backward, PEAK), flops


def factor_cases() -> Iterator[tuple[Case, float]]:
    for rows, columns in ((1024, 1024), (2048, 2048), (1024, 4096)):
        yield replace(kronecker.case("bf16", rows, columns), limits=PEAK), rows * columns * (rows + columns + 2)


def _beside_clone(case: Case) -> tuple[Case, float]:
    """Eager PyTorch stays, to check our result against."""
    return replace(case, peers={"eager": case.peers["eager"]}), 0


def rope_cases() -> Iterator[tuple[Case, float]]:
    layouts = ("none", "0-1", "2-3", "heads-first")
    for dtype, layout, seq in itertools.product(("bf16", "fp16"), layouts, (64, 512, 1984)):
        yield _beside_clone(rope.case((dtype, seq, 2, 32, 128, 1.0, layout, False, "cached", True), False))


def norm_cases() -> Iterator[tuple[Case, float]]:
    sizes = ((16, 4096), (64, 2048), (128, 768), (512, 2048))
    for kernel, dtype, size in itertools.product(norms.OURS, ("bf16", "fp16", "fp32"), sizes):
        yield _beside_clone(norms.case(kernel, dtype, *size, False))


def first_step() -> None:
    heading("a first step", "seconds", "target")
    with tempfile.TemporaryDirectory() as cache:
        for name, target in (("empty cache", 10), *[("warm cache", 1)] * 3):
            env = os.environ | {"NUMBA_CACHE_DIR": cache}
            row(name, f"{float(subprocess.check_output([sys.executable, '-c', FIRST_STEP], env=env)):.2f}", target)


SECTIONS = {
    "attention": (attention_cases, "PyTorch", "1.5 as a mean, and none below 1.2"),
    "factors": (factor_cases, "matmul and lerp_", "4"),
    "rope": (rope_cases, "clone", "0.75"),
    "norms": (norm_cases, "clone", "0.75 as a mean"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=[*SECTIONS, "first-step"])
    parser.add_argument("--only", default="", help="run only the cases whose label holds this text")
    args = parser.parse_args()
    for name in args.sections:
        if name == "first-step":
            first_step()
            continue
        cases, peer, target = SECTIONS[name]
        if not (sized := [each for each in cases() if args.only in each[0].label]):
            continue
        heading(name, "ours, µs", f"{peer} over ours", "of the float32 peak")
        ratios = measure(sized, peer)
        print(f"\nMean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}. The target is {target}.\n")


if __name__ == "__main__":
    main()
