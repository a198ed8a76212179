"""SwiGLU and GeGLU against eager PyTorch, torch.compile and a plain product, in both passes."""

from functools import partial

import torch
from cases import Case, Function
from device import DEVICE
from goals import bandwidth_goal, slower, speedup
from peers import compiled, glu_peers
from printing import heading, row
from running import run_cases
from sweeping import options
from torch.nn import functional

import fusetune_kernels as fk
from fusetune_kernels.runtime.devices import DTYPES

SHAPES = [  # activation, dtype, rows, width
    ("silu", "bf16", 1, 14336),
    ("silu", "fp16", 128, 4864),
    ("silu", "bf16", 2048, 1536),
    ("silu", "fp32", 2048, 1536),
    ("gelu", "fp32", 512, 4096),
    ("gelu-tanh", "bf16", 2048, 6912),
    ("silu", "bf16", 4096, 14336),
]
OURS: dict[str, Function] = {"silu": fk.swiglu, "gelu-tanh": fk.geglu, "gelu": partial(fk.geglu, approximate="none")}
TORCH = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu-tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "gelu": lambda gate, up: functional.gelu(gate) * up,
}


def case(activation: str, dtype: str, rows: int, width: int, backward: bool) -> Case:
    new = partial(torch.randn, rows, width, dtype=DTYPES[dtype], device=DEVICE, requires_grad=backward)
    copy = {"clone": lambda gate, up: gate.clone()} if DEVICE.type == "cuda" else {}
    return Case(
        f"{activation} {dtype} {rows}×{width} {'backward' if backward else 'forward'}",
        lambda: (new(), new()),
        OURS[activation],
        {"eager": TORCH[activation], "compile": compiled(TORCH[activation]), **glu_peers(activation, backward)},
        backward,
        ({} if backward else {"product": torch.mul}) | copy,
        unchecked=["Liger"] * backward,
    )


def saved_tensors(function: Function) -> int:
    """How many distinct tensors autograd keeps for the backward pass."""
    saved = set()

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        saved.add(tensor.data_ptr())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        function(*case("silu", "bf16", 16, 1536, True).inputs())
    return len(saved)


def main() -> None:
    args = options(__doc__)
    shapes = [SHAPES[2] if DEVICE.type == "cpu" else SHAPES[-1]] if args.quick else SHAPES
    cases = [case(*shape, backward) for shape in shapes for backward in (False, True)]
    results = run_cases("Gated activations", cases, args, trials=12)
    heading("figure", "measured")
    row("the faster of eager and compile, over ours", f"{speedup(results.values(), 'eager', 'compile'):.2f}×")
    row("gate * up over ours, forward", f"{speedup(results.values(), 'product'):.2f}×")
    bandwidth_goal("the gated activations", cases, results)
    row("slower than eager by more than 5% and 5 µs", slower(results, "eager", 5e-6))
    row("tensors saved for backward, ours and eager's", f"{saved_tensors(fk.swiglu)}, {saved_tensors(TORCH['silu'])}")


if __name__ == "__main__":
    main()
