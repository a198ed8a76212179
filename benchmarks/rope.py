"""RoPE against eager PyTorch, torch.compile and a plain copy, over a spread of the case matrix in both passes.

Run it again with THP_MEM_ALLOC_ENABLE=1 to give the peers huge pages too.
"""

import os
import timeit
from typing import Any

import torch
from cases import Case
from device import DEVICE, peak_bytes
from goals import bandwidth_goal, slower, speedup
from peers import compiled, rope_peers
from printing import heading, row
from running import run_cases
from sweeping import options

import fusetune_kernels as fk
from fusetune_kernels.ops.rope.description import KERNEL
from fusetune_kernels.registry import find_kernel
from fusetune_kernels.runtime.shortcuts import Shortcut

# dtype, seq, batch, heads, head dim, rotary fraction, input transpose, output transpose, variant, dense gradient
MATRIX = [
    ("bf16", 2048, 2, 64, 128, 1.0, "none", False, "freqs", True),
    ("bf16", 4096, 2, 64, 128, 0.5, "0-1", True, "cached", False),
    ("bf16", 2048, 2, 64, 256, 1.0, "2-3", False, "cached-fp32", True),
    ("fp16", 2048, 2, 64, 128, 0.5, "2-3", True, "freqs", True),
    ("fp16", 4096, 2, 64, 256, 1.0, "none", False, "cached", True),
    ("fp16", 2048, 1, 64, 256, 0.5, "none", False, "packed", False),
    ("fp32", 2048, 2, 64, 128, 1.0, "0-1", False, "freqs", False),
    ("fp32", 2048, 2, 64, 256, 0.5, "none", True, "cached", True),
    ("fp32", 2048, 1, 64, 128, 1.0, "2-3", False, "packed", True),
]
MODELS = [  # Llama 3 8B's queries
    ("bf16", 2048, 1, 32, 128, 1.0, "none", False, "freqs", True),
    ("bf16", 128, 1, 32, 128, 1.0, "none", False, "cached", True),
    ("bf16", 1, 1, 32, 128, 1.0, "none", False, "cached", True),
    ("fp32", 1, 1, 32, 128, 1.0, "none", False, "freqs", True),
]
ON_A_GPU = ("bf16", 8192, 2, 64, 256, 1.0, "none", False, "freqs", True)  # long enough to hide autograd's host time
_AXES = "dtype seq_len batch heads head_dim rotary_fraction transpose output_transpose variant".split()  # noqa: SIM905


def eager(t: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    rot = cos.shape[-1]
    x = t if rot == t.shape[-1] else t[..., :rot]
    low, high = x.chunk(2, -1)
    y = x * cos.to(t.dtype) + torch.cat((-high, low), -1) * sin.to(t.dtype)
    return y if x is t else torch.cat((y, t[..., rot:]), -1)


def case(settings: tuple[Any, ...], backward: bool) -> Case:
    *values, dense = settings
    point = dict(zip(_AXES, values, strict=True))
    problem, transposed, variant = KERNEL.problem(point), point["output_transpose"], point["variant"]

    def inputs() -> tuple[torch.Tensor, ...]:
        t, *tables = (each for each in find_kernel(problem.kernel).make_inputs(problem, DEVICE)[:4] if each is not None)
        return t.requires_grad_(backward), *tables

    if variant == "packed":
        ends = inputs()[2].long()  # the peers are given each token's position ready made
        positions = torch.arange(point["seq_len"], device=DEVICE) - ends[:-1].repeat_interleave(ends.diff())

    def ours(t: torch.Tensor, table: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
        if variant == "freqs":
            return fk.fused_apply_rotary_pos_emb(t, table, transposed)
        if variant == "packed":
            return fk.fused_apply_rotary_pos_emb_thd(t, rest[0], table)
        return fk.fused_apply_rotary_pos_emb_cached(t, table, rest[0], transposed)

    def reference(t: torch.Tensor, table: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
        if variant.startswith("cached"):
            return eager(t, table, rest[0])
        angles = table[positions, 0] if variant == "packed" else table
        return eager(t, angles.cos(), angles.sin())

    label = "{} {}×{}×{}×{} rot {:g} in {}".format(*values) + " out 0-1" * transposed + f" {variant}"
    label += (" backward" + " expanded" * (not dense)) if backward else " forward"
    peers = {"eager": reference, "compile": compiled(reference), **rope_peers(variant, transposed, backward)}
    return Case(label, inputs, ours, peers, backward, {"clone": lambda t, *rest: t.clone()}, expanded=not dense)


def choice_seconds() -> float:
    """Finding the launch for a call that repeats an earlier one."""
    args = KERNEL.make_inputs(KERNEL.problem({"seq_len": 1}), DEVICE)
    shortcut = Shortcut(KERNEL, route=None)
    with fk.trace() as calls:
        KERNEL(*args)
    shortcut.remember(args, lambda *args: None, calls[0])
    return sorted(timeit.repeat(lambda: shortcut.call(KERNEL, args), number=5000))[2] / 5000


def main() -> None:
    args = options(__doc__)
    matrix, models = (
        ([ON_A_GPU if DEVICE.type == "cuda" else MODELS[0]], MODELS[2:3]) if args.quick else (MATRIX, MODELS)
    )
    cases = [case(settings, backward) for settings in matrix + models for backward in (False, True)]
    title = "RoPE" + ", with huge pages for the peers" * (os.environ.get("THP_MEM_ALLOC_ENABLE") == "1")
    results = run_cases(title, cases, args, trials=16)
    spread = [results[each.label] for each in cases[: 2 * len(matrix)] if each.label in results]
    peaks = []
    for each in cases[: 2 * len(matrix)]:
        if each.label in results:
            inputs = each.inputs()
            call = each.bound(each.ours, inputs)
            call()
            peaks.append(peak_bytes(call) / inputs[0].nbytes)
    heading("figure", "measured")
    for peer in ("compile", "clone", "eager", "default"):
        row(f"{peer} over ours, on the first {len(spread)} cases", f"{speedup(spread, peer):.2f}×")
    bandwidth_goal("RoPE", cases, results)
    row("slower than eager by more than 5% and 5 µs", slower(results, "eager", 5e-6))
    row("choosing a config", f"{choice_seconds() * 1e6:.2f} µs")
    row("highest peak memory over the output's size", f"{max(peaks, default=float('nan')):.3f}")


if __name__ == "__main__":
    main()
