"""The messages between a parent and its worker processes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from fusetune_core.types import Config, Device, Problem

NO_GRAPH = "no_graph"  # never stored: capturing a CUDA graph failed, so a new worker times the config without one
UNKNOWN = "unknown"  # never stored: compiling without a device did not show whether the config can launch
# Only an audit gives these.
SKIPPED = "skipped"  # the library refuses the config for this launch, or the interpreter cannot run the kernel
NO_MAJORITY = "no_majority"
UNVERIFIED = "unverified"  # there was nothing to compare


class Fault(NamedTuple):
    status: str
    message: str


@dataclass(frozen=True)
class AuditRequest:
    """One of the launches that were recorded for a problem."""

    ref: str
    problem: Problem
    number: int


@dataclass(frozen=True)
class Vote:
    """`leader` gives the results of the largest group that agrees. It is None if there is no such group."""

    leader: Config | None
    rules: dict[int, Any]  # for each tensor that a config writes, its `consensus.Rule`
    faults: dict[Config, Fault]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Identity:
    device: Device
    driver: str = ""
    uuid: str = ""
    neighbours: int = 1  # devices that share this host's cores, this one included


@dataclass(frozen=True)
class MeasureRequest:
    ref: str
    problem: Problem
    configs: tuple[Config, ...]
    run_id: str
    best: float | None
    deadline: float | None
    no_graph: frozenset[str] = frozenset()  # implementations
    source: str | None = None  # the kernel's hash when its study was made
    vote: Vote | None = None  # in place of a reference, for a library's kernel


@dataclass(frozen=True)
class CompileRequest:
    """One thing to compile."""

    ref: str
    problem: Problem
    config: Config
    arch: str


@dataclass(frozen=True)
class Compiled:
    """Each figure is the largest among the kernels that one call launches."""

    status: str  # ok, compile_error, out_of_resources or UNKNOWN
    message: str = ""
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    load_bits: int | None = None
    store_bits: int | None = None
