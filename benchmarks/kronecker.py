"""The Kronecker factor update against PyTorch's matmul and `lerp_`."""

import torch
from cases import Case
from device import DEVICE
from goals import goal, speedup
from printing import heading, row
from running import run_cases
from sweeping import options

import fusetune_kernels as fk
from fusetune_kernels.runtime.devices import DTYPES

SHAPES = [("fp32", 1024, 1024), ("bf16", 2048, 2048), ("fp32", 1024, 4096), ("fp32", 4096, 4096)]
ON_A_GPU = [("fp32", 4096, 4096), ("bf16", 4096, 4096)]
PEER = "matmul and lerp_"


def ours(left: torch.Tensor, right: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    fk.update_kronecker_factors([left, right], grad, 0.95)
    return left


def eager(left: torch.Tensor, right: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """On a GPU, cuBLAS multiplies half inputs into fp32 itself."""
    direct = grad.is_cuda and grad.dtype != torch.float32
    grad, wide = (grad, {"out_dtype": torch.float32}) if direct else (grad.float(), {})
    right.lerp_(torch.mm(grad.T, grad, **wide), 0.05)
    return left.lerp_(torch.mm(grad, grad.T, **wide), 0.05)


def case(dtype: str, rows: int, columns: int) -> Case:
    def inputs() -> tuple[torch.Tensor, ...]:
        factors = (torch.randn(size, size, device=DEVICE) for size in (rows, columns))
        return *factors, torch.randn(rows, columns, dtype=DTYPES[dtype], device=DEVICE)

    return Case(f"{dtype} {rows}×{columns}", inputs, ours, {PEER: eager}, tolerance=1e-4)


def main() -> None:
    args = options(__doc__)
    large = ON_A_GPU if DEVICE.type == "cuda" else []
    cases = {shape: case(*shape) for shape in ((large or SHAPES[:1]) if args.quick else SHAPES + large)}
    results = run_cases("Kronecker factors", list(cases.values()), args, trials=8)
    heading("figure", "measured")
    row(f"{PEER} over ours", f"{speedup(results.values(), PEER):.2f}×")
    judged = {cases[shape].label for shape in large}
    ratios = {label: speedup([times], PEER) for label, times in results.items() if label in judged}
    goal("the factor update at {} the speed of cuBLAS", 1.6, "{:.2f}×", ratios)


if __name__ == "__main__":
    main()
