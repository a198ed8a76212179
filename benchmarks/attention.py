"""Attention against PyTorch's `scaled_dot_product_attention`, and its memory as the sequence grows."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from cases import Case, Function
from device import DEVICE, peak_bytes
from goals import goal, slower, speedup
from peers import attention_peers
from printing import heading, row
from running import run_cases
from sweeping import options
from torch.nn.attention import sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention

import fusetune_kernels as fk
from fusetune_kernels.runtime.devices import DTYPES


class Shape(NamedTuple):
    dtype: str
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    causal: bool
    window: int | None = None
    padded: bool = False

    def key_mask(self) -> torch.Tensor | None:
        """Every second row is half padding, on the left."""
        padding = torch.arange(self.batch, device=DEVICE) % 2 * (self.keys // 2)
        return torch.arange(self.keys, device=DEVICE) >= padding[:, None] if self.padded else None

    def additive_mask(self) -> torch.Tensor:
        position = torch.arange(self.keys - self.queries, self.keys, device=DEVICE)
        distance = position[:, None] - torch.arange(self.keys, device=DEVICE)
        visible = (distance.abs() < (self.window or self.queries + self.keys)) & ((distance >= 0) | (not self.causal))
        if self.padded:
            visible = visible & self.key_mask()[:, None, None]
        return torch.where(visible, 0, -torch.inf).to(DTYPES[self.dtype])

    def inputs(self, backward: bool) -> tuple[torch.Tensor, ...]:
        sizes = (self.queries, self.heads, self.dim), *((self.keys, self.kv_heads, d) for d in self[6:8])
        dtype = DTYPES[self.dtype]
        return tuple(torch.randn(self.batch, *s, dtype=dtype, device=DEVICE, requires_grad=backward) for s in sizes)


ORDINARY = [
    Shape("fp32", 1, 1024, 1024, 8, 8, 64, 64, False),
    Shape("bf16", 1, 1024, 1024, 8, 2, 128, 128, True),
    Shape("fp16", 4, 128, 128, 4, 4, 80, 80, True),
    Shape("bf16", 1, 1, 2048, 32, 8, 128, 128, False),
    Shape("fp32", 1, 1, 64, 9, 3, 64, 64, False),
    Shape("fp32", 1, 16, 16, 4, 4, 32, 32, True),
]
UNUSUAL = [  # dv ≠ d, or causal with sq ≠ sk
    Shape("fp32", 1, 1024, 1024, 4, 4, 192, 128, True),
    Shape("bf16", 1, 512, 512, 8, 8, 128, 64, False),
    Shape("fp32", 1, 512, 1024, 8, 8, 64, 64, True),
    Shape("bf16", 1, 256, 2048, 8, 2, 128, 128, True),
]
MASKED = [
    Shape("bf16", 1, 2048, 2048, 8, 2, 64, 64, True, window=256),
    Shape("bf16", 2, 1024, 1024, 9, 3, 64, 64, True, padded=True),
    Shape("fp32", 2, 1024, 1024, 4, 4, 64, 64, False, window=128, padded=True),
    Shape("bf16", 4, 1, 2048, 32, 8, 128, 128, True, padded=True),
]
ON_A_GPU = Shape("bf16", 2, 4096, 4096, 32, 8, 128, 128, True)
_BACKENDS = ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH")  # an SDPBackend cannot be pickled
_MOST_SCORES = 1 << 28  # for the math backend, which holds several fp32 copies of them


def pytorch_ways(shape: Shape) -> list[Function]:
    """PyTorch's own choice, each backend that fits in memory, and for dv < d its fused backends on padded values."""
    mask = None
    if shape.window or shape.padded:
        mask = shape.additive_mask()
    elif shape.causal and shape.queries != shape.keys:
        mask = causal_lower_right(shape.queries, shape.keys)
        if DEVICE.type == "cpu":  # built once here, where PyTorch would build it on every call
            hidden = torch.full((shape.queries, shape.keys), -torch.inf, dtype=DTYPES[shape.dtype])
            mask = hidden.triu(shape.keys - shape.queries + 1)
    causal, grouped = shape.causal and mask is None, shape.heads != shape.kv_heads

    def plain(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped).transpose(1, 2)

    def only(backend: str, *inputs: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
            return plain(*inputs)

    def padded(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return plain(q, k, pad(v, (0, shape.dim - shape.value_dim)))[..., : shape.value_dim]

    small = shape.batch * shape.heads * shape.queries * shape.keys <= _MOST_SCORES
    backends = [each for each in _BACKENDS if small or each != "MATH"]
    return [plain, *(partial(only, each) for each in backends), *[padded] * (shape.value_dim < shape.dim)]


def case(shape: Shape, backward: bool) -> Case:
    label = "{} {}×{}/{} heads {}/{} dim {}/{}".format(*shape) + " causal" * shape.causal
    label += f" window {shape.window}" * bool(shape.window) + " padded" * shape.padded
    ours = partial(fk.flash_attention, causal=shape.causal, window=shape.window, key_padding_mask=shape.key_mask())
    ways = pytorch_ways(shape)
    peers: dict[str, Function | list[Function]] = {"PyTorch": ways}
    if not (shape.window or shape.padded):  # the other peers are called with no such mask
        peers |= attention_peers(shape.causal)
        if DEVICE.type == "cuda":
            peers["FlashAttention-2"] = ways[1]  # PyTorch's flash backend is that code
    return Case(
        f"{label} {'backward' if backward else 'forward'}", partial(shape.inputs, backward), ours, peers, backward
    )


def main() -> None:
    args = options(__doc__)
    on_a_gpu = [ON_A_GPU] if DEVICE.type == "cuda" else []
    groups = ([] if on_a_gpu else ORDINARY[:1], [], []) if args.quick else (ORDINARY, UNUSUAL, MASKED)
    large, ordinary, unusual, masked = (
        [case(shape, backward) for shape in group for backward in (False, True)] for group in (on_a_gpu, *groups)
    )
    cases = large + ordinary + unusual + masked
    if args.quick and not on_a_gpu:  # PyTorch's own choice alone: the math backend would take most of the run
        cases = [replace(each, peers={"PyTorch": each.peers["PyTorch"][0]}) for each in cases]
    results = run_cases("Attention", cases, args, trials=10)
    heading("figure", "measured")
    row("slower than PyTorch's best by more than 5% and 10 µs", slower(results, "PyTorch", 10e-6))
    for each in large:
        rate = {each.label: each.work("flops") / results[each.label]["tuned"] / 1e12} if each.label in results else {}
        goal(f"attention {'backward' if each.backward else 'forward'} at {{}}", 490, "{:.0f} TFLOP/s", rate)
    if args.quick or args.only:
        return
    for kind, group in (("dv ≠ d or causal with sq ≠ sk", unusual), ("a window or padding", masked)):
        special = [results[each.label] for each in group]
        least = min(speedup([times], "PyTorch") for times in special)
        row(f"PyTorch over ours, {kind}", f"{speedup(special, 'PyTorch'):.2f}×, at least {least:.2f}×")
    print("\nPeak memory of a call in MiB: fp32, causal, 2 heads of 64.\n")
    heading("length", "forward", "backward")
    for length in (1024, 2048, 4096, 8192, 16384):
        shape, peaks = Shape("fp32", 1, length, length, 2, 2, 64, 64, True), []
        for backward in (False, True):
            each = Case("", partial(shape.inputs, backward), partial(fk.flash_attention, causal=True), {}, backward)
            call = each.bound(each.ours, each.inputs())
            call()
            peaks.append(f"{peak_bytes(call) / 2**20:.1f}")
        row(f"{length:,}", *peaks)


if __name__ == "__main__":
    main()
