"""What a sweep would cost, worked out without measuring. Memory is close; the time is a rough guide."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusetune.measure import Worker, has_device, memory_needed, visible_devices
from fusetune.plan import Job
from fusetune.sweep.outcomes import Settings
from fusetune_core.types import TORCH, Device, Problem
from fusetune_kernels.kernel import Kernel
from fusetune_kernels.registry import find_kernel
from fusetune_kernels.runtime.devices import describe_device

_TRACED = 200  # problems whose memory is traced one by one; the rest are scaled from a larger one like them
_COUNTABLE = 10_000  # the largest grid whose valid configs are counted

# Assumptions, for one core or SM.
_BYTES_PER_S, _FLOPS_PER_S = 8e9, 5e10
_START_S, _COMPILE_S = 6.0, 6.0  # compiling is counted once for each kernel, pass and dtype
_TRIAL_S, _TRIAL_CALLS = 0.1, 12
_ROUND_S, _ROUND_CALLS = 1.5, 300  # the reference and PyTorch's candidates are several times slower than the limit


@dataclass(frozen=True)
class Cost:
    problem: Problem
    trials: int
    memory: int
    seconds: float


@dataclass(frozen=True)
class Forecast:
    device: Device
    devices: int
    costs: list[Cost]

    @property
    def seconds(self) -> float:
        variants = {(cost.problem.kernel, cost.problem.pass_, cost.problem.dtype) for cost in self.costs}
        busy = max(min(self.devices, len(self.costs)), 1)
        return _START_S + _COMPILE_S * len(variants) + sum(cost.seconds for cost in self.costs) / busy

    @property
    def memory(self) -> int:
        return max((cost.memory for cost in self.costs), default=0)


def forecast(jobs: Sequence[Job], settings: Settings, devices: Sequence[str] = ()) -> Forecast:
    """For an empty database, on those of `devices` that this machine has, or else on its own."""
    names = [name for name in (Worker(each).name for each in devices) if has_device(name)] or visible_devices()
    device = describe_device(torch.device(names[0]))
    kernels = {reference: find_kernel(reference) for reference in {job.reference for job in jobs}}
    moved = {job: max(kernels[job.reference].bytes(job.problem), 1) for job in jobs}
    ratios: dict[object, float] = {}
    costs = {}
    for rank, job in enumerate(sorted(jobs, key=moved.__getitem__, reverse=True)):
        kernel, problem = kernels[job.reference], job.problem
        like = problem.kernel, problem.pass_, problem.dtype
        if rank < _TRACED or like not in ratios:
            ratios[like] = memory_needed(kernel, problem) / moved[job]
        trials = _trials(kernel, problem, device, settings.trials_for(job))
        call = max(moved[job] / _BYTES_PER_S, kernel.flops(problem) / _FLOPS_PER_S) / device.units
        seconds = trials * (_TRIAL_S + _TRIAL_CALLS * call) + _ROUND_S + _ROUND_CALLS * call
        costs[job] = Cost(problem, trials, round(ratios[like] * moved[job]), seconds)
    return Forecast(device, len(names), [costs[job] for job in jobs])


def _trials(kernel: Kernel, problem: Problem, device: Device, allowed: float) -> int:
    spaces = kernel.spaces(problem, device)
    searched = [space for name, space in spaces.items() if name != TORCH] or list(spaces.values())
    grid = sum(space.grid_size for space in searched)
    if grid <= allowed and grid <= _COUNTABLE:
        return sum(1 for _ in itertools.chain(*searched))
    return int(min(grid, allowed))
