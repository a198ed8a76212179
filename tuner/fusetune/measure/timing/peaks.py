"""The roofline's two ceilings, measured: a copy and a matrix product. One that was disturbed is left out."""

import contextlib
import time
from collections.abc import Callable
from functools import partial

import torch

from fusetune.measure.timing.contention import Monitor
from fusetune.measure.timing.retakes import DISTURBED
from fusetune.measure.timing.timers import Hardware, host_threads
from fusetune_kernels.runtime.devices import DTYPES, FUSED_DTYPES

_ENOUGH = 0.002  # seconds: long enough that starting and waiting do not count
_CLEAN, _TRIES = 3, 8


def _fastest(call: Callable[[], object], hardware: Hardware, calls: int = 1) -> float | None:
    """Seconds a call, or None if too few tries had their cores."""
    times: list[float] = []
    with Monitor(host_threads(hardware)) as monitor:
        call()
        monitor.begin()
        for _ in range(0 if monitor.crowded() else _TRIES):
            hardware.synchronize()
            started = time.perf_counter()
            for _ in range(calls):
                call()
            hardware.synchronize()
            took = time.perf_counter() - started
            if monitor.lost().seconds <= DISTURBED * took:
                times.append(took / calls)
            if len(times) >= _CLEAN and not monitor.stolen():
                return min(times)
    return None


def copy_bandwidth(hardware: Hardware) -> float | None:
    """Bytes a second, reads and writes counted, between buffers that the cache cannot hold."""
    cpu = hardware.device.type == "cpu"
    size = min(max(2 * hardware.cache_bytes, (64 if cpu else 1024) << 20), hardware.free_memory() // 8)
    source = torch.ones(size // 4, dtype=torch.float32, device=hardware.device)
    seconds = _fastest(partial(torch.empty_like(source).copy_, source), hardware, 1 if cpu else 4)
    return None if seconds is None else 2 * source.nbytes / seconds


def matmul_flops(hardware: Hardware) -> dict[str, float]:
    """FLOP/s by dtype. The matrices grow only while they are quick: a CPU may emulate half precision."""
    rates: dict[str, float] = {}
    for name in FUSED_DTYPES:
        with contextlib.suppress(RuntimeError):  # the device lacks this dtype, or the memory for the next size
            for side in (64, 128, 256, 512, 1024, 2048, 4096, 8192):
                a = torch.randn(side, side, device=hardware.device).to(DTYPES[name])
                seconds = _fastest(partial(torch.mm, a, a.T, out=torch.empty_like(a)), hardware)
                if seconds is None:  # the smaller sizes alone would understate the peak
                    rates.pop(name, None)
                    break
                rates[name] = max(rates.get(name, 0.0), 2 * side**3 / seconds)
                if seconds > _ENOUGH:
                    break
    return rates
