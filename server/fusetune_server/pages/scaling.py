"""Time against one size, along curves on which nothing else changes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from fusetune.store import StudyRow
from fusetune_dashboards.figures import landscape, style
from fusetune_server.pages import labels
from fusetune_server.pages.query import Context, Query, same, spread

MAX_STEPS = 100
_TRIED = 3  # axes, before concluding that no two problems form a curve


def gather(rows: Sequence[StudyRow], values: Mapping[str, Sequence[Any]], query: Query) -> Context:
    """By default the kernel's first size that forms a curve, which for our own kernels is the sequence length."""
    own = dict(rows[0].study.problem.sizes)
    sizes = [name for name in values if name in own]
    chosen = query.one_of("along", sizes)
    along, found = chosen or next(iter(sizes), ""), []
    for name in [chosen] if chosen else [name for name in sizes if len(values[name]) > 1][:_TRIED]:
        if found := _curves(rows, name, in_step=False) or _curves(rows, name, in_step=True):
            along = name
            break
    shown = found[: len(style.SERIES)]
    fixed = [{name: curve[0].value(name) for name in values if _is_fixed(curve, name)} for curve in shown]
    common = {name for name in values if fixed and all(each.get(name, ...) == fixed[0].get(name) for each in fixed)}
    curves = {
        labels.text([pair for pair in each.items() if pair[0] not in common]) or "Winner": [
            _step(row, along, query) for row in spread(curve, MAX_STEPS)
        ]
        for each, curve in zip(fixed, shown, strict=True)
    }
    return {
        "figure": landscape.scaling(along, curves),
        "along": along,
        "held": labels.text([pair for pair in fixed[0].items() if pair[0] in common and len(values[pair[0]]) > 1])
        if fixed
        else "",
        "shown": len(shown),
        "total": len(found),
        "choices": [query.choice("along", "Size", same(sizes), along, scoped=True)] if sizes else [],
    }


def _is_fixed(curve: Sequence[StudyRow], axis: str) -> bool:
    return curve[0].value(axis) == curve[-1].value(axis)


def _curves(rows: Sequence[StudyRow], along: str, *, in_step: bool) -> list[list[StudyRow]]:
    """The longest first. With `in_step`, other sizes that equal this one change with it, as in self-attention."""
    groups = defaultdict(list)
    for row in rows:
        problem = row.study.problem
        if size := problem.axes.get(along):
            rest = tuple([pair for pair in problem.sizes if (pair[1] != size if in_step else pair[0] != along)])
            groups[problem.pass_, problem.dtype, problem.options, rest].append(row)
    curves = sorted((curve for curve in groups.values() if len(curve) > 1), key=len, reverse=True)
    for curve in curves[: len(style.SERIES)]:
        curve.sort(key=lambda row: row.study.problem[along])
    return curves


def _step(row: StudyRow, along: str, query: Query) -> landscape.Step:
    assert row.decision is not None
    time, gain = row.decision.time.value, row.decision.over_torch
    torch_time = time * gain.value if gain else None
    return landscape.Step(row.study.problem[along], time, torch_time, query.study(row.id), bool(row.noise))
