"""Triton's real CUDA driver and C launcher, on a fake libcuda. Nothing runs on a device. Use it in a child process."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

COMPILER = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_size_t),
    )


class FakeCuda:
    """An H100 to Triton. Set `device` and `streams` as torch's current device and its streams would change."""

    def __init__(self, folder):
        library = Path(folder, "libcuda.so.1")
        source = Path(__file__).with_suffix(".c")
        subprocess.run(
            [COMPILER, "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True
        )
        self._library = ctypes.CDLL(str(library))  # whoever asks for this soname now gets it
        os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
        self.device, self.streams = 0, {0: 0, 1: 0}
        self.last = _Config.in_dll(self._library, "last")

        import triton
        from triton.backends.nvidia.driver import CudaDriver

        driver = CudaDriver()
        driver.get_current_device = lambda: self.device
        driver.get_current_stream = lambda device: self.streams[device]
        driver.get_device_capability = lambda device: (9, 0)
        triton.runtime.driver.set_active(driver)

    def read(self, name):
        """`launches`, `loads` or `last_function`."""
        return ctypes.c_long.in_dll(self._library, name).value

    def fail_with(self, code):
        ctypes.c_int.in_dll(self._library, "failure").value = code

    def keep_arguments(self, *sizes):
        (ctypes.c_ubyte * 64).in_dll(self._library, "argument_bytes")[: len(sizes) + 1] = [*sizes, 0]
        self._kept = len(sizes)

    @property
    def last_map(self):
        """The size, stride in bytes and block of each axis of the last tensor descriptor, innermost first."""
        rank, *fields = (ctypes.c_uint64 * 16).in_dll(self._library, "last_map")
        return [tuple(fields[3 * axis : 3 * axis + 3]) for axis in range(rank)]

    @property
    def arguments(self):
        return (ctypes.c_uint64 * 64).in_dll(self._library, "last_arguments")[: self._kept]
