"""One problem in memory: its inputs, their copies and the reference's outputs, kept from one trial to the next."""

import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fusetune.measure import heap
from fusetune.measure.check.audit import Agreed
from fusetune.measure.check.expected import Expected, identical, outputs_of
from fusetune.measure.check.memory import copies_for
from fusetune.measure.check.tensors import Args, Copy, map_tensors, storages, tensors_in, total_bytes
from fusetune.measure.check.watch import Allocations, GuardedAllocations
from fusetune.measure.failures import Failure, classify
from fusetune_core.types import TORCH, Config, Problem
from fusetune_kernels._torch_compat import not_compiling
from fusetune_kernels.kernel import Kernel, Launch

_QUICK = 0.002  # seconds; a call this short gets more chances to differ from itself


@dataclass(frozen=True)
class Checked:
    """A config that gave the right outputs."""

    launch: Launch
    repeatable: bool
    workspace_bytes: int
    seconds: float  # a rough time for one call


class Workload:
    def __init__(
        self,
        kernel: Kernel,
        problem: Problem,
        device: torch.device,
        cache_bytes: int,
        synchronize: Callable[[], None],
        agreed: Agreed | None = None,
    ) -> None:
        self.kernel, self.problem, self.synchronize = kernel, problem, synchronize
        torch.manual_seed(0)
        self._original: Args = tuple(kernel.make_inputs(problem, device))
        started = time.perf_counter()
        self.expected = agreed or Expected(kernel, problem, self._original)
        synchronize()
        self.reference_seconds = time.perf_counter() - started
        self._count = copies_for(total_bytes(self._original), cache_bytes, self.expected.total_bytes)
        self.output_copies = copies_for(self.expected.total_bytes, cache_bytes)
        self._make_copies()

    def _make_copies(self) -> None:
        """New copies, of which the first lies between guard bands and is the one that checks use."""
        self.copies: list[Copy] = []
        self.turns = itertools.cycle(self.copies)  # lets go of the old ones first
        self.copies += (Copy(self._original, self.kernel.mutates, guarded=not n) for n in range(self._count))

    def repair(self) -> None:
        """Undoes what a failed config may have done to the inputs."""
        try:
            self.require_intact()
        except Failure:
            self._make_copies()
        if self.kernel.mutates:
            for copy in self.copies:
                copy.refresh()

    def outputs(self, result: Any, copy: Copy) -> list[Any]:
        return outputs_of(result, tensors_in([copy.args[position] for position in self.kernel.mutates]))

    def check(self, config: Config, announce: Callable[[], None]) -> Checked:
        """Raises unless the config is right, stays in bounds, leaves its inputs alone and repeats its bits."""
        copy, ours = self.copies[0], config.implementation != TORCH
        announce()
        try:
            launch = watched = self.kernel.prepare(self.problem, config, *copy.args)
            if self.kernel.built_in and config.implementation == "numba":  # its allocator bypasses the dispatcher
                with Allocations():
                    watched = self.kernel.prepare(self.problem, config, *copy.args)
        except Exception as error:
            raise classify(error, "compile_error") from error
        first, workspace, poisoned = self._guarded_call(watched)

        def again() -> tuple[list[Any], float]:
            announce()
            with heap.poisoned() if ours and not poisoned else contextlib.nullcontext():
                self.synchronize()
                started = time.perf_counter()
                result = launch(*copy.args)
                self.synchronize()
                seconds = time.perf_counter() - started
            return self._detach(result), seconds

        second, seconds = again()
        # Some operators take another path while they are watched, so the watched call alone proves no difference.
        repeatable = identical(first, second)
        del first
        if not repeatable:
            self._require_right(second)
        repeatable, repeats = True, 3 if seconds < _QUICK else 0 if repeatable else 1
        for _ in range(repeats):
            later, took = again()
            seconds = min(seconds, took)
            if not identical(second, later):
                self._require_right(later)
                repeatable = False
        if not repeatable and ours and self.kernel.repeatable:
            raise Failure("unrepeatable", "two calls on the same inputs gave different bits")
        return Checked(launch, repeatable, workspace, seconds)

    def _guarded_call(self, launch: Launch) -> tuple[list[Any], int, bool]:
        """The outputs, the workspace's bytes, and whether every new output started as NaN."""
        copy = self.copies[0]
        self.synchronize()
        with not_compiling(), GuardedAllocations() as seen:
            result = launch(*copy.args)
        self.synchronize()
        if where := seen.breach():
            raise Failure("wrong", f"it wrote out of bounds, {where} of a tensor that it allocated", fatal=True)
        self.require_intact()
        given = storages(copy.args)
        new = {key: tensor for key, tensor in storages(result).items() if key not in given}
        outputs = self._detach(result)
        self._require_right(outputs)
        return outputs, max(seen.peak - total_bytes(list(new.values())), 0), new.keys() <= seen.guards.keys()

    def _detach(self, result: Any) -> list[Any]:
        """Outputs that outlast the refreshing of arguments that were updated in place."""
        copy = self.copies[0]
        outputs = self.outputs(result, copy)
        if self.kernel.mutates:
            outputs = map_tensors(torch.Tensor.clone, outputs)
            copy.refresh()
        return outputs

    def _require_right(self, outputs: list[Any]) -> None:
        if why := self.expected.objection(outputs):
            raise Failure("wrong", why)

    def require_intact(self) -> None:
        copy = self.copies[0]
        for position, guard in copy.guards:
            if where := guard.breach():
                raise Failure("wrong", f"it wrote out of bounds, {where} of argument {position}", fatal=True)
        if (changed := copy.changed()) is not None:
            raise Failure("wrong", f"it changed argument {changed}, which is not listed in the kernel's `mutates`")
