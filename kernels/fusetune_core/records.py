"""What a sweep produces. Records get their ids on the node that made them and never change, so databases merge."""

import math
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fusetune_core.axes import Axis
from fusetune_core.types import Config, Device, Environment, Problem, Scalar

STATUSES = ("ok", "wrong", "unrepeatable", "compile_error", "out_of_resources", "timeout", "crash")
NOISY = "noisy"  # the note, holding the cause, on a trial that was timed without its cores


def new_id() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True)
class Run:
    """One invocation on one device of one host. The driver and the device's UUID are recorded, and are never keys."""

    device: Device
    host: str
    command: str = ""
    driver: str = ""
    device_uuid: str = ""
    peak_bytes_per_s: float | None = None  # a measured copy, reads and writes counted
    peak_flops: Mapping[str, float] = field(default_factory=dict)  # a measured matrix product, by dtype
    id: str = field(default_factory=new_id)
    started: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Study:
    """One problem on one device in one environment, with all that a reader without torch must know of its kernel."""

    problem: Problem
    device: Device
    environment: Environment
    axes: tuple[Axis, ...]
    spaces: Mapping[str, Mapping[str, Sequence[Scalar]]]  # implementation, then parameter, then its values
    default: Config
    bytes: int
    flops: int


@dataclass(frozen=True)
class Trial:
    """One measurement of a config. `samples` are seconds a call; only an `ok` trial has them."""

    run_id: str
    config: Config
    status: str
    samples: tuple[float, ...] = ()
    message: str = ""
    repeatable: bool | None = None  # whether two runs agreed bit for bit; None if it never ran twice
    workspace_bytes: int | None = None  # peak memory beyond the outputs
    notes: Mapping[str, Scalar] = field(default_factory=dict)  # such as dropped samples or power capping
    id: str = field(default_factory=new_id)
    created: float = field(default_factory=time.time)

    def __post_init__(self) -> None:
        if self.status not in STATUSES:
            raise ValueError(f"a trial's status is one of {', '.join(STATUSES)}, not {self.status!r:.50}")
        if (self.status == "ok") != bool(self.samples):
            raise ValueError("an ok trial has samples, and a failed one has none")
        if not all(0 < sample < math.inf for sample in self.samples):
            raise ValueError("samples are positive, finite times")


@dataclass(frozen=True)
class Round:
    """Trials that were interleaved: the i-th samples of all its `ok` trials were taken together, in shuffled order."""

    run_id: str
    trials: tuple[Trial, ...]
    incumbent: Config | None = None  # the winner that the node knew when the round began
    id: str = field(default_factory=new_id)
    created: float = field(default_factory=time.time)

    def __post_init__(self) -> None:
        if len({len(trial.samples) for trial in self.trials if trial.samples}) > 1:
            raise ValueError("the ok trials of a round have equally many samples")
        if len({trial.config for trial in self.trials}) != len(self.trials):
            raise ValueError("a round holds each config once")

    @property
    def noise(self) -> str:
        """Why this round's times cannot be trusted, or nothing for a quiet round."""
        return next((str(trial.notes[NOISY]) for trial in self.trials if trial.notes.get(NOISY)), "")
