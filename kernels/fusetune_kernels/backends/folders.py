"""What follows from every built-in kernel's folder having the same files."""

import importlib
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from fusetune_core.words import TORCH
from fusetune_kernels.description import Implementation, Launch

BACKENDS = Path(__file__).parent


def implementations(folder: str, spaces: ModuleType, **native: Any) -> tuple[Implementation, ...]:
    """The folder's `gpu`, `cpu` and `native` modules. `native` gives the last a space and a default, if it has any."""

    def lazily(module: str) -> Launch:  # a job imports only its own device's compiler
        return lambda *args: importlib.import_module(f"fusetune_kernels.{folder}.{module}").prepare(*args)

    gpu, cpu, own = (_files([folder], pattern) for pattern in ("gpu*.py", "cpu*.py", "native*.py"))
    return (
        Implementation("triton", lazily("gpu"), spaces.gpu_space, spaces.gpu_default, ("cuda",), "triton", gpu),
        Implementation("numba", lazily("cpu"), spaces.cpu_space, spaces.cpu_default, ("cpu",), "numba", cpu),
        Implementation(TORCH, lazily("native"), sources=own, **native),
    )


def sources(*folders: str) -> tuple[Path, ...]:
    """The files that all of a kernel's implementations share."""
    return *_files(folders, "geometry.py"), *_files(folders, "reference.py")


def _files(folders: Iterable[str], pattern: str) -> tuple[Path, ...]:
    folders = {*folders, *("norms" for folder in folders if folder.endswith("_norm"))}
    return tuple(sorted(path for folder in folders for path in (BACKENDS.parent / folder).glob(pattern)))
