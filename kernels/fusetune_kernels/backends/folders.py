"""What follows from every built-in operation's folder having the same files."""

import importlib
from pathlib import Path
from types import ModuleType
from typing import Any

from fusetune_core.types import TORCH
from fusetune_kernels.kernel import Implementation, Launch

OPS = Path(__file__).parents[1] / "ops"


def implementations(folder: str, spaces: ModuleType, **for_torch: Any) -> tuple[Implementation, ...]:
    """The folder's `triton`, `numba` and `torch`. `for_torch` gives the last a space and a default, if it has any."""

    def lazily(name: str) -> Launch:  # a job imports only its own device's compiler
        return lambda *args: importlib.import_module(f"fusetune_kernels.ops.{folder}.{name}").prepare(*args)

    def files(name: str) -> tuple[Path, ...]:
        return *(OPS / folder).glob(f"{name}.py"), *sorted((OPS / folder).glob(f"{name}/*.py"))

    def compiled(name: str, device: str) -> Implementation:
        space, default = getattr(spaces, f"{name}_space"), getattr(spaces, f"{name}_default")
        return Implementation(name, lazily(name), space, default, (device,), name, files(name))

    own = Implementation(TORCH, lazily(TORCH), sources=files(TORCH), **for_torch)
    return compiled("triton", "cuda"), compiled("numba", "cpu"), own


def sources(folder: str) -> tuple[Path, ...]:
    """The files that all of an operation's implementations share."""
    return OPS / folder / "arguments.py", OPS / folder / "reference.py"
