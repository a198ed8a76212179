"""Names the hardware behind a torch device, and torch's dtypes and matmul precision."""

import contextlib
import platform
import re
from functools import cache
from pathlib import Path

import torch

from fusetune_core.types import Device
from fusetune_kernels._torch_compat import fp32_precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64}
FUSED_DTYPES = ("fp32", "bf16", "fp16")  # any other goes to PyTorch


def describe_device(device: torch.device) -> Device:
    if device.type == "cpu":
        arch = f"{platform.machine()}-{torch.backends.cpu.get_cpu_capability()}".lower()
        return Device("cpu", _processor(), arch, torch.get_num_threads())
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        arch = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
        return Device("cuda", card.name, arch, card.multi_processor_count)
    return Device(device.type, device.type, device.type, 1)


def tf32_allowed() -> bool:
    """What `torch.set_float32_matmul_precision` and its newer per-backend spelling both set."""
    return fp32_precision() == "tf32"


@cache
def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text("utf-8", "replace"), re.M):
            return " ".join(found[1].split())
    return platform.processor() or platform.machine()
