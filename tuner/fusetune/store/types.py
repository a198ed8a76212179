"""The types that the store accepts and returns, besides the records of `fusetune_core`."""

import hashlib
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import Annotated, Any, Generic, NamedTuple, Self, TypeVar

from fusetune.stats.verdict import Decision
from fusetune_core.errors import InputError
from fusetune_core.fields import Limits, Name, Record, Timestamp
from fusetune_core.records import IMPLAUSIBLE, MISDATED, PRUNED, Comparison, Round, Run, Study, Trial
from fusetune_core.table import Ban
from fusetune_core.types import Config, Device, Environment, Problem

T = TypeVar("T")

MAX_PAGE = 1000
SILENT_SECONDS = 600  # an unfinished run that has stored nothing for this long is taken to be dead
ENDINGS = ("finished", "interrupted", "out of budget", "failed")
RUN_STATES = ("running", *ENDINGS, "lost")


def digest(text: str, length: int = 24) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def study_id(study: Study | str) -> str:
    """The same in every database, as are the ids of devices and environments."""
    return study if isinstance(study, str) else digest(study.problem.key + study.device.key + study.environment.key)


@lru_cache(1024)
def short_id(key: str) -> str:
    """The id of a device or an environment, from its `key`."""
    return digest(key, 12)


def check_text(what: str, text: str, limit: int, *, required: bool = True) -> str:
    if required and not text.strip():
        raise InputError(f"{what} must not be empty")
    if len(text) > limit:
        raise InputError(f"{what} is longer than the limit of {limit:,} characters")
    return text.strip()


def check_page(offset: int, limit: int) -> None:
    if not (0 <= offset < 2**31 and 1 <= limit <= MAX_PAGE):
        raise InputError(f"a page has an offset from 0 to 2**31 - 1, and a limit from 1 to {MAX_PAGE}")


@dataclass(frozen=True)
class Page(Generic[T]):
    items: Sequence[T]
    total: int
    offset: int
    limit: int

    @classmethod
    def of(cls, items: Sequence[T], offset: int = 0, limit: int = 100) -> Self:
        check_page(offset, limit)
        return cls(items[offset : offset + limit], len(items), offset, limit)


class Progress(NamedTuple):
    """How far a run has come, in problems. Of two reports, the later one holds."""

    reported: Timestamp = 0.0
    planned: int = 0
    done: int = 0
    finished: bool = False


@dataclass(frozen=True)
class Findings:
    """Some of one study's results. `seen` is the start of the newest run that asked for the study."""

    study: Study
    trials: Sequence[Trial] = ()
    rounds: Sequence[Round] = ()
    seen: float = 0.0


@dataclass(frozen=True)
class Build(Record):
    """What compiling a config for an architecture showed. It needs no device, so it belongs to no run or study."""

    problem: Problem
    arch: Name
    environment: Environment
    config: Config
    status: Annotated[str, Limits(choices=("ok", "compile_error", "out_of_resources"))]
    message: str = ""
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    load_bits: int | None = None
    store_bits: int | None = None

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        nested = {
            each.name: load(data[each.name]) for each in fields(cls) if (load := getattr(each.type, "from_json", None))
        }
        return cls(**{**data, **nested})


@dataclass(frozen=True)
class Batch:
    """Records on their way into a database. Every trial's run is in the batch, or is already stored."""

    runs: Sequence[Run] = ()
    findings: Sequence[Findings] = ()
    progress: Mapping[str, Progress] = field(default_factory=dict)  # by run id
    builds: Sequence[Build] = ()
    comparisons: Sequence[Comparison] = ()
    endings: Mapping[str, str] = field(default_factory=dict)  # by run id: one of ENDINGS
    misdated: Collection[str] = ()  # the runs and rounds that were dated in the future when the sender got them

    @property
    def trial_count(self) -> int:
        tuned = sum(len(each.trials) + sum(len(round_.trials) for round_ in each.rounds) for each in self.findings)
        return tuned + sum(len(each.trials) for each in self.comparisons)


class Added(NamedTuple):
    """How many of a batch's records were new, and how many of its trials were already stored."""

    runs: int = 0
    studies: int = 0
    trials: int = 0
    rounds: int = 0
    duplicates: int = 0
    builds: int = 0


@dataclass(frozen=True)
class Retraction(Record):
    run_id: str
    reason: str
    who: str
    created: float
    id: str
    undone_by: str | None = None
    undone: float | None = None


def run_state(progress: Progress, ending: str, active: float) -> str:
    """One of RUN_STATES. A node of the first release says only that its run is over, and not how it ended."""
    if ending:
        return ending
    if progress.finished:
        return "finished" if progress.done >= progress.planned else "interrupted"
    return "running" if abs(time.time() - active) < SILENT_SECONDS else "lost"


