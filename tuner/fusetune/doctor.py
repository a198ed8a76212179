"""What this machine can do, and how to fix what it cannot. Each finding comes from trying, where that is possible."""

import importlib.util
import os
import platform
import re
import shutil
import sysconfig
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from fusetune.aot.compiling import Compilers
from fusetune.aot.targets import TARGETS
from fusetune.measure import heap, host, nvml
from fusetune.measure.failures import explain
from fusetune.measure.worker.client import TIMEOUT, Worker, visible_devices
from fusetune_core.errors import FusetuneError, FusetuneWarning, InputError
from fusetune_core.layers import Layer, devices_of, find_device
from fusetune_core.sources import CONFIGS, ENTRIES_FROM
from fusetune_core.types import Device

State = Literal["ok", "note", "fail"]  # a note is something that a sweep here can do without

OLDEST = {"torch": (2, 11), "triton": (3, 6), "numba": (0, 61)}


class Finding(NamedTuple):
    state: State
    subject: str
    detail: str
    fix: str = ""


def examine() -> Iterator[Finding]:
    yield Finding("ok", "python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield (found := package("torch", "fail"))
    if found.state != "ok":
        return
    import torch

    devices, driver = visible_devices(), nvml.driver()
    gpus = devices != ["cpu"]
    needed: State = "fail" if gpus else "note"
    yield package("numba", "note" if gpus else "fail")
    yield (triton := package("triton", needed))
    yield gpu_access(len(devices) * gpus, torch.version.cuda, torch.version.hip, driver)
    found_here = []
    for name in devices:
        if gpus and driver is not None:
            yield from compute_mode(name)
        try:
            with Worker(name) as worker:
                found_here.append(worker.device)
                if gpus and triton.state == "ok":
                    worker.require("triton")
                yield Finding(
                    "ok",
                    name,
                    f"{worker.device}: a worker starts" + ", and Triton runs on it" * (gpus and triton.state == "ok"),
                )
        except FusetuneError as error:
            yield Finding("fail", name, str(error).partition("\n`tune doctor`")[0])
    if triton.state == "ok":
        yield from _triton(needed, [device.arch for device in found_here] if gpus else [], driver)
    yield _memory()
    yield from job_tables(list(dict.fromkeys(found_here)))
    for module, extra, purpose in (("psycopg", "postgres", "Postgres databases"), ("ray", "ray", "`tune run --ray`")):
        if importlib.util.find_spec(module) is None:
            yield Finding("note", module, f"not installed; it is for {purpose}", f"pip install 'fusetune[{extra}]'")


def job_tables(devices: list[Device]) -> Iterator[Finding]:
    """What a job on each device would load from the environment. A sweep needs no table, so a fault is a note."""
    if not (named := os.environ.get(CONFIGS, "").strip()):
        return
    layers, faults = _read_tables(named)
    for table, name in layers:
        yield Finding("ok", "table", f"{name}: entries {len(table.entries):,}, bans {len(table.bans):,}")
    for fault in faults:
        yield Finding("note", "table", fault, f"check {CONFIGS}")
    if not layers:
        return
    other = None
    if wanted := os.environ.get(ENTRIES_FROM, "").strip():
        try:
            other = find_device(wanted, layers)
        except InputError as error:
            yield Finding("note", "entries", f"{ENTRIES_FROM} is ignored: {error}", f"correct {ENTRIES_FROM}")
    held = devices_of(layers)
    for device in devices:
        sources = ["its own entries"] * (device in held)
        if other is not None and other != device and other.kind == device.kind:
            sources.append(f"the entries of {other}")
        if sources:
            yield Finding("ok", "entries", f"{device} uses {', and then '.join(sources)}")
        else:
            fix = "tune on this device"
            if alike := [str(each) for each in held if each.kind == device.kind]:
                fix += f", or set {ENTRIES_FROM} to one of: {', '.join(alike)}"
            yield Finding("note", "entries", f"the tables have none for {device}, so jobs run the defaults", fix)


def _read_tables(named: str) -> tuple[list[Layer], list[str]]:
    """The layers, and all that a job would warn of. Importing the kernels must not load them, or raise under strict."""
    hidden = {name: os.environ.pop(name) for name in (CONFIGS, "FUSETUNE_STRICT") if name in os.environ}
    try:
        from fusetune_kernels.runtime.reading import read_listed

        with warnings.catch_warnings(record=True, action="always", category=FusetuneWarning) as caught:
            layers, failures = read_listed(named)
    finally:
        os.environ.update(hidden)
    return layers, failures + [str(each.message) for each in caught or () if each.category is FusetuneWarning]


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def package(name: str, otherwise: State) -> Finding:
    fix = f"pip install '{name}>={'.'.join(map(str, OLDEST[name]))}'"
    try:
        version = str(importlib.import_module(name).__version__)
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == name
        return Finding(otherwise, name, "not installed" if missing else f"cannot be imported: {explain(error)}", fix)
    if _numbers(version) < OLDEST[name]:
        return Finding(otherwise, name, f"{version} is too old", fix)
    return Finding("ok", name, version)


def gpu_access(count: int, cuda: str | None, hip: str | None, driver: nvml.Driver | None) -> Finding:
    """`count` is the GPUs that torch sees; `cuda` and `hip` are the versions that it was built for."""
    if driver is None:
        if not count:
            return Finding("note", "GPU", "none found, so sweeps tune the CPU kernels")
        fix = "" if hip else "in a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES"
        return Finding("note", "GPU", f"{count} found, without NVML: a busy card or a clock dip goes unseen", fix)
    has = f"driver {driver.version} (CUDA {driver.cuda[0]}.{driver.cuda[1]})"
    if cuda is None and not count and driver.cards:
        return Finding(
            "fail", "GPU", f"{has} has a GPU, but torch was built without CUDA", "install torch's CUDA build"
        )
    if cuda is not None and 0 < driver.cuda[0] < _numbers(cuda)[0]:
        fix = f"update the driver, or install a torch built for CUDA {driver.cuda[0]}"
        return Finding("fail", "GPU", f"{has} is too old for this torch, which is built for CUDA {cuda}", fix)
    if not count:
        return Finding("note", "GPU", f"{has}, but torch sees no GPU", "check CUDA_VISIBLE_DEVICES")
    return Finding("ok", "GPU", f"{count} found, {has}")


def compute_mode(name: str) -> Iterator[Finding]:
    """Nothing for a card that any number of processes may share."""
    import torch

    try:
        uuid = str(torch.cuda.get_device_properties(torch.device(name)).uuid)  # this takes no context on the card
    except Exception:  # CUDA cannot start, and the worker will say why
        return
    mode = nvml.Card(uuid).compute_mode()
    fix = f"as root, nvidia-smi -i GPU-{uuid.removeprefix('GPU-')} -c DEFAULT"
    if mode == "prohibited":
        yield Finding("fail", "compute mode", f"{name} is in prohibited mode, so no process can use it", fix)
    elif mode == "exclusive":
        detail = (
            f"{name} is in exclusive-process mode. A sweep works while it has the card to itself, "
            "but `make gpu-check` and the benchmarks share a card between processes, and will fail"
        )
        yield Finding("note", "compute mode", detail, fix)


def driver_for_ptxas(arch: str, ptxas: str, variable: str, driver: nvml.Driver) -> Finding:
    """A driver loads binaries from any ptxas of its own major version or older."""
    if not 0 < driver.cuda[0] < _numbers(ptxas)[0]:
        return Finding("ok", "ptxas", f"CUDA {ptxas} for {arch}, which the driver can load")
    return Finding(
        "fail",
        "ptxas",
        f"driver {driver.version} (CUDA {driver.cuda[0]}) is too old for this Triton (CUDA {ptxas} for {arch})",
        f"update the driver, point {variable} at a ptxas from CUDA {driver.cuda[0]}, or install an older Triton",
    )


def c_compiler(otherwise: State) -> Finding:
    """Triton builds its launcher from C at first use, and looks for a compiler in this order."""
    named = os.environ.get("CC")
    compiler = shutil.which(named) if named is not None else shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        why = "none on PATH" if named is None else f"CC is {named!r}, which is not a program"
        fix = "install gcc (apt install gcc), or set CC"
        return Finding(otherwise, "C compiler", f"{why}; Triton needs one to launch on a GPU", fix)
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not Path(sysconfig.get_path("include", scheme), "Python.h").exists():
        fix = "install Python's headers (apt install python3-dev)"
        return Finding(otherwise, "C compiler", "Python.h is missing; Triton needs it to launch on a GPU", fix)
    return Finding("ok", "C compiler", compiler)


def _triton(needed: State, archs: list[str], driver: nvml.Driver | None) -> Iterator[Finding]:
    import triton
    from triton.backends.nvidia.compiler import get_ptxas

    yield c_compiler(needed)
    for arch in sorted(set(archs)):
        if driver is not None and arch.startswith("sm_"):
            tool = get_ptxas(int(arch[3:]))
            variable = "TRITON_PTXAS_PATH" if tool == triton.knobs.nvidia.ptxas else "TRITON_PTXAS_BLACKWELL_PATH"
            yield driver_for_ptxas(arch, tool.version, variable, driver)
    if triton.knobs.runtime.interpret:
        detail = "TRITON_INTERPRET is set. Sweeps ignore it, but your jobs' kernels would be interpreted"
        yield Finding("note", "interpreter", detail, "unset TRITON_INTERPRET")
    cache = Path(triton.knobs.cache.dir)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache).close()
    except OSError as error:
        fix = "set TRITON_CACHE_DIR to a folder that you can write to"
        yield Finding(needed, "Triton cache", f"cannot write to {cache}: {error.strerror}", fix)
        return
    yield Finding("ok", "Triton cache", str(cache))
    if not archs:
        with Compilers(1, TIMEOUT) as compilers:
            failures = {arch: compilers.probe(arch) for arch in TARGETS}
        if able := [arch for arch, why in failures.items() if why is None]:
            yield Finding("ok", "tune compile", f"builds for {', '.join(able)}")
        for arch in failures.keys() - able:
            yield Finding("note", "tune compile", f"cannot build for {arch}: {failures[arch]}", "reinstall Triton")


def _memory() -> Finding:
    mode = heap.huge_page_mode()
    detail = f"{host.free_memory() / 1e9:.1f} GB free, {host.cores()} cores, transparent huge pages: {mode}"
    if mode == "never" and platform.system() == "Linux":
        fix = "large CPU outputs fault in sooner with madvise in /sys/kernel/mm/transparent_hugepage/enabled"
        return Finding("note", "host", detail, fix)
    return Finding("ok", "host", detail)
