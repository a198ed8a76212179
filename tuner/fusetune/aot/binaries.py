"""Reads what a compiled Triton kernel uses: registers, spills, and the width of its memory accesses."""

import contextlib
import io
import re
import subprocess
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import triton
from triton.compiler.compiler import make_backend

from fusetune.aot.standin import Binary

_PTX_ACCESS = re.compile(r"\b(ld|st)(?:\.[\w:]+)*?\.global(?:\.[\w:]+)*?(?:\.v(\d))?\.[bfsu](\d+)\s[^[]*\[([^]]*)\]")
_PTX_CONSTANT = re.compile(r"\bld\.global\.nc\.[bu]32\b")  # how a cosine reads its table of digits
_BULK_ACCESSES = 8  # one bulk copy moves a whole tile, which would take a thread several accesses
_PTX_ASYNC = re.compile(r"\bcp\.async\.c[ag]\.shared\.global\S*\s*\[[^]]*\],\s*\[[^]]*\],\s*(\w+)")
_AMD_ACCESS = re.compile(r"\b(?:global|buffer|flat)_(load|store)_(?:lds_)?[us]?(byte|short|dword)(?:x(\d))?")
_AMD_BITS = {"byte": 8, "short": 16, "dword": 32}


class Usage(NamedTuple):
    registers: int  # a thread
    spill_bytes: int  # a thread
    shared_bytes: int
    load_bits: int  # of the typical access to global memory; 0 if there is none
    store_bits: int


def access_widths(assembly: str) -> tuple[int, int]:
    """Bits in the typical global load and store of PTX or AMDGCN. A bulk tensor copy counts as 128."""
    loads: list[int] = []
    stores: list[int] = []
    # An address counts once: Triton may load a row's statistics again for each element.
    for kind, count, bits, _ in set(_PTX_ACCESS.findall(_PTX_CONSTANT.sub("", assembly))):
        (loads if kind == "ld" else stores).append(int(count or 1) * int(bits))
    loads += [8 * int(size, 0) for size in _PTX_ASYNC.findall(assembly)]
    for target in re.findall(r"\bcp\.async\.bulk\.tensor\.\dd\.(shared|global)", assembly):
        (loads if target == "shared" else stores).extend([128] * _BULK_ACCESSES)
    for kind, unit, count in _AMD_ACCESS.findall(assembly):
        (loads if kind == "load" else stores).append(int(count or 1) * _AMD_BITS[unit])
    return _typical(loads), _typical(stores)


def _typical(widths: list[int]) -> int:
    """The least width such that the instructions no wider are more than half of all, and move a fifth of the bits.

    The widest would show a norm's weight and hide its input. The narrowest would show a row's statistics.
    """
    widths, total = sorted(widths), sum(widths)
    for count, moved in enumerate(accumulate(widths), 1):
        if 2 * count > len(widths) and 5 * moved >= total:
            return widths[count - 1]
    return 0


def _number(pattern: str, text: str) -> int:
    found = re.findall(pattern, text)
    if not found:
        raise ValueError(f"the compiler's report has nothing like {pattern}")
    return max(map(int, found))


@lru_cache(maxsize=4096)
def usage(binary: Binary) -> Usage:
    if binary.nvidia:
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", str(binary.file("cubin"))]
        report = subprocess.run(command, capture_output=True, errors="replace", check=True).stdout
        registers = _number(r"REG:(\d+)", report)
        spilled = _spill_stores(binary) if _number(r"STACK:(\d+)", report) else 0
    else:
        registers = _number(r"\.vgpr_count:\s*(\d+)", binary.assembly)
        spilled = 4 * _number(r"\.vgpr_spill_count:\s*(\d+)", binary.assembly)
    return Usage(registers, spilled, binary.metadata.shared, *access_widths(binary.assembly))


def joint_usage(binaries: Sequence[Binary]) -> Usage:
    """For a config that launches several kernels: the most that one uses, the narrowest loads and the widest stores.

    A kernel that only adds up partial sums reads a lot but writes little, so its narrow stores cost nothing.
    """
    each = [usage(binary) for binary in binaries]
    most = Usage(*map(max, zip(*each, strict=True)))
    return most._replace(load_bits=min((one.load_bits for one in each if one.load_bits), default=0))


def _spill_stores(binary: Binary) -> int:
    """A stack need not be a spill (`tl.cos` takes one), and only ptxas's log tells. Triton keeps none, so ask again."""
    metadata, knobs = binary.metadata, triton.knobs.nvidia
    before, knobs.dump_ptxas_log = knobs.dump_ptxas_log, True
    try:
        with contextlib.redirect_stdout(io.StringIO()) as log:
            make_backend(metadata.target).make_cubin(binary.assembly, {}, metadata, metadata.target.arch)
    finally:
        knobs.dump_ptxas_log = before
    return _number(r"(\d+) bytes spill stores", log.getvalue())
