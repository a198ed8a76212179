"""What both CPU passes share: the frame, each thread's memory, and finding and gathering rows."""

from typing import Any

from fusetune_kernels.backends.numba.pointers import copy_one, item_bytes, pointer
from fusetune_kernels.backends.numba.simd import prefetch, store, transpose8, width, zeros
from fusetune_kernels.backends.numba.threads import Frame, inline, outline, tally
from fusetune_kernels.ops.norm.numba.lanes import GROUP, fetch, plain_nan

STACK = 256 << 10  # bytes that a thread keeps on its stack; a task that needs more is given a workspace
LINE = 64
KINDS = {"fp32": 0, "bf16": 1, "fp16": 2}  # of a weight or bias, whose dtype is known only at run time
FP32, BF16 = KINDS["fp32"], KINDS["bf16"]
ARRIVED, FINISHED = 0, 1  # the frame's two counters

_STRIDES = " ".join(f"{t}_{a}" for t in ("x", "added", "grad") for a in ("outer", "middle", "inner", "column"))
FRAME = Frame(
    each_call="arrived finished x weight bias added grad stats out second third workspace",
    fixed=f"rows width padded middle inner {_STRIDES} out_outer out_middle out_inner parts part_rows run_rows ahead "
    "weight_kind bias_kind llama streaming shared_bytes private_bytes on_stack x_stage added_stage grad_stage "
    "weight_offset:d eps:d",
)


@inline
def private_memory(f: Any, stack: int) -> int:
    """This thread's own memory. The workspace holds the shared memory, and then what does not fit the stacks."""
    return stack if f.on_stack else f.workspace + f.shared_bytes + tally(f, ARRIVED) * f.private_bytes


@inline
def _widen(target: Any, address: int, kind: int, i: int, end: int, offset: float, order: Any, like: Any) -> int:
    while i + width(like) <= end:
        if not address:
            values = like
        elif kind == BF16:
            values = fetch(pointer(address, "bf16") + i, like, order)
        elif kind == FP32:
            values = plain_nan(fetch(pointer(address, "fp32") + i, like, order))
        else:
            values = plain_nan(fetch(pointer(address, "fp16") + i, like, order))
        store(target + i, values + offset)
        i += width(like)
    return i


@outline
def widen_parameter(target: Any, address: int, kind: int, count: int, offset: float, order: Any) -> None:
    """A weight or bias plus `offset`, as float32. One that is missing counts as zeros."""
    i = _widen(target, address, kind, 0, count, offset, order, zeros(GROUP))
    _widen(target, address, kind, i, count, offset, order, zeros(1))


@inline
def locate(f: Any, row: int, end: int) -> tuple[int, int, int, int, int]:
    """A row's three indices, its place in the output, and how many rows from it on are evenly spaced."""
    rest, inner = divmod(row, f.inner)
    outer, middle = divmod(rest, f.middle)
    place = outer * f.out_outer + middle * f.out_middle + inner * f.out_inner
    return outer, middle, inner, place, min(end - row, f.inner - inner, f.run_rows)


@outline
def adjacent(f: Any, source: Any, step: int, column: int, rows: int, stage: Any) -> tuple[Any, int]:
    """These rows with their elements next to each other, and the step between them. It copies only if it must."""
    count, padded = f.width, f.padded + LINE // item_bytes(source)  # the extra line keeps rows in different cache sets
    if column == 1:
        return source, step
    if step == 0:
        rows, padded = 1, 0
    whole_rows, whole_columns = (rows & -8, count & -8) if step == 1 else (0, 0)
    for i in range(0, whole_columns if whole_rows else 0, 8):
        for later in range(i + 16, i + 24):
            prefetch(source + later * column)
        for row in range(0, whole_rows, 8):
            transpose8(stage + (row * padded + i), padded, source + (i * column + row), column)
    for row in range(rows):
        for i in range(whole_columns if row < whole_rows else 0, count):
            copy_one(stage + (row * padded + i), source + (row * step + i * column))
    return stage, padded
