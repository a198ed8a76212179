"""The caller's side: what a comparison of functions sends to its worker, and what comes back."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass, field

from fusetune.measure.worker.client import Worker
from fusetune.measure.worker.messages import MeasureRequest
from fusetune_core.records import Run, Trial
from fusetune_core.types import Config, Device, Problem

YARDSTICK = Config.of("yardstick", {"hidden": True})  # no candidate has parameters
INSIDE = "FUSETUNE_IN_BENCHMARK"  # set in the worker's environment


@dataclass(frozen=True)
class Candidate:
    """`function` and `check` are pickles, and each is loaded under its own candidate's blame."""

    function: bytes
    check: bytes
    compiled: bool = False


@dataclass(frozen=True)
class Functions:
    """A benchmark's candidates, with the state of the caller that they depend on."""

    candidates: Mapping[str, Candidate] = field(default_factory=dict)
    warm: bool = False
    table: str | None = None
    matmul_precision: str = "highest"
    grad_enabled: bool = True
    sources: Mapping[str, list[str]] = field(default_factory=dict)  # of code that is in no file, for Triton to read
    entries_from: Device | None = None


@dataclass(frozen=True)
class FunctionRequest(MeasureRequest):
    functions: Functions = field(default_factory=Functions)
    inputs: bytes = b""  # the pickle of a function from a torch device to the arguments


class FunctionWorker(Worker):
    """Its trials also note their peak memory, those of a kernel's round included."""

    _RUNNER = "fusetune.measure.functions.runner:FunctionRunner"

    def run_without_peaks(self, command: str) -> Run:
        this = self._identity
        return Run(this.device, socket.gethostname(), command, this.driver, this.uuid)

    def compare(
        self, functions: Functions, inputs: bytes, problem: Problem, run_id: str
    ) -> tuple[list[Trial], tuple[float, ...]]:
        """A trial for each candidate, and the yardstick's samples."""
        configs = (*map(Config, functions.candidates), YARDSTICK)
        request = FunctionRequest("", problem, configs, run_id, None, None, functions=functions, inputs=inputs)
        *trials, yardstick = self._measure("compare", request)
        return trials, yardstick.samples
