"""Queries NVIDIA's management library. Without it, each query returns an empty result."""

from dataclasses import dataclass
from typing import Any

import pynvml

_HOT = 0x08 | 0x20 | 0x40 | 0x80  # hardware slowdown, software and hardware thermal slowdown, power brake
_POWER_CAP = 0x04
_COMPUTE_MODES = {0: "default", 1: "exclusive", 2: "prohibited", 3: "exclusive"}  # 1 is per thread, 3 per process


def _ask(function: str, *args: Any) -> Any:
    """None if the library, the function or the permission is missing, as in many containers and on ROCm."""
    try:
        return getattr(pynvml, function)(*args)
    except (pynvml.NVMLError, AttributeError):
        return None


def _text(value: str | bytes | None) -> str:
    return value.decode() if isinstance(value, bytes) else value or ""


@dataclass(frozen=True)
class Driver:
    version: str
    cuda: tuple[int, int]  # the newest CUDA that it supports
    cards: int


def driver() -> Driver | None:
    _ask("nvmlInit")
    if not (version := _text(_ask("nvmlSystemGetDriverVersion"))):
        return None
    cuda = _ask("nvmlSystemGetCudaDriverVersion") or 0
    return Driver(version, (cuda // 1000, cuda % 1000 // 10), _ask("nvmlDeviceGetCount") or 0)


@dataclass(frozen=True)
class Clocks:
    mhz: int
    power_capped: bool
    hot: bool


class Card:
    """Found by UUID: NVML's numbering ignores CUDA_VISIBLE_DEVICES, and is in another order than CUDA's."""

    def __init__(self, uuid: str) -> None:
        _ask("nvmlInit")
        bare = uuid.removeprefix("GPU-").removeprefix("MIG-")  # torch gives it bare
        found = (_ask("nvmlDeviceGetHandleByUUID", prefix + bare) for prefix in ("GPU-", "MIG-"))
        self._handle = next((handle for handle in found if handle is not None), None)

    def _about(self, function: str, *args: Any) -> Any:
        return None if self._handle is None else _ask(function, self._handle, *args)

    def processes(self) -> set[int]:
        """Those that hold a compute context on it, by their ids on the host, which a container does not share."""
        return {process.pid for process in self._about("nvmlDeviceGetComputeRunningProcesses") or ()}

    def compute_mode(self) -> str | None:
        """Whether many processes may hold a context on it ("default"), one ("exclusive") or none ("prohibited")."""
        return _COMPUTE_MODES.get(self._about("nvmlDeviceGetComputeMode"))

    def clocks(self) -> Clocks | None:
        if not (mhz := self._about("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_SM)):
            return None
        reasons = self._about("nvmlDeviceGetCurrentClocksEventReasons")
        if reasons is None:  # its older name
            reasons = self._about("nvmlDeviceGetCurrentClocksThrottleReasons") or 0
        return Clocks(mhz, bool(reasons & _POWER_CAP), bool(reasons & _HOT))