@dataclass(frozen=True)
class RunRow:
    run: Run
    progress: Progress
    trials: int
    active: float  # when it last stored anything
    ending: str = ""
    misdated: bool = False
    retractions: Sequence[Retraction] = ()  # oldest first, those that were undone too

    @property
    def status(self) -> str:
        """One of RUN_STATES."""
        return run_state(self.progress, self.ending, self.active)

    @property
    def state(self) -> str:
        """The status, with the released name `stopped` for a lost run."""
        return "stopped" if self.status == "lost" else self.status

    @property
    def retraction(self) -> Retraction | None:
        """The one in force."""
        return next((each for each in self.retractions if each.undone is None), None)

    def to_json(self) -> dict[str, Any]:
        return {
            **self.run.to_json(),
            "planned": self.progress.planned,
            "done": self.progress.done,
            "state": self.state,
            "status": self.status,
            "trials": self.trials,
            "active": self.active,
            "misdated": self.misdated,
            "retracted": self.retraction.to_json() if self.retraction else None,
            "retractions": [each.to_json() for each in self.retractions],
        }


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class StudyRow:
    """A study with its summary."""

    id: str
    study: Study
    kernel: str  # the study's, kept here because a pass over every row costs most in following references
    device_id: str
    environment_id: str
    decision: Decision | None
    statuses: Mapping[str, int]  # how many trials have each status, those in rounds included
    updated: float
    seen: float
    revision: int
    stale: str = ""  # the cause, if the kernel has newer results on this device
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of the kernel's options, in any of its studies
    round_id: str | None = None  # the round that decides

    def value(self, axis: str) -> Any:
        """The problem's value on an axis. An option that it omits has its default, and an unknown axis has None."""
        value = self.study.problem.axes.get(axis)
        return self.defaults.get(axis) if value is None else value

    @property
    def point(self) -> dict[str, Any]:
        """The problem's value on every axis, the options that it omits included."""
        axes = self.study.problem.axes
        return {**axes, **{name: value for name, value in self.defaults.items() if name not in axes}}

    @property
    def noise(self) -> str:
        return self.decision.noise if self.decision else ""

    @property
    def trials(self) -> int:
        return sum(self.statuses.values())

    @property
    def failures(self) -> int:
        return self.trials - self.statuses.get("ok", 0)

    @property
    def bytes_per_s(self) -> float | None:
        return self.study.bytes / self.decision.time.value if self.decision else None

    @property
    def flops_per_s(self) -> float | None:
        return self.study.flops / self.decision.time.value if self.decision else None

    def to_json(self) -> dict[str, Any]:
        study = self.study
        return {
            "id": self.id,
            "problem": study.problem.to_json(),
            "device": study.device.to_json(),
            "device_id": self.device_id,
            "environment": study.environment.to_json(),
            "environment_id": self.environment_id,
            "default": study.default.to_json(),
            "bytes": study.bytes,
            "flops": study.flops,
            "decision": self.decision.to_json() if self.decision else None,
            "bytes_per_s": self.bytes_per_s,
            "statuses": dict(self.statuses),
            "updated": self.updated,
            "stale": self.stale,
        }


class TrialRow(NamedTuple):
    trial: Trial
    study_id: str
    round_id: str | None
    median: float | None
    noise: str = ""  # the cause, if the trial or its round was noisy

    def to_json(self) -> dict[str, Any]:
        place = {"study_id": self.study_id, "round_id": self.round_id, "median": self.median}
        return {**self.trial.to_json(), **place, "noisy": bool(self.noise)}

    @property
    def flag(self) -> str:
        """What a reader of this trial's figures must know besides noise, or nothing."""
        notes = self.trial.notes
        if IMPLAUSIBLE in notes:
            return f"It cannot win: {notes[IMPLAUSIBLE]}."
        if MISDATED in notes:
            return "It was dated in the future when it arrived, so its round counts as older than the others."
        return f"Only the median of its {notes[PRUNED]} samples is kept." if PRUNED in notes else ""


@dataclass(frozen=True)
class Rule(Record):
    """A pin or a ban. A ban with no problem or no device holds for all of them."""

    id: int
    kind: str
    kernel: str
    config: Config
    problem: Problem | None
    device: Device | None
    reason: str
    who: str
    created: float
    lifted_by: str | None = None
    lifted: float | None = None

    @property
    def ban(self) -> Ban:
        return Ban(self.kernel, self.config, self.problem, self.device)

    def covers(self, problem: Problem, device: Device) -> bool:
        return self.kernel == problem.kernel and self.problem in (None, problem) and self.device in (None, device)


@dataclass(frozen=True)
class Release(Record):
    """A published table. `restores` is the number of the release that a rollback brought back."""

    number: int
    name: str | None
    sha256: str
    entries: int
    note: str
    who: str
    created: float
    restores: int | None = None


@dataclass(frozen=True)
class Token:
    hash: str
    name: str
    role: str
    created: float
    revoked: float | None = None
