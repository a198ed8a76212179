"""Compiles kernels for real GPUs and takes Triton's real launch path, against a driver that only records.

Triton's driver cannot be unset, and it cannot both interpret and compile, so this runs in a child process.
"""

import contextlib
import math
import multiprocessing
import random
import re
import subprocess
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from fusetune.aot.targets import TARGETS
from fusetune_core.types import Config
from fusetune_kernels.registry import find_kernel

DEVICES = {arch: TARGETS[arch].device for arch in ("sm_80", "sm_90", "sm_100", "gfx942")}
SHARED_BYTES = {arch: TARGETS[arch].shared_bytes for arch in DEVICES}
CI_TARGETS = ("sm_80", "sm_90", "gfx942")

_LAYOUT = re.compile(r"(#blocked\d*) = .*sizePerThread = \[(.*?)\], threadsPerWarp = \[(.*?)\].*order = \[(\d)")
_ACCESS = re.compile(r"(?:load|store|async_copy_global_to_local) .*?tensor<((?:\d+x)+)!tt\.ptr<(\w+)>, (#blocked\d*)>")


class Access(NamedTuple):
    """How the threads of a warp are laid over one tile of global memory."""

    dtype: str
    size: int
    vector: int  # adjacent elements a thread. Triton gives more than 1 only where it has proved them adjacent
    run: int  # elements that one warp covers along the axis of those


class Described(NamedTuple):
    dtype: torch.dtype
    shape: tuple
    strides: tuple
    block: tuple


@dataclass(frozen=True)
class Launched:
    name: str
    grid: tuple
    arguments: tuple  # each tensor is given as its dtype, and each descriptor as a `Described`
    shared: int
    assembly: str  # PTX or AMDGCN
    variant: str  # equal for launches of one compiled binary
    usage: Any = None  # this and the rest come from `inspect` alone
    accesses: tuple = ()
    serialised: bool = False


@contextlib.contextmanager
def matmul_precision(precision):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _record(name, point, arch, params, calls=1):
    from fusetune.aot import standin

    driver = standin.activate(arch)
    kernel = find_kernel(name)
    problem = kernel.problem(point)
    params = params or kernel.implementation("triton").default(problem, DEVICES[arch])
    args = kernel.make_inputs(problem, torch.device("meta"))
    launch = kernel.prepare(problem, Config.of("triton", params), *args)
    for _ in range(calls):
        launch(*args)
    return driver.launched


def _plain_argument(arg):
    if hasattr(arg, "block_shape"):
        return Described(arg.base.dtype, tuple(arg.shape), tuple(arg.strides), tuple(arg.block_shape))
    return arg.dtype if isinstance(arg, torch.Tensor) else arg


def _plain(launched, *more):
    given = tuple(map(_plain_argument, launched.arguments))
    binary, metadata = launched.binary, launched.binary.metadata
    return Launched(metadata.name, launched.grid, given, metadata.shared, binary.assembly, metadata.hash, *more)


def _accesses(binary):
    text = binary.file("ttgir").read_text()
    layouts = {name: rest for name, *rest in _LAYOUT.findall(text)}
    for shape, dtype, layout in _ACCESS.findall(text):
        each, threads, axis = layouts[layout]
        shape, axis = tuple(map(int, shape.rstrip("x").split("x"))), int(axis)
        vector, lanes = (int(values.split(",")[axis]) for values in (each, threads))
        yield Access(dtype, math.prod(shape), vector, min(vector * lanes, shape[axis]))


def _serialised(binary):
    """When ptxas cannot overlap Hopper's products, it waits after every one."""
    import triton

    if "wgmma" not in binary.assembly:
        return False
    command = [triton.knobs.nvidia.nvdisasm.path, "-c", str(binary.file("cubin"))]
    code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return code.count("WARPGROUP.DEPBAR") >= code.count("HGMMA")


def _launches(*args):
    return [_plain(launched) for launched in _record(*args)]


def _inspect(name, point, arch, params, precision):
    from fusetune.aot.binaries import usage

    with matmul_precision(precision):
        launched = _record(name, point, arch, params)
    return [
        _plain(each, usage(each.binary), tuple(_accesses(each.binary)), _serialised(each.binary)) for each in launched
    ]


def _joint_usage(*args):
    from fusetune.aot.binaries import joint_usage

    return joint_usage([each.binary for each in _record(*args)])


def _count_variants(name, points, params):
    return len({each.binary.metadata.hash for point in points for each in _record(name, point, "sm_90", params)})


@cache
def _child():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def launches(kernel, point, arch, params=None, calls=1):
    """What `calls` calls of a Triton config (the default, unless given) launch at one point of a sweep."""
    return _child().submit(_launches, kernel, point, arch, params, calls).result()


def inspect(kernel, point, arch, params=None, precision="highest"):
    """`launches`, with what each binary uses, under this `torch.set_float32_matmul_precision`."""
    return _child().submit(_inspect, kernel, point, arch, params, precision).result()


def joint_usage(kernel, point, arch, params=None):
    """What all the kernels of one call use."""
    return _child().submit(_joint_usage, kernel, point, arch, params).result()


def count_variants(kernel, points, params=None):
    """How many binaries a config (each point's default, unless given) needs for all these points."""
    return _child().submit(_count_variants, kernel, points, params).result()


def sample_space(kernel, point, device, implementation, count, seed=0):
    """A seeded sample of an implementation's parameters."""
    described = find_kernel(kernel)
    space = list(described.spaces(described.problem(point), device)[implementation])
    if {params.get("streaming") for params in space} == {False}:  # only a stored table streams so small an output
        space += [params | {"streaming": True} for params in space]
    return random.Random(seed).sample(space, min(count, len(space)))
