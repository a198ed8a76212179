"""A Triton driver with no GPU behind it. A launch binds, specialises and compiles as a real one, and is only recorded.

So the entries that it leaves in Triton's disk cache are those that a real launch looks for.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from fusetune.aot.targets import TARGETS
from fusetune_core.gpus import warp_size
from fusetune_core.types import Device


class Binary:
    """One compiled variant of a kernel."""

    def __init__(self, metadata: Any) -> None:
        self.metadata = metadata
        self.nvidia = metadata.target.backend == "cuda"

    def file(self, suffix: str) -> Path:
        name = f"{self.metadata.name[:150]}.{suffix}"
        if (path := get_cache_manager(self.metadata.hash).get_file(name)) is None:
            raise FileNotFoundError(f"Triton's cache does not hold {name}")
        return Path(path)

    @cached_property
    def assembly(self) -> str:
        return self.file("ptx" if self.nvidia else "amdgcn").read_text("utf-8", "replace")


@dataclass(frozen=True)
class Launched:
    binary: Binary
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]


class StandInDriver:
    """It is its own `utils` too. Triton cannot go back to having no driver, so use it in a process of its own."""

    def __init__(self, arch: str) -> None:
        self.arch, self.utils = arch, self
        self.launched: list[Launched] = []
        if arch.startswith("gfx"):
            self._target = GPUTarget("hip", arch, warp_size(arch))
        else:
            self._target = GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> str:
        return self.arch  # Triton keeps its compiled kernels by device

    def get_active_torch_device(self) -> torch.device:
        return torch.device("meta")

    def get_current_stream(self, device: object) -> int:
        return 0

    def get_device_properties(self, device: object) -> dict[str, int]:
        if known := TARGETS.get(self.arch):
            return {"max_shared_mem": known.shared_bytes, "multiprocessor_count": known.device.units}
        return {"max_shared_mem": 2**31 - 1}

    def load_binary(self, *args: object) -> tuple[int, int, int, int, int]:
        return 1, 1, 0, 0, 1024  # module, function, registers, spills, threads a block

    def unload_module(self, module: object) -> None:
        pass

    def launcher_cls(self, source: object, metadata: Any) -> Callable[..., None]:
        binary = Binary(metadata)
        # After the grid come the stream, the function, two kinds of metadata and two hooks.
        return lambda *args: self.launched.append(Launched(binary, args[:3], args[9:]))


def as_torch_sees_it(arch: str) -> AbstractContextManager[object]:
    """Answers what libraries ask `torch.cuda` about the card, as they choose their configs and code paths."""
    card = TARGETS[arch].device if arch in TARGETS else Device("cuda", arch, arch, 1)
    major, minor = divmod(int(arch.removeprefix("sm_")), 10) if arch.startswith("sm_") else (9, 4)
    name = f"{'NVIDIA' if arch.startswith('sm_') else 'AMD Instinct'} {card.name}"
    shared = StandInDriver(arch).get_device_properties(0)["max_shared_mem"]
    properties = SimpleNamespace(
        name=name, major=major, minor=minor, multi_processor_count=card.units, shared_memory_per_block_optin=shared
    )
    answers: dict[str, object] = {
        "get_device_name": name,
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
    }
    answers |= {"device_count": 1, "current_device": 0}
    return mock.patch.multiple(torch.cuda, **{name: mock.Mock(return_value=each) for name, each in answers.items()})


_driver = cache(StandInDriver)


def activate(arch: str) -> StandInDriver:
    """Makes Triton compile for `arch`, and returns the driver with no launches recorded."""
    driver = _driver(arch)
    driver.launched.clear()
    triton.runtime.driver.set_active(driver)
    return driver
