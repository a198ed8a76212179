"""The figure of one point of a benchmark across commits."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fusetune_dashboards.benchmarks import Row
from fusetune_dashboards.figures import style
from fusetune_dashboards.figures.benchmarks import Mark, Trace, candidates, one_legend, time_axis, time_unit
from fusetune_dashboards.figures.style import Figure, hover, plain

_MAX_TICKS = 12
_STEPS = (("regressed", "var(--bad)", "triangle-up"), ("improved", "var(--good)", "triangle-down"))


class Measured(NamedTuple):
    """One commit's rows. `steps` holds a verdict and its grounds for each candidate that regressed or improved."""

    tick: str
    name: str
    dirty: bool
    rows: Sequence[Row]
    steps: Mapping[str, tuple[str, str]]
    link: str


def across_commits(commits: Sequence[Measured]) -> Figure | None:
    """Oldest first. Only quiet times of committed code are joined, and steps are marked in a strip above them."""
    marks = [
        Mark(row, at, each.name, "noisy" if row["noisy"] else "dirty" * each.dirty, each.link)
        for at, each in enumerate(commits)
        for row in each.rows
        if row["time_us"]
    ]
    if not marks:
        return None
    rows, names = [mark.row for mark in marks], dict.fromkeys(r["candidate"] for c in commits[::-1] for r in c.rows)
    scale, unit = time_unit(rows)
    ticks = list(range(len(commits)))[:: -math.ceil(len(commits) / _MAX_TICKS)]
    labels: dict[str, Any] = {
        "tickvals": ticks,
        "ticktext": [plain(commits[at].tick + "+" * commits[at].dirty) for at in ticks],
    }
    lines = one_legend(candidates(marks, list(names), scale))
    stairs = [trace | {"line": trace["line"] | {"shape": "hv"}} for trace in lines]
    labels |= {"tickangle": -45, "showgrid": False}
    return style.figure(
        stairs + _steps(commits),
        420,
        xaxis=style.axis("Commit", type="linear", range=[-0.5, len(commits) - 0.5], **labels),
        yaxis=time_axis(rows, scale, unit) | {"domain": [0, 0.86]},
        yaxis2={"domain": [0.86, 1], "range": [1.6, -0.6], "visible": False, "fixedrange": True},
        shapes=[style.rule(at) | {"layer": "below"} for at, each in enumerate(commits) if each.steps],
        showlegend=True,
    )


def _steps(commits: Sequence[Measured]) -> list[Trace]:
    data = []
    for level, (verdict, colour, symbol) in enumerate(_STEPS):
        texts = {
            at: hover(f"{verdict.capitalize()} at {each.name}", *lines)
            for at, each in enumerate(commits)
            if (lines := [f"{name}: {why}" for name, (kind, why) in each.steps.items() if kind == verdict])
        }
        if texts:
            looks = {"name": verdict.capitalize(), "marker": {"color": colour, "symbol": symbol, "size": 13}}
            about = {"hovertext": list(texts.values()), "customdata": [commits[at].link for at in texts]}
            data.append(style.scatter(texts, [level] * len(texts), "markers", yaxis="y2", **looks, **about))
    return data
