"""The caller's side of an audit: gives the worker one config at a time, so that a crash or a hang costs only that."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fusetune.measure.failures import ProblemError
from fusetune.measure.worker.child import NOBODY
from fusetune.measure.worker.messages import NO_MAJORITY, SKIPPED, UNVERIFIED, AuditRequest, Fault, Vote
from fusetune.measure.worker.process import WorkerLost
from fusetune_core.types import Config, Problem

Call = Callable[..., Any]


@dataclass
class Audited:
    """One recorded launch. `faults` holds None for a config that is right."""

    call: Call
    request: AuditRequest
    listed: list[Config]
    vote: Vote
    faults: dict[Config, Fault | None]

    def fault(self, config: Config) -> Fault | None:
        """A config beyond the library's list is judged by the vote of those in it."""
        if config not in self.faults:
            self.faults[config] = _blaming(self.call, "judge", self.request, config, self.vote)
        return self.faults[config]


class AuditedProblem:
    """What a sweep needs of a problem's audit. The first launch is the one that is timed."""

    def __init__(self, launches: list[Audited]) -> None:
        self._timed, self.vote = launches[0], launches[0].vote
        self._launches = [launch for launch in launches if launch.vote.leader]
        for launch in launches:
            statuses = {fault.status: fault for fault in launch.faults.values() if fault}
            if not launch.vote.leader and (launch is self._timed or statuses.keys() - {SKIPPED, UNVERIFIED}):
                fault = statuses.get(NO_MAJORITY) or statuses.get(UNVERIFIED) or next(iter(statuses.values()))
                raise ProblemError(f"no config passed the audit ({fault.status.replace('_', ' ')}): {fault.message}")

    def fault(self, config: Config) -> Fault | None:
        """With a trial's status. A config must be right on every launch that the library allows it for."""
        for launch in self._launches:
            if (fault := launch.fault(config)) and (fault.status != SKIPPED or launch is self._timed):
                return fault._replace(status="compile_error") if fault.status == SKIPPED else fault
        return None

    @cached_property
    def tritons_choice(self) -> tuple[Config, float]:
        """What Triton's own timing picks among the listed configs that are right, and the seconds that it takes."""
        if not (right := [config for config in self._timed.listed if self.fault(config) is None]):
            raise ProblemError("no config is right on all the launches that were recorded for this problem")
        return _setting_up(self._timed.call, "tritons_choice", self._timed.request, right)


def audit(call: Call, ref: str, problem: Problem) -> list[Audited]:
    """Audits each launch that was recorded for a problem. `call` runs a method of the worker."""
    found = []
    for number, (configs, interpreted) in enumerate(_setting_up(call, "launches", ref, problem)):
        request = AuditRequest(ref, problem, number)
        faults = {config: _blaming(call, "screen", request, config) for config in configs}
        voters = [config for config, fault in faults.items() if fault is None]
        if interpreted and not voters and all(f and f.message.startswith("InterpreterError") for f in faults.values()):
            faults = {c: Fault(SKIPPED, f"the interpreter cannot run it: {f and f.message}") for c, f in faults.items()}
        vote = _setting_up(call, "vote", request, voters) if voters else Vote(None, {}, {})
        found.append(Audited(call, request, configs, vote, faults | vote.faults))
    return found


def _blaming(call: Call, method: str, *args: Any) -> Fault | None:
    try:
        return call(method, *args)
    except WorkerLost as lost:
        if lost.culprit == NOBODY:
            raise ProblemError(f"cannot set up {args[0].problem}: {lost}") from None
        return Fault(lost.failure.status, lost.failure.message)


def _setting_up(call: Call, method: str, *args: Any) -> Any:
    try:
        return call(method, *args)
    except WorkerLost as lost:
        raise ProblemError(f"the audit could not finish: {lost}") from None
