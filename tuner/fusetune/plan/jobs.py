"""The problems of a plan, and the orders and shares in which they are taken."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fusetune_core.errors import InputError
from fusetune_core.types import Device, Environment, Problem

MAX_PROBLEMS = 100_000


@dataclass(frozen=True)
class Job:
    """One problem to tune. `reference` is the text by which any process finds its kernel."""

    reference: str
    problem: Problem
    trials: int | None = None  # None leaves it to the sweep


class Tuned(NamedTuple):
    """A study that has a winner. It is `displaced` if its database exports another environment's instead."""

    problem: Problem
    device: Device
    environment: Environment
    displaced: bool


@dataclass(frozen=True)
class Plan:
    """Jobs, with the settings that a spec gave and whatever the user should know about how they were chosen."""

    jobs: list[Job]
    notes: list[str] = field(default_factory=list)
    ranked: bool = False  # the jobs come most costly first, and must stay in that order
    strategy: str | None = None
    seed: int | None = None
    budget: float | None = None
    inputs: list[Path] = field(default_factory=list, compare=False)  # the files that it was made from


def check_size(problems: int, *, exact: bool = True) -> None:
    if problems > MAX_PROBLEMS:
        raise InputError(
            f"this sweep expands to {'' if exact else 'at least '}{problems:,} problems, and the limit is "
            f"{MAX_PROBLEMS:,}. Give fewer sizes: lookup covers the ones in between"
        )


def shard(jobs: Sequence[Job], index: int, count: int) -> list[Job]:
    """Share `index` (from 1) of `count`. It depends on the set of problems alone, and sizes are dealt evenly."""
    dealt = sorted((job.problem for job in jobs), key=lambda problem: (problem.kernel, problem.sizes, problem.key))
    mine = set(dealt[index - 1 :: count])
    return [job for job in jobs if job.problem in mine]


def hashed_shard(jobs: Sequence[Job], index: int, count: int) -> list[Job]:
    """For a list that changes while the shards start: a problem's share does not depend on the other problems."""
    return [job for job in jobs if int.from_bytes(_hash(job)) % count == index - 1]


def _hash(job: Job) -> bytes:
    return hashlib.sha256(job.problem.key.encode()).digest()


def spread(jobs: Sequence[Job]) -> list[Job]:
    """An order in which any first few are a fair sample.

    Kernels take turns, and no family gets a second size before each has one, since lookup can use the nearest size.
    """
    seen: Counter[object] = Counter()
    places = {}
    for job in sorted(jobs, key=_hash):
        depth = seen[job.problem.family]
        places[job] = depth, seen[job.problem.kernel, depth]
        seen.update([job.problem.family, (job.problem.kernel, depth)])
    return sorted(places, key=places.__getitem__)
