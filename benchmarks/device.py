"""The device that the benchmarks run on, and a call's peak memory there."""

import ctypes
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def peak_bytes(call: Callable[[], Any]) -> int:
    """How far a call raises this process's peak memory: resident pages on the CPU, torch's allocator on a GPU."""
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - start
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    start = _status_bytes("VmRSS")
    call()
    return _status_bytes("VmHWM") - start


def _status_bytes(name: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) * 1024
