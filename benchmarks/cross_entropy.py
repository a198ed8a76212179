"""Linear cross-entropy against eager PyTorch, torch.compile, `F.linear_cross_entropy` and Liger.

A case is forward and backward together, since most of these compute their gradients in the forward pass.
"""

import importlib
from functools import partial

import torch
from cases import Case, Function
from device import DEVICE
from goals import speedup
from peers import compiled
from printing import heading, row
from running import run_cases
from sweeping import options
from torch.nn import functional

import fusetune_kernels as fk
from fusetune_kernels.runtime.devices import DTYPES

CPU_SHAPES = [  # dtype, tokens, hidden, vocabulary
    ("bf16", 512, 128, 16384),
    ("fp32", 1024, 576, 49152),
    ("bf16", 1024, 576, 49152),
]
GPU_SHAPES = [
    ("bf16", 8192, 576, 49152),
    ("fp16", 8192, 768, 50257),
    ("bf16", 8192, 896, 151936),
    ("bf16", 8192, 4096, 128256),
]
LOSS_SCALE = 1024.0  # without one, eager PyTorch's fp16 gradients underflow


def eager(x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(functional.linear(x, weight).float(), target)


def losses() -> dict[str, Function]:
    found: dict[str, Function] = {"eager": eager, "compile": compiled(eager)}
    if hasattr(torch.nn, "LinearCrossEntropyOptions"):
        found["chunked"] = partial(functional.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())
    if DEVICE.type == "cuda":
        try:
            liger = importlib.import_module("liger_kernel.transformers.fused_linear_cross_entropy")
        except (ImportError, OSError, RuntimeError):  # absent, or built for another torch
            return found
        module = liger.LigerFusedLinearCrossEntropyLoss(accum_dtype=torch.float32)  # as ours sums
        found["Liger"] = lambda x, weight, target: module(weight, x, target)
    return found


def step(loss: Function, target: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(LOSS_SCALE * loss(*leaves, target), leaves)


def case(dtype: str, tokens: int, hidden: int, vocabulary: int) -> Case:
    def inputs() -> tuple[torch.Tensor, ...]:
        x, weight = (torch.randn(rows, hidden, dtype=DTYPES[dtype], device=DEVICE) for rows in (tokens, vocabulary))
        return x, weight.mul_(2 / hidden**0.5)

    target = torch.randint(vocabulary, (tokens,), device=DEVICE)
    return Case(
        f"{dtype} {tokens} tokens, {hidden}×{vocabulary}",
        inputs,
        partial(step, fk.fused_linear_cross_entropy, target),
        {name: partial(step, loss, target) for name, loss in losses().items()},
    )


def peak_megabytes(function: Function, inputs: tuple[torch.Tensor, ...]) -> str:
    """Beyond the inputs, and with the gradients."""
    try:
        torch.cuda.reset_peak_memory_stats(DEVICE)
        before = torch.cuda.memory_allocated(DEVICE)
        function(*inputs)
        return f"{(torch.cuda.max_memory_allocated(DEVICE) - before) / 1e6:,.0f}"
    except RuntimeError as error:
        return type(error).__name__


def main() -> None:
    args = options(__doc__)
    shapes = CPU_SHAPES if DEVICE.type == "cpu" else GPU_SHAPES
    cases = [case(*shape) for shape in shapes[: 1 if args.quick else None]]
    results = run_cases("Linear cross-entropy", cases, args, trials=8)
    heading("figure", "measured")
    row("the faster of eager and compile, over ours", f"{speedup(results.values(), 'eager', 'compile'):.2f}×")
    if DEVICE.type == "cuda":  # only its allocator keeps a peak
        names = list(cases[0].peers)
        print()
        heading("peak memory, MB", "ours", *names)
        for each in (each for each in cases if each.label in results):
            inputs = each.inputs()
            row(each.label, *(peak_megabytes(function, inputs) for function in (each.ours, *each.peers.values())))


if __name__ == "__main__":
    main()
