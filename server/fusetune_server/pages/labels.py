"""Short names for problems."""

from collections.abc import Callable, Iterable
from typing import Any

from fusetune.store import StudyRow
from fusetune.store.flags import MEANINGS, Flagged
from fusetune_core.axes import Axis
from fusetune_core.records import Study
from fusetune_core.types import Problem, spell

MAX_FLAGGED = 3  # problems named under each flag

Pairs = list[tuple[str, Any]]


def title(problem: Problem) -> str:
    return f"{problem.kernel} {problem.pass_} {problem.dtype}"


def telling(problem: Problem, axes: Iterable[Axis]) -> Pairs:
    """The sizes, and the options that are not at their defaults, in the kernel's own order."""
    values = dict(problem.sizes + problem.options)
    known = {axis.name: axis for axis in axes if axis.name in values}
    usual = {name for name, axis in known.items() if axis.role != "size" and values[name] == axis.default}
    return [(name, values[name]) for name in known | values if name not in usual]


def text(pairs: Pairs) -> str:
    return ", ".join(spell(value) if name in ("pass", "dtype") else f"{name} {spell(value)}" for name, value in pairs)


def lines(study: Study) -> list[str]:
    """A problem in lines that are short enough for a hover."""
    pairs = telling(study.problem, study.axes)
    return [title(study.problem), *(text(pairs[i : i + 3]) for i in range(0, len(pairs), 3))]


def flagged(flags: Flagged, rows: Iterable[StudyRow], link: Callable[[str], str]) -> list[dict[str, Any]]:
    """For each flag that some of `rows` have: what it means, how many have it, and the first few by name."""
    return [
        {
            "name": flag,
            "meaning": MEANINGS[flag],
            "amount": len(own),
            "first": [(link(row.id), ", ".join(lines(row.study))) for row in own[:MAX_FLAGGED]],
        }
        for flag, own in flags.among(rows).items()
    ]
