"""What runs in a compiling worker: it launches configs on meta tensors, against the stand-in driver."""

from contextlib import nullcontext
from functools import cache

import torch

from fusetune.aot import standin
from fusetune.aot.binaries import joint_usage
from fusetune.measure.failures import classify
from fusetune.measure.worker.child import Progress
from fusetune.measure.worker.messages import UNKNOWN, Compiled, CompileRequest
from fusetune_core.shapes import RECORDED
from fusetune_kernels.external.adopted.replay import Pruned
from fusetune_kernels.registry import find_kernel

_kernel = cache(find_kernel)
_MAX_GRID = (2**31 - 1, 65535, 65535)


class Builder:
    def __init__(self, progress: Progress, timeout: float) -> None:
        self._progress, self._timeout = progress, timeout

    def build(self, request: CompileRequest, inspect: bool) -> Compiled:
        driver = standin.activate(request.arch)
        kernel = _kernel(request.ref)
        if not inspect and kernel.implementation(request.config.implementation).compiler != "triton":
            return Compiled(UNKNOWN, "it is not a Triton implementation")
        self._progress.announce(0, self._timeout)
        try:
            with standin.as_torch_sees_it(request.arch) if request.ref.startswith(RECORDED) else nullcontext():
                args = kernel.make_inputs(request.problem, torch.device("meta"))
                kernel.prepare(request.problem, request.config, *args)(*args)
        except Pruned as reason:
            return Compiled(UNKNOWN, str(reason))
        except Exception as error:
            failure = classify(error, UNKNOWN)
            if type(error).__name__ == "OutOfResources":
                shared = vars(error)["required"] if vars(error)["name"] == "shared memory" else None
                return Compiled(failure.status, failure.message, shared_bytes=shared)
            # Only the compiler's verdict holds on a real card. The rest may come from having no values here.
            return Compiled(failure.status if failure.status == "compile_error" else UNKNOWN, failure.message)
        if not driver.launched:
            return Compiled(UNKNOWN, "it launched no Triton kernel")
        for launched in driver.launched:
            if launched.binary.nvidia and any(n > most for n, most in zip(launched.grid, _MAX_GRID, strict=True)):
                return Compiled("out_of_resources", f"its grid {launched.grid} is past the limit of {_MAX_GRID}")
        if not inspect:
            return Compiled("ok")
        return Compiled("ok", "", *joint_usage([launched.binary for launched in driver.launched]))

    def probe(self, arch: str) -> None:
        from fusetune.measure.probe import launch_probe

        standin.activate(arch)
        launch_probe(torch.device("meta"))
