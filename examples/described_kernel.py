"""A kernel of your own with a backward pass: x * sigmoid(slope * x), a cache-sized block of rows at a time.

tune run examples/described_kernel.py:swish --pass forward,backward -o configs.json
FUSETUNE_CONFIGS=configs.json python examples/described_kernel.py
"""

from pathlib import Path

import torch

import fusetune_kernels as fk


def make_inputs(problem, device):
    """Forward takes (x, slope), and backward takes the output's gradient too."""
    x, grad = torch.randn(2, problem["rows"], problem["columns"], device=device)
    return (x, 1.702, grad) if problem["pass"] == "backward" else (x, 1.702)


def reference(problem, x, slope, grad=None):
    gate = torch.sigmoid(slope * x)
    return x * gate if grad is None else grad * gate * (1 + slope * x * (1 - gate))


def prepare(problem, params, *args):
    def launch(x, slope, grad=None):
        out = x.new_empty(x.shape)
        for start in range(0, len(x), params["block_rows"]):
            rows = slice(start, start + params["block_rows"])
            gate = torch.mul(x[rows], slope, out=out[rows]).sigmoid_()
            gate.mul_(x[rows] if grad is None else (1 - gate).mul_(x[rows]).mul_(slope).add_(1).mul_(grad[rows]))
        return out

    return launch


def setup_context(ctx, args, output):
    ctx.save_for_backward(args[0])
    ctx.slope = args[1]


swish = fk.Kernel(
    name="swish",
    axes=(
        fk.Axis("pass", "forward", "option", ("forward", "backward")),
        fk.Axis("rows", 4096),
        fk.Axis("columns", 1024),
    ),
    make_inputs=make_inputs,
    reference=reference,
    setup_context=setup_context,
    backward=lambda ctx, grad: swish(*ctx.saved_tensors, ctx.slope, grad),
    implementations=(
        fk.Implementation(
            "blocked",
            prepare,
            space=lambda problem, device: fk.Space({"block_rows": [32, 64, 128, 256, 512, 1024]}),
            default=lambda problem, device: {"block_rows": 256},
        ),
        fk.Implementation("torch", lambda problem, *_: lambda *args: reference(problem, *args)),
    ),
    bytes=lambda p: 4 * p["rows"] * p["columns"] * (3 if p["pass"] == "backward" else 2),
    flops=lambda p: 5 * p["rows"] * p["columns"] * (2 if p["pass"] == "backward" else 1),
    sources=(Path(__file__),),
)

if __name__ == "__main__":
    x = torch.randn(4096, 1024, requires_grad=True)
    with fk.trace() as calls:
        torch.compile(lambda x: swish(x, 1.702).sum(), fullgraph=True)(x).backward()
    for call in calls:
        print(f"{call.problem}: {call.config} ({call.source})")
