"""Stand-ins for torch.cuda and for NVML's C library, with a made-up clock. Tensors stay on the CPU.

Every call is first bound to the real function's signature, and pynvml's own wrappers run. The stand-ins keep the rules
that matter: capture records work without doing it, sees only its own stream and forbids waiting; a fault is sticky;
a graph's pool dies with its last graph; destroying a graph frees the cuBLAS workspace of those captured before.
"""

import contextlib
import inspect
import weakref
from types import SimpleNamespace

import pynvml
import pytest
import torch
from torch.overrides import TorchFunctionMode

from fusetune.aot.worker import PrecompilingWorker
from fusetune.measure.worker.runner import Runner

UUIDS = ("aaaaaaaa-0000-0000-0000-000000000000", "bbbbbbbb-1111-1111-1111-111111111111")
card = None  # the installed stand-in


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if getattr(kwargs.get("device"), "type", None) == "cuda":
            card.allocated_on.add(kwargs["device"].index)
            kwargs["device"] = "cpu"
        return func(*args, **kwargs)


class _Graph:
    def __init__(self):
        self.work, self.pool_id, self.workspace, self.card = [], None, None, card

    def __del__(self):
        self.card.workspace += self.workspace is not None

    def pool(self):
        return self.pool_id

    def replay(self):
        if self.workspace != card.workspace:
            card.fault = "an illegal memory access was encountered"
        for work in self.work:
            card.execute(*work)


class _Event:
    def __init__(self, enable_timing=False):
        assert enable_timing

    def record(self):
        assert card.stream is not None
        self.at, self.done = card.now, False

    def synchronize(self):
        card.wait()
        self.done = True

    def elapsed_time(self, end):
        assert end.done
        return (end.at - self.at) * 1e3


class Card:
    """Two GPUs. NVML lists them in the other order."""

    def __init__(self):
        self.now, self.current, self.stream, self.contexts, self.allocated_on = 0.0, 0, None, set(), set()
        self.capturing, self.sync_mode, self.fault, self.graphs = None, "default", None, weakref.WeakSet()
        self.pools, self.probe_error, self.workspace, self.compute_modes = 0, None, 0, [0, 0]
        self.processes, self.mhz, self.reasons, self.nvml, self.prefix = {0: [], 1: []}, 1980, 0, True, "GPU-"
        self.after_clock_read = lambda: None

    def launch(self, work, microseconds, own_stream=False):
        """What a kernel calls: `work()` is its effect, and takes that long at the top clock."""
        if self.capturing is not None and not own_stream:
            self.capturing.work.append((work, microseconds))
        else:
            self.execute(work, microseconds)

    def execute(self, work, microseconds):
        work()
        self.now += microseconds * 1e-6 * 1980 / self.mhz

    def read_back(self):
        """What `.item()` does."""
        if self.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        self.wait()

    def wait(self, device=None):
        if self.capturing is not None:
            self.fault = "operation failed due to a previous error during capture"
        if self.fault:
            raise RuntimeError(f"CUDA error: {self.fault}")

    @contextlib.contextmanager
    def graph(self, graph, pool=None, stream=None, capture_error_mode="global"):
        assert stream is self.stream is not None
        assert pool is None or pool in [each.pool_id for each in self.graphs], "use_count > 0 INTERNAL ASSERT FAILED"
        self.pools += pool is None
        graph.pool_id, graph.workspace, self.capturing = pool or (0, self.pools), self.workspace, graph
        try:
            yield
        finally:
            self.capturing = None
        self.graphs.add(graph)

    def set_device(self, device):
        self.current = device.index
        self.contexts.add(device.index)
        self.processes[device.index].append(4242)  # our id on the host is not the one that we know

    def probe(self, device):
        if self.probe_error:
            raise self.probe_error

    def install(self, patch):
        global card
        card = self
        properties = {
            "name": "Stand-in",
            "major": 9,
            "minor": 0,
            "multi_processor_count": 132,
            "L2_cache_size": 1 << 16,
        }
        functions = {
            "device_count": lambda: 2,
            "get_device_properties": lambda device: SimpleNamespace(**properties, uuid=UUIDS[device.index]),
            "set_device": self.set_device,
            "set_stream": lambda stream: setattr(self, "stream", stream),
            "synchronize": self.wait,
            "empty_cache": lambda: None,
            "mem_get_info": lambda device: (80 << 20, 96 << 20),
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_mode", mode),
            "graph": self.graph,
            "Stream": lambda device: SimpleNamespace(device=device),
            "Event": _Event,
            "CUDAGraph": _Graph,
        }
        for name, function in functions.items():
            patch.setattr(torch.cuda, name, _checked(getattr(torch.cuda, name), function))
        patch.setattr(torch.cuda, "manual_seed_all", lambda seed: None)
        patch.setattr("fusetune.measure.probe.launch_probe", self.probe)
        patch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
        patch.setattr(pynvml, "_nvmlGetFunctionPointer", self._nvml_function)
        return _OnCpu()

    def _nvml_function(self, name):
        if not self.nvml:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
        if not hasattr(self, name):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        return lambda *args: getattr(self, name)(*(getattr(arg, "_obj", arg) for arg in args)) or 0

    def nvmlInitWithFlags(self, flags):
        pass

    def nvmlSystemGetDriverVersion(self, text, length):
        text.value = b"570.86.10"

    def nvmlSystemGetCudaDriverVersion(self, version):
        version.value = 12080

    def nvmlDeviceGetCount_v2(self, count):
        count.value = 2

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        names = [self.prefix + each for each in UUIDS]
        if uuid.value.decode() not in names:
            return pynvml.NVML_ERROR_NOT_FOUND
        handle.contents = pynvml.struct_c_nvmlDevice_t()
        self._asked_about = names.index(uuid.value.decode())

    def nvmlDeviceGetComputeRunningProcesses_v3(self, handle, count, found):
        pids = self.processes[self._asked_about]
        count.value = len(pids)
        if found is None:
            return pynvml.NVML_ERROR_INSUFFICIENT_SIZE if pids else 0
        for at, pid in enumerate(pids):
            found[at].pid = pid

    def nvmlDeviceGetComputeMode(self, handle, mode):
        mode.value = self.compute_modes[self._asked_about]

    def nvmlDeviceGetClockInfo(self, handle, kind, mhz):
        assert kind.value == pynvml.NVML_CLOCK_SM
        mhz.value = self.mhz
        self.after_clock_read()

    def nvmlDeviceGetCurrentClocksThrottleReasons(self, handle, reasons):  # a driver from before the new name
        reasons.value = self.reasons


def _checked(real, stand_in):
    signature = inspect.signature(real)

    def call(*args, **kwargs):
        signature.bind(*args, **kwargs)
        return stand_in(*args, **kwargs)

    return call


class StandInRunner(Runner):
    def __init__(self, *args):
        Card().install(pytest.MonkeyPatch()).__enter__()
        super().__init__(*args)


class StandInWorker(PrecompilingWorker):
    """A real worker and worker process, on the stand-in card."""

    _RUNNER = "support.fake_cuda:StandInRunner"
