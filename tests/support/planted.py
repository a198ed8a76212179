"""A job with autotuned kernels, some of them faulty. Its arguments name the launches to make.

It has no `__main__` guard, as many scripts have none: finding a kernel again must not run it.
"""

import json
import os
import sys

import torch
import triton
import triton.language as tl

BLOCKS = [16, 32, 64, 128]


def blocks(*sizes, **options):
    return [triton.Config({"BLOCK": size}, **options) for size in sizes]


def over(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


@triton.autotune(blocks(*BLOCKS), key=[])
@triton.jit
def rows(x, out, n, FAULT: tl.constexpr, BAD: tl.constexpr, BLOCK: tl.constexpr):
    """Doubles n rows of 4. The config whose BLOCK is BAD has the fault."""
    row, column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, 4)[None, :]
    mask, at = (row < n) & (column < 4), row * 4 + column
    value = 2 * tl.load(x + at, mask).to(tl.float32)
    if BLOCK == BAD:
        if FAULT == "slightly":
            value *= 1.001
        if FAULT == "percent":
            value *= 1.03
        if FAULT == "column":
            mask &= column != 2
        if FAULT == "past the end":
            tl.store(out + 4 * n, 0.0)
        if FAULT == "into the input":
            tl.store(x, 1.0)
        if FAULT == "reads past the end":
            value += 0 * tl.load(x + 4 * n)
        if FAULT == "reversed":
            at = row * 4 + 3 - column
        if FAULT == "crash":
            tl.store(out + (1 << 40), 0.0)
        if FAULT == "hang":
            while n > 0:
                pass
        if FAULT == "unrepeatable":
            value += 1e-7 * float(os.urandom(1)[0] + os.urandom(1)[0] / 256)
        if FAULT == "refuses":
            tl.static_assert(False)
    tl.store(out + at, value, mask)


@triton.autotune(blocks(16, 32), key=[])
@triton.jit
def split_vote(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) * BLOCK, at < n)


@triton.autotune([*blocks(16, 32), *blocks(16, num_warps=8), *blocks(16, num_warps=2), *blocks(64)], key=[])
@triton.jit
def partials(x, out, sums, n, KIND: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n, 0)
    if out is not None:
        tl.store(out + at, value, at < n)
    if KIND == "sum":
        tl.store(sums + tl.program_id(0), tl.sum(value))
    if KIND == "one sum wrong":
        tl.store(sums + tl.program_id(0), tl.sum(value) + (BLOCK == 64))
    if KIND == "norm":
        tl.store(sums + tl.program_id(0), tl.sqrt(tl.sum(value * value)))
    if KIND == "scratch" and BLOCK == 32:
        tl.store(sums, 1.0)


@triton.heuristics({"EVEN": lambda args: args["n"] % 16 == 0})
@triton.autotune(
    blocks(*BLOCKS),
    key=["n"],
    reset_to_zero=["total"],
    prune_configs_by={"early_config_prune": lambda configs, named, **_: [c for c in configs if c.kwargs["BLOCK"] > 16]},
)
@triton.heuristics({"STEP": lambda args: 2 * args["BLOCK"]})
@triton.jit
def gathered(
    x, index, total, chosen, n, EVEN: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr, BY: tl.constexpr = 1
):
    at = tl.program_id(0) * STEP + tl.arange(0, STEP)
    place = tl.load(index + at, at < n, 0)
    tl.atomic_add(total, tl.sum(tl.load(x + place, at < n, 0)))
    tl.store(chosen + at, place + 1, at < n)


@triton.autotune(blocks(*BLOCKS), key=[], restore_value=["x"])
@triton.jit
def in_place(x, same, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + 2 * at, tl.load(x + 2 * at, at < n) + tl.load(same + 2 * at, at < n), at < n)


def factory():
    @triton.autotune(blocks(16, 32), key=[])
    @triton.jit
    def hidden(out, BLOCK: tl.constexpr):
        tl.store(out, 1.0)

    return hidden


used = []
for case in sys.argv[1:]:
    kind, *rest = case.split(",")
    x, out = torch.full((100, 4), 0.7182818), torch.empty(100, 4)
    if kind == "rows":
        fault, bad, n, dtype = *rest, *("", "0", "100", "float32")[len(rest) :]
        x = torch.randn(int(n) + 1, 4).to(getattr(torch, dtype))[:-1]
        out = torch.empty(int(n) + 1, 4, dtype=x.dtype)[:-1] if fault == "gap" else torch.empty_like(x)
        rows[over(len(x))](x.clone(), out, len(x), "past the end" if fault == "gap" else fault, int(bad))
        used.append(rows.best_config.all_kwargs())
    elif kind == "split_vote":
        split_vote[over(400)](x, out, 400)
    elif kind == "partials":
        partials[over(400)](x, None if rest[1:] else out, torch.empty(25), 400, rest[0])
    elif kind == "gathered":
        n = int(rest[0])
        index, chosen = torch.arange(n) * 7 % 400, torch.full((n,), 0.7182818).view(torch.int32)
        gathered[lambda meta: (triton.cdiv(meta["n"], meta["STEP"] * meta["BY"]),)](
            x, index, torch.zeros(1), chosen, n=n
        )
    elif kind == "in_place":
        in_place[over(200)](x.view(-1)[::2], x.view(-1)[1::2], 200)
    elif kind == "factory":
        factory()[(1,)](out)
    with open("steps.txt", "a") as file:
        file.write("step\n")
print(json.dumps(used))
