"""RMSNorm and LayerNorm against PyTorch's own operator, torch.compile and a plain copy, in both passes."""

import torch
from cases import Case
from device import DEVICE
from goals import bandwidth_goal, slower, speedup
from peers import compiled, norm_peers
from printing import heading, row
from running import run_cases
from sweeping import options
from torch.nn import functional

import fusetune_kernels as fk
from fusetune_kernels.runtime.devices import DTYPES

SHAPES = [  # dtype, rows, width
    ("fp32", 1, 768),
    ("bf16", 1, 4096),
    ("fp16", 16, 8192),
    ("bf16", 128, 768),
    ("fp32", 512, 2048),
    ("bf16", 2048, 4096),
    ("fp16", 4096, 1024),
    ("fp32", 16384, 768),
    ("bf16", 16384, 8192),
]
OURS = {
    "rms_norm": lambda x, w: fk.fused_rms_norm_fn(x, w, 1e-6),
    "layer_norm": lambda x, w, b: fk.fused_layer_norm(x, w.shape, w, b, 1e-5),
}
TORCH = {
    "rms_norm": lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6),
    "layer_norm": lambda x, w, b: functional.layer_norm(x, w.shape, w, b, 1e-5),
}


def case(kernel: str, dtype: str, rows: int, width: int, backward: bool) -> Case:
    shapes = [(rows, width), (width,), (width,)][: 2 if kernel == "rms_norm" else 3]
    return Case(
        f"{kernel} {dtype} {rows}×{width} {'backward' if backward else 'forward'}",
        lambda: tuple(torch.randn(s, dtype=DTYPES[dtype], device=DEVICE, requires_grad=backward) for s in shapes),
        OURS[kernel],
        {"eager": TORCH[kernel], "compile": compiled(TORCH[kernel]), **norm_peers(kernel, backward)},
        backward,
        {} if backward and DEVICE.type == "cpu" else {"clone": lambda x, *rest: x.clone()},
        rough=True,
    )


def saved_bytes_a_row(kernel: str) -> float:
    """What autograd keeps for the backward pass, beyond the arguments themselves."""
    inputs, saved = case(kernel, "bf16", 512, 4096, True).inputs(), {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        OURS[kernel](*inputs)
    return sum(size for at, size in saved.items() if at not in [each.data_ptr() for each in inputs]) / 512


def main() -> None:
    args = options(__doc__)
    shapes = [SHAPES[5] if DEVICE.type == "cpu" else SHAPES[-1]] if args.quick else SHAPES
    cases = [case(kernel, *shape, backward) for kernel in OURS for shape in shapes for backward in (False, True)]
    results = run_cases("RMSNorm and LayerNorm", cases, args, trials=16)
    heading("figure", "measured")
    row("the faster of eager and compile, over ours", f"{speedup(results.values(), 'eager', 'compile'):.2f}×")
    forward = [times for label, times in results.items() if label.endswith("forward")]
    row("clone over ours, forward", f"{speedup(forward, 'clone'):.2f}×")
    bandwidth_goal("the norms", cases, results)
    row("slower than eager by more than 5% and 5 µs", slower(results, "eager", 5e-6))
    for kernel in OURS:
        row(f"{kernel}: bytes a row saved for backward, beyond its arguments", f"{saved_bytes_a_row(kernel):g}")


if __name__ == "__main__":
    main()
