"""A benchmark of one kernel: PyTorch's best way, the default config, and the config that a table gives."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fusetune.measure import ProblemError
from fusetune.measure.functions.client import FunctionWorker
from fusetune.microbench.session import NO_INPUTS, Point
from fusetune.plan import Job
from fusetune.store.types import digest
from fusetune_core.lookup import Index
from fusetune_core.records import CODE, Comparison, Trial, new_id
from fusetune_core.table import Table
from fusetune_core.types import Config, Problem
from fusetune_kernels.registry import find_kernel


class KernelBenchmark:
    """The jobs are all of one kernel and one pass."""

    needs_peaks = True
    file: Path | None = None

    def __init__(self, jobs: Sequence[Job], table: Table | None) -> None:
        self._reference, self._table = jobs[0].reference, table
        self._kernel = kernel = find_kernel(self._reference)
        self.name, self._pass = kernel.name, jobs[0].problem.pass_
        usual = {axis.name: axis.default for axis in kernel.axes if axis.name != "pass"}
        self._points = [{k: job.problem.axes.get(k, v) for k, v in {"dtype": "fp32", **usual}.items()} for job in jobs]
        values = {name: list(dict.fromkeys(each[name] for each in self._points)) for name in self._points[0]}
        shown = {axis.name for axis in kernel.axes if axis.role == "size" or axis.name == "dtype"}
        self.axes: dict[str, list[Any]] = {k: v for k, v in values.items() if k in shown or v != [usual.get(k, v[0])]}

    def replace_axes(self, flags: Mapping[str, Sequence[str]]) -> None:
        """Its plan has done that."""

    def points(self) -> list[Point]:
        return self._points

    def measure(self, worker: FunctionWorker, point: Point, run_id: str) -> Comparison:
        kernel, device = self._kernel, worker.device
        problem = kernel.problem_of(point | {"pass": self._pass})
        baselines, default = kernel.baselines(problem, device), kernel.default(problem, device)
        tuned, source = self._tuned(problem, worker)
        configs = [*baselines, default, tuned or default]
        try:
            if why := worker.too_big(self._reference, problem):
                raise ProblemError(why)
            found = {each.config: each for each in worker.round(self._reference, problem, configs, run_id).trials}
        except ProblemError as error:
            found = {c: Trial(run_id, c, "crash", message=str(error), notes={NO_INPUTS: True}) for c in configs}
        best = min(baselines, key=lambda c: statistics.median(found[c].samples or [float("inf")]), default=None)
        code = kernel.environment(device).key

        def named(name: str, config: Config, remark: str = "") -> Trial:
            trial, behind = found[config], torch.__version__ if config is best else code + config.key
            notes = {**trial.notes, CODE: digest(behind, 12), "config": str(config)}
            return replace(trial, config=Config(name), id=new_id(), message=trial.message or remark, notes=notes)

        trials = [named("PyTorch", best)] if best else []
        trials += [named("default", default), named("tuned", tuned or default, source)]
        work: dict[str, Any] = {"bytes": int(kernel.bytes(problem)), "flops": int(kernel.flops(problem))}
        return Comparison(run_id, self.name, point, {"pass": self._pass, "cache": "cold"}, tuple(trials), **work)

    def _tuned(self, problem: Problem, worker: FunctionWorker) -> tuple[Config | None, str]:
        kernel, device = self._kernel, worker.device
        entry = self._table and Index(self._table, device).find(problem, lambda c: kernel.accepts(problem, device, c))
        if not entry:
            return None, "nothing is tuned for it, so this is the default's measurement. `tune run` tunes it"
        if entry.config == kernel.default(problem, device):
            return None, "the default won, so this is the same measurement"
        return entry.config, f"{entry.config}{'' if entry.problem == problem else ', from the nearest shape'}"
