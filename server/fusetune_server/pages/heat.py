"""The heat map: which two axes, and what each cell holds."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any

from fusetune.select import pivot
from fusetune.store import StudyRow
from fusetune_dashboards.figures import landscape
from fusetune_server.pages.query import AXIS, Context, Query, same, spread

MAX_SIDE = 40  # values along one axis
COMPUTE_BOUND = 16  # FLOP a byte, above which throughput says more than bandwidth


def gather(rows: Sequence[StudyRow], values: Mapping[str, Sequence[Any]], query: Query) -> Context:
    """`rows` have winners, and `values` are theirs on each axis."""
    sample = spread(rows, 300)
    intense = median(row.study.flops / max(row.study.bytes, 1) for row in sample) > COMPUTE_BOUND
    name = query.one_of("metric", landscape.METRICS, "flops_per_s" if intense else "bytes_per_s")
    x, y = _axes(sample, values, query)
    xs, ys = spread(values[x], MAX_SIDE), spread(values[y], MAX_SIDE)

    found = {cell.values: cell for cell in pivot(rows, (x, y), [name])}
    cells = []
    for i, j in itertools.product(xs, ys):
        if (cell := found.get((i, j))) and ((value := cell.figures[name]) or cell.noisy):
            several = query.link("/winners", **query.scope | {AXIS + x: i, AXIS + y: j})
            link = several if cell.count + cell.noisy > 1 else query.study(cell.study_id)
            cells.append(landscape.Cell(i, j, value, cell.count, link, cell.noisy))
    metric = landscape.METRICS[name]
    return {
        "figure": landscape.heat_map(x, xs, y, ys, cells, metric),
        "x": x,
        "y": y,
        "cells": cells,
        "metric": metric,
        "mixed": list(_mixed(rows, x, y, values)),
        "has_gaps": len(cells) < len(xs) * len(ys),
        "is_thinned": max(len(values[x]), len(values[y])) > MAX_SIDE,
        "choices": [
            query.choice("x", "Across", same(values), x, scoped=True),
            query.choice("y", "Up", same(axis for axis in values if axis != x), y, scoped=True),
            query.choice("metric", "Colour", {key: each.name for key, each in landscape.METRICS.items()}, name),
        ],
    }


def _mixed(rows: Sequence[StudyRow], x: str, y: str, values: Mapping[str, Sequence[Any]]) -> Iterator[str]:
    """The axes on which the problems of some cell differ."""
    for name in values:
        if name not in (x, y) and len(values[name]) > 1:
            first: dict[tuple[Any, Any], Any] = {}
            if any(first.setdefault((r.value(x), r.value(y)), v := r.value(name)) != v for r in rows):
                yield name


def _axes(sample: Sequence[StudyRow], values: Mapping[str, Sequence[Any]], query: Query) -> tuple[str, str]:
    """The reader's axes, else the pair that makes the largest and fullest map. A first sweep is seldom a whole grid."""
    x, y = query.one_of("x", values), query.one_of("y", values)
    columns = {name: [row.value(name) for row in sample] for name in values}

    def merit(pair: tuple[str, str]) -> tuple[bool, float, int]:
        across, up = (len(values[name]) for name in pair)
        filled = len(set(zip(*(columns[name] for name in pair), strict=True)))
        return min(across, up) > 1, min(filled, 60) * filled / (across * up), across

    ups = [y] if y and y != x else values
    return max(((a, b) for a in ([x] if x else values) for b in ups if a != b), key=merit)
