"""The messages between a parent and its worker processes."""

from dataclasses import dataclass

from fusetune_core.types import Config, Device, Problem

NO_GRAPH = "no_graph"  # never stored: capturing a CUDA graph failed, so a new worker times the config without one
UNKNOWN = "unknown"  # never stored: compiling without a device did not show whether the config can launch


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
