"""One kernel's problems as a table: a column for each axis that varies, and each winner against the default."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fusetune.cli.common import say
from fusetune.cli.grid import GAP, Row, least_width, print_grid, say_wrapped, width
from fusetune_core.axes import Axis
from fusetune_core.records import Study
from fusetune_core.types import Config, Problem, spell
from fusetune_dashboards import units

if TYPE_CHECKING:
    from fusetune.select import Decision

FIGURES = ("winner", ">time", ">GB/s", ">vs default", ">vs PyTorch", "")  # the last one holds the flag `noisy`
_BARE = ("pass", "dtype")  # their values need no name, and are always said

Point = Mapping[str, Any]


def option_defaults(axes: Iterable[Axis]) -> dict[str, Any]:
    return {axis.name: axis.default for axis in axes if axis.role != "size"}


def difference(config: Config, default: Config) -> str:
    """`default`, the parameters that differ from it, or another implementation's whole config."""
    if config == default:
        return "default"
    if config.implementation != default.implementation or config.params.keys() != default.params.keys():
        return str(config)
    return " ".join(f"{name}={spell(value)}" for name, value in config.values if value != default.params[name])


def figures(study: Study, decision: Decision, mark: str = "") -> list[str]:
    """The cells under FIGURES."""
    return [
        difference(decision.winner, study.default) + " (pinned)" * decision.pinned + mark,
        units.duration(decision.time.value),
        units.number(study.bytes / decision.time.value / 1e9),
        *(units.ratio(gain.value if gain else None) for gain in (decision.over_default, decision.over_torch)),
        "noisy" * bool(decision.noise),
    ]


def print_problems(
    title: str, problems: Sequence[Problem], columns: Row, rows: Sequence[Row], defaults: Point | None = None
) -> None:
    """What all the problems share goes under the title, less the options that have their `defaults`.

    Axes that vary get columns. If those do not all fit, the rows are grouped under headings that give the others.
    Without `defaults` the kernel itself is asked, which loads torch.
    """
    usual = _built_in_defaults(problems[0].kernel) if defaults is None else defaults
    points = [{**usual, **problem.axes} for problem in problems]
    names = list(dict.fromkeys(name for each in (*(problem.axes for problem in problems), usual) for name in each))
    cells = {name: [spell(point.get(name, "default")) for point in points] for name in names}
    varied = [name for name in names if len(set(cells[name])) > 1]

    def told(point: Point, wanted: Iterable[str]) -> str:
        telling = (n for n in wanted if n in point and (n in _BARE or point[n] != usual.get(n)))
        return " ".join(f"{name}=" * (name not in _BARE) + spell(point[name]) for name in telling)

    used = [i for i in range(len(columns)) if columns[i] or any(row[i] for row in rows)]
    room = width() + GAP - sum(least_width(columns[i], [row[i] for row in rows]) + GAP for i in used)
    shown = _fitting({name: cells[name] for name in varied}, room)
    folded = [name for name in varied if name not in shown]
    sections: dict[str, list[Row]] = {"": []}
    for index, (point, row) in enumerate(zip(points, rows, strict=True)):
        line = [*(cells[name][index] for name in shown), *(row[i] for i in used)]
        sections.setdefault(told(point, folded), []).append(line)

    say_wrapped(title)
    say_wrapped(told(points[0], (name for name in names if name not in varied)))
    say()
    print_grid([*(_column(name, cells[name]) for name in shown), *(columns[i] for i in used)], sections)
    say()


def _built_in_defaults(kernel: str) -> Point:
    from fusetune_kernels.registry import BUILT_IN, find_kernel

    return option_defaults(find_kernel(kernel).axes) if kernel in BUILT_IN else {}


def _column(name: str, cells: Sequence[str]) -> str:
    return ">" * all(cell.isdigit() for cell in cells) + name


def _fitting(cells: Mapping[str, Sequence[str]], room: int) -> list[str]:
    """The axes that keep a column. Each one to lose its own is the one that splits the rows into the fewest groups."""
    needs = {name: least_width(_column(name, own), own) + GAP for name, own in cells.items()}
    shown, folded = list(cells), list[Sequence[str]]()
    while len(shown) > 1 and sum(needs[name] for name in shown) > room:
        name = min(shown, key=lambda name: (len(set(zip(*folded, cells[name], strict=True))), -needs[name]))
        shown.remove(name)
        folded.append(cells[name])
    return shown
