"""What a sweep produces. Records get their ids on the node that made them and never change, so databases merge."""

import math
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

from fusetune_core.axes import Axis
from fusetune_core.fields import Id, Limits, Name, Rate, Record, Seconds, Timestamp
from fusetune_core.types import Config, Device, Environment, Problem, Scalar, canonical

STATUSES = ("ok", "wrong", "unrepeatable", "compile_error", "out_of_resources", "timeout", "crash")
NOISY = "noisy"  # the note, holding the cause, on a trial that was timed while other work took its cores
AUTOTUNE_SECONDS = "autotune_seconds"  # the note on the trial of the config that Triton picks: how long picking took
WARM = "warm_us"  # the note on a round's trial: its time with a producer before it and a consumer after, in µs
FOLLOWS = "follows"  # the note on a round's first trial: the ids of rounds that were stored before it began
PRUNED = "pruned"  # the note on a trial that keeps only its median: how many samples it had
# Notes that a database adds as it reads. They are never stored or sent.
IMPLAUSIBLE = "implausible"  # why the device cannot have been that fast
MISDATED = "misdated"  # on a round's trials: it was dated in the future when it arrived
# Notes on a benchmark's trials.
CODE = "code"  # a hash of the candidate's source, or nothing if it could not be read
PEAK_BYTES = "peak_bytes"  # the most that one call had allocated, its outputs included
UNCHECKED = "unchecked"  # why its results were not compared with the first candidate's


def new_id() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True)
class Run(Record):
    """One invocation on one device of one host. The driver and the device's UUID are recorded, and are never keys."""

    device: Device
    host: str
    command: str = ""
    driver: str = ""
    device_uuid: str = ""
    peak_bytes_per_s: Rate | None = None  # a measured copy, reads and writes counted
    # A measured matrix product, by dtype.
    peak_flops: Annotated[Mapping[str, Rate], Limits(max_length=100)] = field(default_factory=dict)
    id: Id = field(default_factory=new_id)
    started: Timestamp = field(default_factory=time.time)
    user: str = ""
    labels: Annotated[Mapping[str, str], Limits(max_length=100)] = field(default_factory=dict)


@dataclass(frozen=True)
class Study(Record):
    """One problem on one device in one environment, with all that a reader without torch must know of its kernel."""

    problem: Problem
    device: Device
    environment: Environment
    axes: Annotated[tuple[Axis, ...], Limits(max_length=100)]
    spaces: Mapping[str, Mapping[str, Sequence[Scalar]]]  # implementation, then parameter, then its values
    default: Config
    bytes: int
    flops: int


@dataclass(frozen=True)
class Trial(Record):
    """One measurement of a config. `samples` are seconds a call; only an `ok` trial has them."""

    run_id: Id
    config: Config
    status: Annotated[str, Limits(choices=STATUSES)]
    samples: Annotated[tuple[Seconds, ...], Limits(max_length=100_000)] = ()
    message: str = ""
    repeatable: bool | None = None  # whether two runs agreed bit for bit; None if it never ran twice
    workspace_bytes: int | None = None  # peak memory beyond the outputs
    # Such as dropped samples or power capping.
    notes: Annotated[Mapping[str, Scalar], Limits(max_length=100)] = field(default_factory=dict)
    id: Id = field(default_factory=new_id)
    created: Timestamp = field(default_factory=time.time)

    def __post_init__(self) -> None:
        if self.status not in STATUSES:
            raise ValueError(f"a trial's status is one of {', '.join(STATUSES)}, not {self.status!r:.50}")
        if (self.status == "ok") != bool(self.samples):
            raise ValueError("an ok trial has samples, and a failed one has none")
        if not all(0 < sample < math.inf for sample in self.samples):
            raise ValueError("samples are positive, finite times")


@dataclass(frozen=True)
class Round(Record):
    """Trials that were interleaved: the i-th samples of all its `ok` trials were taken together, in shuffled order."""

    run_id: Id
    trials: Annotated[tuple[Trial, ...], Limits(min_length=1, max_length=256)]
    incumbent: Config | None = None  # the winner that the node knew when the round began
    id: Id = field(default_factory=new_id)
    created: Timestamp = field(default_factory=time.time)

    def __post_init__(self) -> None:
        if len({len(trial.samples) for trial in self.trials if trial.samples}) > 1:
            raise ValueError("the ok trials of a round have equally many samples")
        if len({trial.config for trial in self.trials}) != len(self.trials):
            raise ValueError("a round holds each config once")

    @property
    def tritons_choice(self) -> Trial | None:
        """For a library's kernel, the trial that stands for the default."""
        return next((trial for trial in self.trials if AUTOTUNE_SECONDS in trial.notes), None)

    @property
    def noise(self) -> str:
        """Why this round's times cannot be trusted, or nothing for a quiet round."""
        return _noise(self.trials)

    @property
    def pruned(self) -> bool:
        return any(PRUNED in trial.notes for trial in self.trials)


@dataclass(frozen=True)
class Commit(Record):
    """The state of the user's code. Outside a git repository, `sha` is empty."""

    sha: Annotated[str, Limits(pattern=r"^[0-9a-f]{0,64}$")] = ""
    branch: str = ""
    dirty: bool = False
    time: Timestamp = 0.0


@dataclass(frozen=True)
class Comparison(Record):
    """A benchmark's candidates at one point, interleaved as in a round. A trial's implementation names its candidate.

    The first trial is the one that the others were checked against. `yardstick` holds the times of a fixed piece of
    work that took its turns with them, which shows how fast the machine was.
    """

    run_id: Id
    benchmark: Name
    point: Annotated[Mapping[str, Scalar], Limits(max_length=100)]  # in the order of the axes, dtype among them
    options: Annotated[Mapping[str, Scalar], Limits(max_length=100)]  # the pass and the cache's state
    trials: Annotated[tuple[Trial, ...], Limits(min_length=1, max_length=256)]
    commit: Commit = field(default_factory=Commit)
    yardstick: Annotated[tuple[Seconds, ...], Limits(max_length=100_000)] = ()
    bytes: int | None = None
    flops: int | None = None
    id: Id = field(default_factory=new_id)
    created: Timestamp = field(default_factory=time.time)

    def __post_init__(self) -> None:
        if len({len(each) for each in (self.yardstick, *(trial.samples for trial in self.trials)) if each}) > 1:
            raise ValueError("the ok trials of a comparison, and its yardstick, have equally many samples")
        if len(self.candidates) != len(self.trials):
            raise ValueError("a comparison holds each candidate once")

    @property
    def candidates(self) -> dict[str, Trial]:
        return {trial.config.implementation: trial for trial in self.trials}

    @property
    def key(self) -> str:
        """The same for each measurement of this point of this benchmark."""
        return canonical([self.benchmark, dict(self.point), dict(self.options)])

    @property
    def noise(self) -> str:
        return _noise(self.trials)


def _noise(trials: Sequence[Trial]) -> str:
    return next((str(trial.notes[NOISY]) for trial in trials if trial.notes.get(NOISY)), "")
