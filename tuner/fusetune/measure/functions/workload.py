"""One point of a benchmark in memory. The first candidate stands in for a kernel's reference."""

import pickle
import time
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from fusetune.measure.check.memory import copies_for
from fusetune.measure.check.tensors import Copy, tensors_in, total_bytes
from fusetune.measure.check.workload import Checked, Workload
from fusetune.measure.failures import Failure
from fusetune.measure.functions.baseline import Baseline, NoBaseline, as_tensors
from fusetune.measure.functions.client import YARDSTICK, FunctionRequest
from fusetune.measure.functions.gradients import Backward, backward_of, differentiable
from fusetune.measure.timing.timers import Hardware
from fusetune_core.types import Config
from fusetune_kernels._torch_compat import uncompiled
from fusetune_kernels.kernel import Launch

_MOST_GRAPHS, _GRAPH_SECONDS = 32, 1.0  # for each candidate, and the time that they may take to build


class FunctionWorkload(Workload):
    expected: Any
    kernel: Any

    def __init__(self, request: FunctionRequest, hardware: Hardware, compiling: Callable[[Config], None]) -> None:
        """`compiling` is called before a step that may take much longer than a call."""
        self.problem, self.synchronize = request.problem, hardware.synchronize
        self._functions, self._hardware, self._compiling = request.functions, hardware, compiling
        self.backward = request.problem.pass_ == "backward"
        torch.manual_seed(0)
        made = pickle.loads(request.inputs)(hardware.device)
        self._named = isinstance(made, Mapping)
        args = tuple(made) if isinstance(made, tuple | list) else (dict(made) if self._named else made,)
        self._original = differentiable(args) if self.backward else args
        self.kernel = SimpleNamespace(mutates=(), built_in=False, repeatable=False)
        self.unchecked: dict[Config, str] = {}
        self.reference_seconds = 0.0
        self._adopt(NoBaseline())

    def _adopt(self, baseline: Baseline | NoBaseline) -> None:
        self.expected, self.kernel.mutates = baseline, baseline.mutates
        cache = self._hardware.cache_bytes * (not self._functions.warm and bool(tensors_in(self._original)))
        self._count = copies_for(total_bytes(self._original), cache, baseline.total_bytes)
        self.output_copies = copies_for(baseline.total_bytes, cache)
        if self.backward:
            self._count = min(self._count, _MOST_GRAPHS, 1 + int(_GRAPH_SECONDS / (self.reference_seconds or 1)))
        self._make_copies()

    def outputs(self, result: Any, copy: Copy) -> list[Any]:
        return as_tensors(super().outputs(result, copy))

    def check(self, config: Config, announce: Callable[[], None]) -> Checked:
        if config == YARDSTICK:
            return self._yardstick()
        candidate = self._functions.candidates[config.implementation]
        function, check = pickle.loads(candidate.function), pickle.loads(candidate.check)
        if candidate.compiled:
            function = torch.compile(function, dynamic=False)
        if candidate.compiled or uncompiled(function):
            self._compiling(config)
        if self._named:
            function = partial(_by_name, function)
        once = partial(_both_passes, function) if self.backward else function
        once(*Copy(self._original, ()).args)  # whatever compiles or tunes does so now, and not while it is watched
        first = config.implementation == next(iter(self._functions.candidates))
        if first:
            self._run_first(once, announce)
        elif not check:
            self.unchecked[config] = "`check` leaves it out"
        elif isinstance(self.expected, NoBaseline) or (check is True and self.expected.unchecked):
            self.unchecked[config] = self.expected.unchecked
        launch = Backward(function, self._original) if self.backward else function
        if self.backward:
            launch(*self.copies[0].args)
        self.kernel.prepare = lambda *_: launch
        self.expected.check = False if first or isinstance(self.expected, NoBaseline) else check
        try:
            return super().check(config, announce)
        finally:
            self.expected.check = True

    def _run_first(self, once: Launch, announce: Callable[[], None]) -> None:
        def timed(*args: Any) -> Any:
            announce()
            started = time.perf_counter()
            result = once(*args)
            self.synchronize()
            self.reference_seconds = self.reference_seconds or time.perf_counter() - started
            return result

        self._adopt(Baseline(timed, self.problem, self._original))

    def _guarded_call(self, launch: Launch) -> tuple[list[Any], int, bool]:
        """Some calls cannot be watched, such as those of higher-order operators or with sparse results."""
        try:
            return super()._guarded_call(launch)
        except Failure:
            raise
        except Exception:
            self.copies[0].refresh()
            result = launch(*self.copies[0].args)
        self.require_intact()
        self._require_right(outputs := self._detach(result))
        return outputs, 0, False

    def require_intact(self) -> None:
        try:
            super().require_intact()
        except Failure as failure:
            why = failure.message.replace("is not listed in the kernel's `mutates`", "the first candidate leaves alone")
            raise Failure(failure.status, why, failure.fatal) from None

    def _yardstick(self) -> Checked:
        """Arithmetic on too little memory to push a candidate's inputs out of the caches."""
        a, out = (torch.ones(128, 128, device=self._hardware.device) for _ in range(2))
        return Checked(lambda *_: torch.mm(a, a, out=out), True, 0, 1e-4)


def _by_name(function: Launch, arguments: dict[str, Any]) -> Any:
    return function(**arguments)


def _both_passes(function: Launch, *args: Any) -> Any:
    return backward_of(function, args)()
