"""What each memory layout costs against the best one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from fusetune.select.summary import geometric_mean
from fusetune_core.types import Device, Scalar, spell

if TYPE_CHECKING:
    from fusetune.store import StudyRow

Options = tuple[tuple[str, Scalar], ...]


@dataclass(frozen=True)
class LayoutCost:
    """A layout's tuned time over the best layout's, among problems that differ on this axis alone. 1 is the best."""

    kernel: str
    device: Device
    pass_: str
    axis: str
    value: Scalar
    cost: float  # the geometric mean
    worst: float
    problems: int

    def to_json(self) -> dict[str, Any]:
        return {name.rstrip("_"): value for name, value in vars(self).items()} | {"device": self.device.to_json()}


def layout_costs(rows: Iterable[StudyRow]) -> list[LayoutCost]:
    """Cheapest first within each kernel, device, pass and axis. Stale and noisy results are left out."""
    groups: dict[tuple[Any, ...], dict[Scalar, float]] = defaultdict(dict)
    devices, layouts = {}, {}
    split = cache(_split)
    for row in rows:
        if row.decision is None or row.stale or row.decision.noise:
            continue
        study, p = row.study, row.study.problem
        if id(study.axes) not in layouts:
            layouts[id(study.axes)] = tuple((axis.name, axis.default) for axis in study.axes if axis.role == "layout")
        devices[row.device_id] = study.device
        for axis, value, rest in split(p.options, layouts[id(study.axes)]):
            key = p.kernel, row.device_id, p.pass_, axis, row.environment_id, p.dtype, p.sizes, rest
            groups[key][value] = row.decision.time.value
    ratios: dict[tuple[Any, ...], list[float]] = defaultdict(list)
    for key, times in groups.items():
        if len(times) > 1:
            best, place = min(times.values()), key[:4]
            for value, time in times.items():
                ratios[place, value].append(time / best)
    costs = [
        LayoutCost(kernel, devices[device], pass_, axis, value, geometric_mean(found) or 1.0, max(found), len(found))
        for ((kernel, device, pass_, axis), value), found in ratios.items()
    ]
    return sorted(costs, key=lambda c: (c.kernel, c.device.key, c.pass_ != "forward", c.axis, c.cost, spell(c.value)))


def _split(options: Options, layouts: Options) -> list[tuple[str, Scalar, str]]:
    """Each layout axis with its value, and the other options as text."""
    values = dict(options)
    return [
        (name, values.get(name, default), repr([pair for pair in options if pair[0] != name]))
        for name, default in layouts
    ]
