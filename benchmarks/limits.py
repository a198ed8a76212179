"""How near the CPU kernels come to the machine's limits, with their default configs.

python benchmarks/limits.py [attention] [factors] [rope] [norms] [first-step]
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import attention
import kronecker
import norms
import rope
import torch
from harness import ROTATED_BYTES, Case
from timing import heading, interleave, row

from fusetune.measure import heap
from fusetune_kernels.backends.numba.gemm import WIDE_TILES, multiply_tile
from fusetune_kernels.backends.numba.pointers import pointer, scratch
from fusetune_kernels.backends.numba.simd import store, zeros
from fusetune_kernels.backends.numba.threads import Frame, next_item

PEAK_TILES, PEAK_DEPTH = 20_000, 128
PEAK_FLOPS = PEAK_TILES * PEAK_DEPTH * 2 * (8 * 32 if WIDE_TILES else 6 * 16)
FIRST_STEP = """
import time, torch, fusetune_kernels as fk
x, w = (torch.randn(s).bfloat16().requires_grad_() for s in ((128, 2, 4, 64), (64,)))
started = time.perf_counter()
q = fk.fused_apply_rotary_pos_emb(fk.fused_rms_norm_fn(x, w), torch.rand(128, 1, 1, 64)).transpose(0, 1)
fk.flash_attention(q, q, q, causal=True).sum().backward()
print(time.perf_counter() - started)
"""


def multiply_adds() -> Callable[[], None]:
    """Nothing but float32 multiply-adds, on every thread, from the first-level cache."""

    def work(f: Any) -> None:
        at = pointer(scratch(21504), "fp32")
        c = at + 5120
        for i in range(0, 5376, 16):
            store(at + i, zeros(16))
        while next_item(f) < PEAK_TILES // 500:
            for _ in range(500):
                if WIDE_TILES:
                    multiply_tile(8, (c, c + 16), 32, at + 4096, 1, 8, (at, at + 16), 32, PEAK_DEPTH, True)
                else:
                    multiply_tile(6, c, 16, at + 4096, 1, 6, at, 16, PEAK_DEPTH, True)

    return Frame("", "").compile(work).bind(torch.get_num_threads())


def measure(case: Case, peers: list[Callable[..., Any]], flops: float = 0) -> tuple[float, float]:
    """The fastest peer's time over ours, and our share of the float32 peak."""
    first = case.inputs()
    count = 1 if flops else min(-(-ROTATED_BYTES // first[0].nbytes), 96)
    copies = [first, *(case.inputs() for _ in range(count - 1))]
    sides = {name: [case.bound(f, each) for each in copies] for name, f in [("ours", case.ours), *enumerate(peers)]}
    times = interleave(sides | ({"peak": [multiply_adds()]} if flops else {}), lambda name: None, 0.4)
    times["peer"] = min(times[at] for at in range(len(peers)))
    share = flops / times["ours"] / (PEAK_FLOPS / times["peak"]) if flops else 0
    row(case.label, f"{times['ours'] * 1e6:,.1f}", f"{times['peer'] / times['ours']:.2f}", f"{share:.0%}" * bool(flops))
    return times["peer"] / times["ours"], share


def _widened(way: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
    return way(*(t.float() for t in inputs)).to(inputs[0].dtype)


def attention_cases() -> Iterator[tuple[Any, ...]]:
    """Without bf16 instructions, PyTorch may be at its best when it is given float32."""
    for (length, dim, causal), backward in itertools.product(
        ((768, 64, False), (1024, 128, True), (1536, 64, True), (1536, 128, False)), (False, True)
    ):
        shape = attention.Shape("bf16", 1, length, length, 8, 8, dim, dim, causal)
        label = f"{length} tokens, head dim {dim}{', causal' * causal}, {'backward' if backward else 'forward'}"
        ours, way = partial(attention.fk.flash_attention, causal=causal), attention.pytorch_ways(shape)[0]
        flops = (10 if backward else 4) * 8 * length**2 * dim / (1 + causal)
        yield Case(label, partial(shape.inputs, backward), ours, {}, backward), [way, partial(_widened, way)], flops


def factor_cases() -> Iterator[tuple[Any, ...]]:
    for rows, columns in ((1024, 1024), (2048, 2048), (1024, 4096)):
        yield kronecker.case("bf16", rows, columns), [kronecker.eager], rows * columns * (rows + columns + 2)


def _clone(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    return x.clone()


def rope_cases() -> Iterator[tuple[Any, ...]]:
    layouts = ("none", "0-1", "2-3", "heads-first")
    for dtype, layout, seq in itertools.product(("bf16", "fp16"), layouts, (64, 512, 1984)):
        yield rope.case((dtype, seq, 2, 32, 128, 1.0, layout, False, "cached", True), False), [_clone]


def norm_cases() -> Iterator[tuple[Any, ...]]:
    sizes = ((16, 4096), (64, 2048), (128, 768), (512, 2048))
    for kernel, dtype, size in itertools.product(norms.OURS, ("bf16", "fp16", "fp32"), sizes):
        yield norms.case(kernel, dtype, *size, False), [_clone]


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
    heap.settle()
    for name in parser.parse_args().sections:
        if name == "first-step":
            first_step()
            continue
        cases, peer, target = SECTIONS[name]
        heading(name, "ours, µs", f"{peer} over ours", "of the float32 peak")
        ratios = [measure(*each)[0] for each in cases()]
        print(f"\nMean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}. The target is {target}.\n")


if __name__ == "__main__":
    main()
