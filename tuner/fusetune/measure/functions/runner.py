"""Runs in the worker process: checks and times a benchmark's functions at one point."""

import itertools
import linecache
import os
from collections.abc import Callable
from typing import Any

import torch

from fusetune.measure.check.workload import Workload
from fusetune.measure.failures import ProblemError, explain
from fusetune.measure.functions.client import INSIDE, YARDSTICK, FunctionRequest, Functions
from fusetune.measure.functions.gradients import Backward
from fusetune.measure.functions.workload import FunctionWorkload
from fusetune.measure.worker.messages import MeasureRequest
from fusetune.measure.worker.runner import Runner, _Candidate
from fusetune.stats import stopping
from fusetune_core.records import PEAK_BYTES, UNCHECKED, Trial
from fusetune_core.table import Table
from fusetune_core.types import Config
from fusetune_kernels._torch_compat import dynamo_loaded, keep_compiled_graphs, profiled_allocations
from fusetune_kernels.runtime import tables

_COMPILING = 10  # times the timeout, for torch.compile


class FunctionRunner(Runner):
    def compare(self, request: FunctionRequest) -> list[Trial]:
        def compiling(config: Config) -> None:
            self._progress.announce(request.configs.index(config), _COMPILING * self._timeout)

        self._unload()
        _adopt_callers_state(request.functions)
        if request.problem.pass_ == "backward":
            keep_compiled_graphs()
        try:
            workload = FunctionWorkload(request, self._hardware, compiling)
        except Exception as error:
            if not self._hardware.healthy():
                raise
            raise ProblemError(f"making the inputs failed: {explain(error)}") from None
        return self._time(workload, request, stopping.comparison_done, stopping.ROUND_RETAKES)

    def _prepare(self, candidates: list[_Candidate], workload: Workload, request: MeasureRequest) -> None:
        super()._prepare(candidates, workload, request)
        ready = [each for each in candidates if each.checked and each.config != YARDSTICK]
        mixed = len({each.timer.notes["timer"] for each in ready if each.timer}) > 1
        for each in ready:
            with self._blaming(each, workload) as announce:
                assert each.checked is not None and each.timer is not None
                for copy in workload.copies if isinstance(each.checked.launch, Backward) else ():
                    announce()
                    each.checked.launch(*copy.args)  # builds its graph
                if mixed:  # a graph leaves out the host's time, which would flatter the candidates that allow one
                    each.timer = self._hardware.timer(workload, each.checked, False)
                each.timer.notes[PEAK_BYTES] = self._peak_bytes(each.checked.launch, workload)
                if isinstance(workload, FunctionWorkload) and each.config in workload.unchecked:
                    each.timer.notes[UNCHECKED] = workload.unchecked[each.config]

    def _wants_graph(self, candidate: _Candidate, workload: Workload, request: MeasureRequest) -> bool:
        """Proving a graph overwrites a call's results, and those of a backward pass hold what it has saved."""
        barred = isinstance(workload, FunctionWorkload) and (workload.backward or candidate.config == YARDSTICK)
        return not barred and super()._wants_graph(candidate, workload, request)

    def _sample_warm(self, candidates: list[_Candidate], workload: Workload, request: MeasureRequest) -> None:
        """A benchmark is cold or warm, as its author asks."""

    def _peak_bytes(self, launch: Callable[..., Any], workload: Workload) -> int:
        """What PyTorch's allocator held at most during one call, beyond what it held before."""
        copy, device = workload.copies[0], self._hardware.device
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
            launch(*copy.args)
            peak = torch.cuda.max_memory_allocated(device) - before
        else:
            peak = max(itertools.accumulate(profiled_allocations(lambda: launch(*copy.args)), initial=0))
        copy.refresh()
        return peak


def _adopt_callers_state(functions: Functions) -> None:
    os.environ[INSIDE] = "1"
    linecache.cache.update({name: (0, None, lines, name) for name, lines in functions.sources.items()})
    table = None if functions.table is None else Table.loads(functions.table)
    tables.install(table, entries_from=functions.entries_from)
    torch.set_float32_matmul_precision(functions.matmul_precision)
    torch.set_grad_enabled(functions.grad_enabled)
    if dynamo_loaded():  # after a few shapes it would give up, and run eagerly
        torch.compiler.reset()
