"""Many studies at a glance: totals, orderings and pivots."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fusetune.stats.chronology import SKEW_SECONDS
from fusetune_core.errors import unknown
from fusetune_core.types import Device, Environment

if TYPE_CHECKING:
    from fusetune.store import StudyRow

# Each is None for a study that lacks it. Times are seconds a call.
METRICS: dict[str, Callable[[StudyRow], float | None]] = {
    "time": lambda row: row.decision.time.value if row.decision else None,
    "over_default": lambda row: d.over_default.value if (d := row.decision) and d.over_default else None,
    "over_torch": lambda row: d.over_torch.value if (d := row.decision) and d.over_torch else None,
    "bytes_per_s": lambda row: row.bytes_per_s,
    "flops_per_s": lambda row: row.flops_per_s,
}


def geometric_mean(values: Iterable[float | None]) -> float | None:
    """Over the values that are there and are not zero."""
    logs = list(map(math.log, filter(None, values)))
    return math.exp(math.fsum(logs) / len(logs)) if logs else None


@dataclass(frozen=True)
class Summary:
    """One kernel on one device in one environment. The speed-ups are geometric means over the quiet results."""

    kernel: str
    device: Device
    device_id: str
    environment: Environment
    environment_id: str
    stale: str
    studies: int
    decided: int
    failing: int  # studies with any failed trial
    pinned: int
    noisy: int
    statuses: dict[str, int]
    over_default: float | None
    over_torch: float | None
    updated: float

    @property
    def trials(self) -> int:
        return sum(self.statuses.values())

    def to_json(self) -> dict[str, Any]:
        words = {"device": self.device.to_json(), "environment": self.environment.to_json()}
        return {**vars(self), **words, "trials": self.trials}


def summarize(rows: Iterable[StudyRow]) -> list[Summary]:
    """By kernel, then device, with the current environment before stale ones."""
    groups: dict[tuple[str, str, str], list[StudyRow]] = defaultdict(list)
    for row in rows:
        groups[row.kernel, row.device_id, row.environment_id].append(row)
    found = map(_summary, groups.values())
    return sorted(found, key=lambda each: (each.kernel, each.device.key, bool(each.stale), -each.updated))


def _summary(rows: list[StudyRow]) -> Summary:
    first, decisions = rows[0], [row.decision for row in rows if row.decision]
    quiet = [each for each in decisions if not each.noise]
    horizon = time.time() + SKEW_SECONDS  # a later date comes from a wrong clock
    statuses: Counter[str] = Counter()
    failing, alike = 0, {id(row.statuses): row for row in rows}  # rows with equal counts share one mapping
    for key, studies in Counter([id(row.statuses) for row in rows]).items():
        failing += studies * (alike[key].failures > 0)
        statuses.update({status: studies * count for status, count in alike[key].statuses.items()})
    return Summary(
        first.kernel,
        first.study.device,
        first.device_id,
        first.study.environment,
        first.environment_id,
        first.stale,
        studies=len(rows),
        decided=len(decisions),
        failing=failing,
        pinned=sum(decision.pinned for decision in decisions),
        noisy=len(decisions) - len(quiet),
        statuses=dict(statuses),
        over_default=geometric_mean([each.over_default.value for each in quiet if each.over_default]),
        over_torch=geometric_mean([each.over_torch.value for each in quiet if each.over_torch]),
        updated=max((row.updated for row in rows if row.updated <= horizon), default=0.0),
    )


def sort_rows(rows: Sequence[StudyRow], by: str = "problem", *, descending: bool = False) -> Sequence[StudyRow]:
    """`by` is `problem`, the catalog's own order, or one of METRICS. Noisy rows follow the quiet ones.

    Rows that lack the metric come last.
    """
    if by == "problem":
        return rows[::-1] if descending else rows
    if by not in METRICS:
        raise unknown("order", by, ("problem", *METRICS))
    metric, sign = METRICS[by], -1 if descending else 1
    ordered = sorted(rows, key=lambda row: math.inf if (value := metric(row)) is None else sign * value)
    return sorted(ordered, key=lambda row: 2 if metric(row) is None else bool(row.noise))


@dataclass(frozen=True)
class Cell:
    """The decided studies that share values on some axes. `figures` holds geometric means, by metric.

    `count` studies are quiet and make the figures. The `noisy` others are left out.
    """

    values: tuple[Any, ...]
    count: int
    study_id: str  # the first of them
    figures: dict[str, float | None]
    noisy: int = 0

    def to_json(self) -> dict[str, Any]:
        counts = {"count": self.count, "noisy": self.noisy}
        return {"values": list(self.values), **counts, "study_id": self.study_id, **self.figures}


def pivot(rows: Iterable[StudyRow], axes: Sequence[str], metrics: Collection[str] = METRICS) -> list[Cell]:
    groups: dict[tuple[Any, ...], list[StudyRow]] = defaultdict(list)
    for row in rows:
        if row.decision:
            groups[tuple(map(row.value, axes))].append(row)
    return [_cell(values, group, metrics) for values, group in groups.items() if None not in values]


def _cell(values: tuple[Any, ...], group: list[StudyRow], metrics: Collection[str]) -> Cell:
    quiet = [row for row in group if not row.noise]
    figures = {name: geometric_mean(map(METRICS[name], quiet)) for name in metrics}
    return Cell(values, len(quiet), (quiet or group)[0].id, figures, len(group) - len(quiet))
