"""The problems that a job recorded: the costliest first, and many lengths folded into a few."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from fusetune.plan.costs import call_cost, is_empty
from fusetune.plan.grids import Found, flag_values
from fusetune.plan.jobs import MAX_PROBLEMS, Job, Plan
from fusetune_core.errors import InputError
from fusetune_core.lookup import MAX_DISTANCE, distance
from fusetune_core.types import Problem
from fusetune_kernels.external.adopted.recorded import RecordedKernel
from fusetune_kernels.kernel import Kernel

FEW = 16  # a family with no more sizes than this is not folded
HEAVY = 0.1  # a size with this share of its family's calls or cost is always measured itself


def plan_recorded(
    calls: Mapping[Problem, int],
    kernels: Sequence[Found],
    flags: Mapping[str, Sequence[str]],
    *,
    chosen: bool,
    notes: Sequence[str] = (),
) -> Plan:
    """Flags keep the problems that have one of their values. `chosen` says that the user listed the kernels."""
    by_name = {found.kernel.name: found for found in kernels}
    wanted = {name: flag_values(found.kernel, flags) for name, found in by_name.items()}
    families: dict[object, dict[Problem, float]] = defaultdict(dict)
    left_out: Counter[str] = Counter()
    for problem, count in calls.items():
        if problem.kernel not in by_name:
            if not chosen:
                left_out[f"{problem.kernel!r:.100} is not an installed kernel (--kernel FILE.py:NAME gives one)"] += 1
        elif why := why_untunable(kernel := by_name[problem.kernel].kernel, problem):
            left_out[why] += 1
        elif matches(kernel, wanted[problem.kernel], problem):
            families[problem.family][problem] = max(count, 1) * call_cost(*work_of(kernel, problem) or (0, 0))
    notes = [*notes, *(f"Left out {count:,} of the recorded problems: {why}." for why, count in left_out.items())]
    costs = {problem: cost for family in families.values() for problem, cost in fold(family, calls).items()}
    if not costs:
        raise InputError(" ".join(["the recording holds no problem to tune with these flags.", *notes]))
    if len(costs) > MAX_PROBLEMS:
        raise InputError(f"the recording folds to {len(costs):,} problems, and the limit is {MAX_PROBLEMS:,}")
    if (recorded := sum(map(len, families.values()))) > len(costs):
        notes.append(f"Folded {recorded:,} recorded problems into {len(costs):,}; lookup reaches the rest from those.")
    return Plan([Job(by_name[problem.kernel].reference, problem) for problem in _ranked(costs)], notes, ranked=True)


def fold(costs: Mapping[Problem, float], calls: Mapping[Problem, int]) -> dict[Problem, float]:
    """A few of one family's sizes, with every other within lookup's reach. Each bears its neighbours' cost."""
    if len(costs) <= FEW:
        return dict(costs)
    ranked = _ranked(costs)
    all_cost, all_calls = sum(costs.values()), sum(calls[problem] for problem in costs)
    heavy = [each for each in ranked if costs[each] >= HEAVY * all_cost or calls[each] >= HEAVY * all_calls]
    for reach in (MAX_DISTANCE / 4, MAX_DISTANCE / 2, MAX_DISTANCE):
        kept = list(heavy)
        for problem in ranked:
            if all(distance(problem, other) > reach for other in reversed(kept)):
                kept.append(problem)
            if len(kept) > FEW and reach < MAX_DISTANCE:
                break
        else:
            break
    folded = dict.fromkeys(kept, 0.0)
    for problem, cost in costs.items():
        folded[min(kept, key=lambda other: distance(problem, other))] += cost
    return folded


def _ranked(costs: Mapping[Problem, float]) -> list[Problem]:
    return sorted(costs, key=lambda problem: (-costs[problem], problem.key))


def _values(kernel: Kernel, problem: Problem) -> dict[str, Any]:
    """Every axis of the problem, with the added ones that it leaves at their defaults."""
    return {name: kernel.axis(name).default for name in kernel.added_axes} | dict(problem.axes)


def matches(kernel: Kernel, wanted: Mapping[str, Sequence[Any]], problem: Problem) -> bool:
    return all(_values(kernel, problem).get(axis) in values for axis, values in wanted.items())


def why_untunable(kernel: Kernel, problem: Problem) -> str:
    """Empty if the kernel can tune a problem that was recorded or stored."""
    if isinstance(kernel, RecordedKernel) and problem not in kernel.launches:
        return f"no launch of {problem.kernel} at that size was recorded"
    if is_empty(problem):
        return "an empty tensor has nothing to tune"
    return "" if work_of(kernel, problem) else f"this version of {problem.kernel} has no such axes or dtype"


def work_of(kernel: Kernel, problem: Problem) -> tuple[int, int] | None:
    """The bytes and FLOPs of one call, or None for a problem that the kernel does not know."""
    try:
        if isinstance(kernel, RecordedKernel) or kernel.problem_of(_values(kernel, problem)) == problem:
            return max(int(kernel.bytes(problem)), 0), max(int(kernel.flops(problem)), 0)
    except (LookupError, TypeError, ValueError, ArithmeticError):
        pass
    return None
