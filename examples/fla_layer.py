"""A training step through flash-linear-attention's gated delta rule. Nothing here knows about fusetune.

tune record -o shapes.jsonl -- python examples/fla_layer.py
tune audit shapes.jsonl
tune run shapes.jsonl -o configs.json
tune exec --configs configs.json -- python examples/fla_layer.py

It needs `fla-core`. Without a GPU, set TRITON_INTERPRET=1, and leave out `tune run`.
"""

import argparse
import time

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule

ON_A_GPU = torch.cuda.is_available()


def step(packed: bool) -> list[torch.Tensor]:
    """Returns the output and the five gradients."""
    torch.manual_seed(0)
    shape, dtype = ((1, 4096, 16, 128), torch.bfloat16) if ON_A_GPU else ((1, 80, 2, 32), torch.float32)
    device = "cuda" if ON_A_GPU else "cpu"
    q, k, v, grad = (torch.randn(shape, dtype=dtype, device=device) for _ in range(4))
    g = torch.nn.functional.logsigmoid(torch.randn(shape[:3], device=device))
    beta = torch.rand(shape[:3], dtype=dtype, device=device)
    inputs = [t.requires_grad_() for t in (q, k, v, g, beta)]
    ends = torch.tensor([0, shape[1] // 8, shape[1]], device=device) if packed else None
    out, _ = chunk_gated_delta_rule(q, k, v, g=g, beta=beta, cu_seqlens=ends, use_qk_l2norm_in_kernel=True)
    return [t.detach().cpu() for t in (out, *torch.autograd.grad(out, inputs, grad))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", metavar="FILE", help="where to save the results")
    path = parser.parse_args().save
    started = time.perf_counter()
    results = step(packed=False) + step(packed=True)
    if ON_A_GPU:  # the interpreter's time says nothing
        print(f"the first steps took {time.perf_counter() - started:.2f} s")
    if path:
        torch.save(results, path)
