"""A sweep's settings, progress callbacks and results."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, Self

from fusetune.plan import Job
from fusetune.stats.verdict import Decision
from fusetune_core.records import Study
from fusetune_core.types import Device, Problem

DEFAULT_TRIALS = 30

State = Literal["tuned", "partial", "unreached", "skipped", "failed"]


@dataclass(frozen=True)
class Settings:
    """`trials` counts the configs searched for each problem, and overrides a job's own number."""

    trials: int | None = None
    strategy: str = "model"
    seed: int = 0
    deadline: float = math.inf  # by time.monotonic()
    command: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)

    def trials_for(self, job: Job) -> float:
        return self.trials or job.trials or (math.inf if self.strategy == "exhaustive" else DEFAULT_TRIALS)


@dataclass(frozen=True)
class Outcome:
    """Where one problem stands on one model of device.

    tuned: its search is complete. partial: it has a winner, but the search was cut short. unreached: it has no winner
    yet. skipped: it does not fit the device. failed: it cannot be set up, or no config works.
    """

    problem: Problem
    device: Device | None  # None if the budget ended before any device was ready
    state: State = "unreached"
    reason: str = ""
    study: Study | None = None
    decision: Decision | None = None
    measured: int = 0  # trials taken by this sweep, those of rounds included
    failures: dict[str, int] = field(default_factory=dict)  # configs that do not work, by status
    noise: str = ""  # why the round that decides cannot be trusted; empty if it was quiet
    autotune_seconds: float | None = None  # what Triton's own timing takes to pick a config, for a library's kernel

    @property
    def bytes_per_s(self) -> float | None:
        return self.study.bytes / self.decision.time.value if self.study and self.decision else None

    def to_json(self) -> dict[str, Any]:
        return {
            "problem": self.problem.to_json(),
            "device": self.device.to_json() if self.device else None,
            "state": self.state,
            "reason": self.reason,
            "decision": self.decision.to_json() if self.decision else None,
            "bytes_per_s": self.bytes_per_s,
            "measured": self.measured,
            "failures": self.failures,
            "noise": self.noise,
            "autotune_seconds": self.autotune_seconds,
        }


@dataclass(frozen=True)
class Report:
    """`error` is what ended the sweep early, if anything but the budget or an interruption did."""

    outcomes: list[Outcome]
    interrupted: bool = False
    error: Exception | None = None
    warning: str = ""  # what the watcher was told of the first noisy round

    @property
    def measured(self) -> int:
        return sum(outcome.measured for outcome in self.outcomes)

    def having(self, *states: State) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.state in states]

    def in_order_of(self, jobs: Sequence[Job]) -> Self:
        places = {job.problem: place for place, job in enumerate(jobs)}
        return replace(self, outcomes=sorted(self.outcomes, key=lambda outcome: places[outcome.problem]))

    def to_json(self) -> dict[str, Any]:
        problems = [outcome.to_json() for outcome in self.outcomes]
        return {"format": 1, "measured": self.measured, "interrupted": self.interrupted, "problems": problems}


class Watcher(Protocol):
    """Progress callbacks, called from the devices' threads."""

    def note(self, text: str) -> None:
        """Something that the user should read."""

    def began(self, total: int) -> None:
        """The devices are ready, and have `total` problems between them."""

    def trying(self, study: Study, done: int, trials: float) -> None:
        """A trial is starting, with `done` of the problem's `trials` behind it."""

    def updated(self, outcome: Outcome, settled: int, total: int) -> None:
        """A task has ended. `settled` of the sweep's `total` problems need no more work."""


class Silent(Watcher):
    """Ignores it all."""

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    note = began = trying = updated = _ignore
