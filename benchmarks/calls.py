"""Host time of a tiny call on the CPU, beside another checkout's. The arithmetic is too small to count.

python benchmarks/calls.py --against CHECKOUT
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

TARGET = 1.1
PROCESSES, ROUNDS, EACH = 5, 10, 200  # a process's memory layout moves its times by a few percent


def cases() -> dict[str, Callable[[], Any]]:
    import torch

    import fusetune_kernels as fk

    x, k, v, grad = (torch.randn(1, 1, 2, 16) for _ in range(4))
    freqs, weight, bias = torch.randn(1, 1, 1, 16), torch.randn(16), torch.randn(16)
    learned, factors, matrix = x.clone().requires_grad_(), [torch.eye(8), torch.eye(8)], torch.randn(8, 8)
    packed, ends = x[0], torch.tensor([0, 1])
    functions = {
        "rope": lambda x: fk.fused_apply_rotary_pos_emb(x, freqs),
        "rms_norm": lambda x: fk.fused_rms_norm_fn(x, weight),
        "layer_norm": lambda x: fk.fused_layer_norm(x, (16,), weight, bias),
        "attention": lambda x: fk.flash_attention(x, k, v),
    }

    @fk.autotune([{"block": 1}], ["n"], axes={"n": 1}, make_inputs=lambda **axes: x, reference=lambda x, n: x)
    def decorated(x: torch.Tensor, n: int, *, block: int) -> torch.Tensor:
        return x

    calls: dict[str, Callable[[], Any]] = {}
    for name, function in functions.items():
        calls[name] = lambda function=function: function(x)
        calls[f"{name}, with a gradient"] = lambda function=function: function(learned)
        calls[f"{name}, both passes"] = lambda function=function: torch.autograd.grad(function(learned), learned, grad)
    return calls | {
        "rope, packed": lambda: fk.fused_apply_rotary_pos_emb_thd(packed, ends, freqs),
        "attention, one tensor thrice": lambda: fk.flash_attention(x, x, x),
        "kronecker": lambda: fk.update_kronecker_factors(factors, matrix, 0.9),
        "a decorated function": lambda: decorated(x, 1),
    }


def serve() -> None:
    """Prints the cases' names, and then the µs a call of each case that is asked for."""
    calls = cases()
    for call in calls.values():
        call()
    print("|".join(calls), flush=True)
    for line in sys.stdin:
        print(min(timeit.repeat(calls[line.strip()], number=EACH, repeat=2)) / EACH * 1e6, flush=True)


def ask(process: Any, name: str) -> float:
    print(name, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, required=True, help="the checkout to compare with")
    roots = Path(__file__).parents[1], parser.parse_args().against
    samples: dict[str, list[list[float]]] = {}
    for _ in range(PROCESSES):
        with contextlib.ExitStack() as stack:
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            command = [sys.executable, __file__, "--serve"]
            paths = [{"PYTHONPATH": str(root / "kernels")} for root in roots]
            both = [stack.enter_context(subprocess.Popen(command, env=os.environ | path, **pipes)) for path in paths]
            for name in [process.stdout.readline() for process in both][0].strip().split("|"):  # noqa: RUF015
                samples.setdefault(name, []).extend([ask(process, name) for process in both] for _ in range(ROUNDS))
    print("| call | this checkout, µs | the other, µs | ratio |\n|---|---|---|---|")
    for name, pairs in samples.items():
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        ratio = statistics.median(a / b for a, b in pairs)
        print(f"| {name} | {ours:.2f} | {theirs:.2f} | {ratio:.2f}{' (missed)' * (ratio > TARGET)} |")
    print(f"\nTarget: at most {TARGET}.")


if __name__ == "__main__":
    serve() if "--serve" in sys.argv else main()
