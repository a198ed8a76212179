"""The problems whose winners were chosen with another torch, compiler or kernel than the ones installed now."""

import importlib.metadata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch

from fusetune.plan.grids import Found, check_flags, flag_values, locate, names_file
from fusetune.plan.inputs import names_recording, read_recorded
from fusetune.plan.jobs import Job, Plan, Tuned, check_size
from fusetune.plan.origins import Finder
from fusetune.plan.recorded import matches, why_untunable
from fusetune.plan.request import adopted_kernels, ends_with
from fusetune_core.errors import InputError, unknown
from fusetune_core.types import Device, Environment, Problem
from fusetune_kernels.external.adopted.recorded import RecordedKernel
from fusetune_kernels.registry import kernel_names

Changes = Callable[[Environment, Device], str]
EnvironmentOf = Callable[[str, Problem], Environment]  # of a kernel's reference, and one of its problems


@dataclass(frozen=True)
class StalePlan(Plan):
    left_out: int = 0  # stale problems that cannot be tuned again


def plan_stale(
    databases: Sequence[Sequence[Tuned]],
    finder: Finder,
    environment_of: EnvironmentOf,
    kernels: Sequence[str] = (),
    flags: Mapping[str, Sequence[str]] | None = None,
    options: Sequence[str] = (),
) -> StalePlan:
    """Every problem that is stale in any of `databases`. `kernels` and `flags` keep only some, as for a recording.

    `environment_of` is asked about a library's kernel. Imported here, a library could take a GPU from the sweep.
    """
    groups: dict[str, list[list[Tuned]]] = defaultdict(lambda: [[] for _ in databases])
    for at, results in enumerate(databases):
        for each in results:
            groups[each.problem.kernel][at].append(each)
    names, given = _chosen(sorted(groups), kernels, finder)
    jobs, notes, left_out, loaded = [], [], Counter[tuple[str, str]](), []
    for name in names:
        try:
            found = given.get(name) or finder.find(name)
            stale = _stale(groups[name], _changes(found, environment_of))
        except InputError as error:
            if lost := len(_stale(groups[name], cache(_version_changes))):
                left_out[name, str(error)] = lost
            else:
                notes.append(f"Cannot tell whether the code of {name} has changed: {error}.")
            continue
        loaded.append(found.kernel)
        wanted, causes = partial(matches, found.kernel, flag_values(found.kernel, flags or {})), Counter[str]()
        for problem in filter(wanted, stale):
            if why := why_untunable(found.kernel, problem):
                left_out[name, why] += 1
            else:
                jobs.append(Job(found.reference, problem))
                causes[stale[problem]] += 1
        notes += [f"{name} has {_problems(count)}: {cause}." for cause, count in causes.items()]
    if loaded:
        check_flags(loaded, flags or {}, options)
    check_size(len(jobs))
    notes += [f"Left out {_problems(count)} of {name}: {why}." for (name, why), count in left_out.items()]
    inputs = [path for kernel in loaded for path in kernel.sources]
    return StalePlan(jobs, notes, inputs=inputs, left_out=left_out.total())


def _problems(count: int) -> str:
    return f"{count:,} stale problem{'s' * (count != 1)}"


def _chosen(stored: Sequence[str], kernels: Sequence[str], finder: Finder) -> tuple[list[str], dict[str, Found]]:
    """The names that `kernels` keeps, and the kernels that it gives as files."""
    kept, given = set(), []
    for word in kernels:
        if names_recording(word):
            given += adopted_kernels(read_recorded(word), finder.choices)
        elif names_file(word):
            given.append(locate(word))
        else:
            known = [*stored, *kernel_names()]
            if not (meant := {n for n in known if ends_with(n, word) or n == word.lower().replace("-", "_")}):
                raise unknown("kernel", word, dict.fromkeys(known))
            kept |= meant
    by_name = {found.kernel.name: found for found in given}
    return [name for name in stored if not kernels or name in kept or name in by_name], by_name


def _stale(databases: Iterable[Sequence[Tuned]], changes: Changes) -> dict[Problem, str]:
    """Each problem that lacks a current winner on some device of some database, with the cause."""
    causes = {}
    for results in databases:
        current, old = set(), {}
        for each in sorted(results, key=lambda each: not each.displaced):  # so that the newest gives the cause
            place = each.problem, each.device
            if cause := changes(each.environment, each.device):
                old[place] = cause
            elif each.displaced:
                old[place] = "another environment's results have taken the place of this one's"
            else:
                current.add(place)
        causes.update({place[0]: cause for place, cause in old.items() if place not in current})
    return causes


def _changes(found: Found, environment_of: EnvironmentOf) -> Changes:
    if not isinstance(found.kernel, RecordedKernel):
        return cache(found.kernel.changes_since)
    now = environment_of(found.reference, next(iter(found.kernel.launches)))
    return lambda stored, device: stored.changes(now)


def _version_changes(stored: Environment, device: Device) -> str:
    """What can be told without the kernel."""
    compilers = [each.partition(" ") for each in stored.compiler.split(", ") if each]
    now = ", ".join(f"{name} {_version(name) or version}" for name, _, version in compilers)
    return stored.changes(Environment(stored.source, str(torch.__version__), now))


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return None
