"""Host time a call: our public RoPE beside a bare `kernel[grid]` launch and `@triton.autotune`.

With a GPU the launches are real. Without one they go through Triton's real C launcher into a fake libcuda that returns
at once, and the output comes from the CPU allocator. Either way no kernel's speed is measured here.
"""

import argparse
import contextlib
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from device import DEVICE
from printing import heading, row

import fusetune_kernels as fk
from fusetune.aot.targets import TARGETS
from fusetune_kernels.external.adopted.hook import hooked
from fusetune_kernels.ops.rope.triton.kernel import _rope
from fusetune_kernels.runtime.devices import describe_device
from fusetune_kernels.runtime.dispatch import force

TARGET = 3.0  # µs above a bare launch
OURS, BARE, ALLOCATING = "fusetune, public function", "kernel[grid]", "kernel[grid], with its output allocated"
WARM, ADOPTED = "@triton.autotune, 7 arguments", "the same under `tune exec`"
Call = Callable[[], Any]


@triton.jit
def _small(
    x: tl.tensor, out: tl.tensor, freqs: tl.tensor, rows: tl.tensor, row: tl.tensor, dim: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Stands for a kernel with few arguments: Triton's time to bind them grows with their number."""
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at))


def first_launch(kernel: Any, call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments, grid and options that `call` first gives to a Triton kernel."""
    seen, run = [], kernel.run

    def noting(*args: Any, **options: Any) -> Any:
        seen.append((args, options))
        return run(*args, **options)

    kernel.run = noting
    try:
        call()
    finally:
        del kernel.run
    return seen[0]


def contenders() -> dict[str, Call]:
    t, freqs = torch.randn(1, 1, 32, 128, device=DEVICE).bfloat16(), torch.randn(1, 1, 1, 128, device=DEVICE)
    learned, kernel = t.clone().requires_grad_(), _rope
    (_, out, *rest), options = first_launch(kernel, lambda: fk.fused_apply_rotary_pos_emb(t, freqs))
    grid, warps = options.pop("grid"), options.pop("num_warps")
    del options["warmup"]

    def autotuned(kernel: Any, key: list[str]) -> Any:
        configs = [triton.Config({}, num_warps=count) for count in (warps, 2 * warps)]  # with one, it looks nothing up
        return triton.autotune(configs, key, do_bench=lambda call, quantiles: [1.0] * 3)(kernel)

    tuned, small_tuned = autotuned(kernel, ["tokens", "heads"]), autotuned(_small, ["rows", "dim"])
    few = (t, out, freqs, 32, 128, 128, 128)
    adopted = autotuned(_small, ["rows", "dim"])
    adopted.__class__ = type("Hooked", (type(adopted),), {"run": hooked(type(adopted).run)})
    return {
        OURS: lambda: fk.fused_apply_rotary_pos_emb(t, freqs),
        "fusetune, with a gradient": lambda: fk.fused_apply_rotary_pos_emb(learned, freqs),
        BARE: lambda: kernel[grid](t, out, *rest, num_warps=warps, **options),
        ALLOCATING: lambda: kernel[grid](t, torch.empty_like(t), *rest, num_warps=warps, **options),
        "@triton.autotune": lambda: tuned[grid](t, out, *rest, **options),
        "kernel[grid], 7 arguments": lambda: _small[grid](*few, **options),
        WARM: lambda: small_tuned[grid](*few, **options),
        ADOPTED: lambda: adopted[grid](*few, **options),
    }


def interleave(calls: dict[str, Call], rounds: int, each: int = 100) -> dict[str, list[float]]:
    """µs a call. A batch is too short to fill a GPU's queue, so the host never waits inside one."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order, shuffler = list(calls), random.Random(0)
    for _ in range(rounds):
        shuffler.shuffle(order)
        for name in order:
            call = calls[name]
            call()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(each):
                call()
            samples[name].append((time.perf_counter() - started) / each * 1e6)
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few rounds")
    rounds = 10 if parser.parse_args().quick else 300
    with contextlib.ExitStack() as stack:
        if DEVICE.type == "cuda":
            where = torch.cuda.get_device_name()
        else:
            sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
            from support.libcuda import COMPILER, FakeCuda

            if COMPILER is None:
                raise SystemExit("Triton's launcher needs a C compiler")
            FakeCuda(stack.enter_context(tempfile.TemporaryDirectory()))
            where = "A fake libcuda, no GPU"
        card = describe_device(DEVICE) if DEVICE.type == "cuda" else TARGETS["sm_90"].device
        stack.enter_context(force(lambda kernel, problem: kernel.fallbacks(problem, card)[0]))
        os.environ["FUSETUNE_ON_MISS"] = "first"  # after its first launch, this is the path of a table's entry
        samples = interleave(contenders(), rounds)
    print(f"\n## Host time a call\n\n{where}; Triton {triton.__version__}, torch {torch.__version__}.", end=" ")
    print("The first five rows launch the same RoPE kernel on one token.\n")
    heading("call", "median, µs", "least, µs")
    for name, times in samples.items():
        row(name, f"{statistics.median(times):.2f}", f"{min(times):.2f}")
    above = statistics.median(ours - bare for ours, bare in zip(samples[OURS], samples[BARE], strict=True))
    verdict = "met" if above <= TARGET else "missed"
    print(f"\nOurs less a bare launch: {above:+.2f} µs (target: at most +{TARGET:g}, {verdict}).")
    ratio = statistics.median(ours / warm for ours, warm in zip(samples[ADOPTED], samples[WARM], strict=True))
    verdict = "met" if ratio <= 1 else "missed"
    print(f"Under `tune exec`, over Triton's warm cache: {ratio:.2f}× (target: at most 1, {verdict}).")


if __name__ == "__main__":
    main()
