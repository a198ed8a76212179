"""A kernel with lists of values for its axes, and the problems that they multiply out to."""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from fusetune.plan.jobs import Job, check_size
from fusetune_core.errors import InputError, unknown
from fusetune_core.types import Problem, Scalar
from fusetune_kernels.kernel import Kernel
from fusetune_kernels.registry import find_kernel


@dataclass(frozen=True)
class Found:
    """A kernel, and the text by which a process in any directory finds it again."""

    reference: str
    kernel: Kernel

    @property
    def files(self) -> list[Path]:
        """The file that the reference names, if any, and the kernel's sources."""
        named = re.sub(r"(?i)(\.py):[^:/]*$", r"\1", self.reference)
        return [*([Path(named)] if names_file(self.reference) else []), *self.kernel.sources]


def names_file(reference: str) -> bool:
    return reference.lower().endswith(".py") or ".py:" in reference.lower()


def locate(reference: str, directory: Path = Path()) -> Found:
    """The kernel that `reference` names. A relative path starts from `directory`."""
    reference = reference.strip()
    if names_file(reference):
        reference = os.path.abspath(directory / os.path.expanduser(reference))
    kernel = find_kernel(reference)
    return Found(reference if names_file(reference) else kernel.name, kernel)


def axis_named(kernel: Kernel, given: str) -> str | None:
    """The kernel's own spelling of an axis, whatever the letter case, dashes or spaces."""
    names = [axis.name for axis in kernel.axes]
    loose = given.strip().lower().replace("-", "_").replace(" ", "_")
    return given if given in names else next((name for name in names if name.lower() == loose), None)


def parse_values(kernel: Kernel, name: str, values: Sequence[Any]) -> list[Scalar]:
    axis = kernel.axis(name)
    return list(dict.fromkeys(map(axis.parse, values)))


@contextlib.contextmanager
def blame(place: Callable[[], str]) -> Iterator[None]:
    """Says where the input came from in any InputError raised inside."""
    try:
        yield
    except InputError as error:
        where = place()
        raise InputError(f"{where}: {error}" if where else str(error)) from None


@dataclass(frozen=True)
class Grid:
    """Every combination of the values is a point. Axes left out take their defaults."""

    found: Found
    axes: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    trials: int | None = None
    place: Callable[[], str] = str  # where it was written, for errors

    @property
    def size(self) -> int:
        return math.prod(len(values) for values in self.axes.values())

    def overridden(self, flags: Mapping[str, Sequence[str]]) -> Self:
        return replace(self, axes={**self.axes, **flag_values(self.found.kernel, flags)})

    def problems(self) -> Iterator[Problem]:
        with blame(self.place):
            for values in itertools.product(*self.axes.values()):
                yield self.found.kernel.problem(dict(zip(self.axes, values, strict=True)))


def flag_values(kernel: Kernel, flags: Mapping[str, Sequence[str]]) -> dict[str, list[Scalar]]:
    """The flags that are axes of this kernel, parsed."""
    axes = {}
    for flag, values in flags.items():
        if name := axis_named(kernel, flag):
            with blame(lambda: f"--{flag.replace('_', '-')} of {kernel.name}"):  # noqa: B023 (called at once)
                axes[name] = parse_values(kernel, name, values)
    return axes


def check_flags(kernels: Sequence[Kernel], flags: Mapping[str, object], options: Sequence[str] = ()) -> None:
    """Refuses a flag that is an axis of none of the kernels. It may be a slip for one of the command's `options`."""
    for flag in flags:
        if not any(axis_named(kernel, flag) for kernel in kernels):
            axes = dict.fromkeys(f"--{axis.name.replace('_', '-')}" for kernel in kernels for axis in kernel.axes)
            raise unknown("axis or option", f"--{flag.replace('_', '-')}", [*axes, *options])


def expand(grids: Sequence[Grid]) -> list[Job]:
    """One job for each distinct problem, in the order written. One given twice gets the larger number of trials."""
    check_size(sum(grid.size for grid in grids))
    jobs: dict[Problem, Job] = {}
    owners: dict[str, Found] = {}
    for grid in grids:
        owner = owners.setdefault(grid.found.kernel.name, grid.found)
        if owner.kernel.sources != grid.found.kernel.sources:
            raise InputError(f"{owner.reference} and {grid.found.reference} are both called {owner.kernel.name!r}")
        for problem in grid.problems():
            if problem not in jobs or (grid.trials or 0) > (jobs[problem].trials or 0):
                jobs[problem] = Job(owner.reference, problem, grid.trials)
    return list(jobs.values())
