"""Runs in the worker process: holds one recorded launch at a time, and audits configs on it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fusetune.measure.check.audit import Agreed, Audit
from fusetune.measure.check.tensors import Copy
from fusetune.measure.failures import ProblemError, explain
from fusetune.measure.timing.timers import Hardware
from fusetune.measure.worker.child import NOBODY, Progress
from fusetune.measure.worker.messages import AuditRequest, Fault, Vote
from fusetune_core.errors import FusetuneError
from fusetune_core.types import Config, Problem
from fusetune_kernels.external.adopted.naming import LISTED
from fusetune_kernels.external.adopted.recorded import padded


class AuditRunner:
    def __init__(self, progress: Progress, hardware: Hardware, timeout: float, kernel: Callable[[str], Any]) -> None:
        import triton

        from fusetune_kernels.backends.triton.interpreter import repair_if_on

        self._progress, self._hardware, self._timeout, self._kernel = progress, hardware, timeout, kernel
        self._interpreted = bool(triton.knobs.runtime.interpret)
        self._held: tuple[AuditRequest, Audit] | None = None
        repair_if_on()

    def launches(self, ref: str, problem: Problem) -> list[tuple[list[Config], bool]]:
        """Each recorded launch's configs, and whether it is interpreted."""
        if self._hardware.device.type == "cpu" and not self._interpreted:
            raise ProblemError("a library's Triton kernels can be timed only on a GPU. `tune audit` works without one")
        self._hardware.require("triton")
        rows = (padded(list(replay.configs)) for replay in self._kernel(ref).launches[problem])
        return [([Config.of(LISTED, params) for params in each], self._interpreted) for each in rows]

    def screen(self, request: AuditRequest, config: Config) -> Fault | None:
        return self._audit(request).screen(config)

    def vote(self, request: AuditRequest, voters: Sequence[Config]) -> Vote:
        kernel = self._kernel(request.ref)
        exclude, include = map(kernel.chosen, (kernel.choices.exclude, kernel.choices.include))
        return self._audit(request).vote(voters, exclude, include)

    def judge(self, request: AuditRequest, config: Config, vote: Vote) -> Fault | None:
        return self._audit(request).judge(config, vote)

    def tritons_choice(self, request: AuditRequest, configs: Sequence[Config]) -> tuple[Config, float]:
        audit = self._audit(request)
        for config in configs:  # so that none is still to be compiled, whether or not the worker is new
            audit.result(config)
        self._progress.announce(NOBODY)
        return audit.replay.tritons_choice(configs, Copy(audit.before, ()).args)

    def agreed(self, request: AuditRequest, vote: Vote) -> Agreed:
        agreed = Agreed(self._audit(request), vote)
        self._progress.announce(NOBODY)
        return agreed

    def _audit(self, request: AuditRequest) -> Audit:
        if self._held is None or self._held[0] != request:
            self._held, hardware = None, self._hardware
            hardware.release()
            replay = self._kernel(request.ref).launches[request.problem][request.number]
            announce = partial(self._progress.announce, 0, self._timeout)
            try:
                self._held = request, Audit(replay, torch.device(hardware.device), hardware.synchronize, announce)
            except Exception as error:
                why = str(error) if isinstance(error, FusetuneError) else explain(error)
                raise ProblemError(f"cannot repeat the launch: {why}") from None
        return self._held[1]
