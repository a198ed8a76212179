"""Figures of one time against another: what tuning bought, what a layout costs, and what changed."""

import math
import re
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusetune_dashboards import units
from fusetune_dashboards.figures import style
from fusetune_dashboards.figures.style import Figure, hover, plain

LABEL_WIDTH = 26  # characters


class Bars(NamedTuple):
    """One row of a bar chart: a ratio for each series."""

    name: str
    detail: str
    ratios: Sequence[float | None]
    link: str


class Pair(NamedTuple):
    """One problem's winning seconds on the two sides of a comparison."""

    lines: Sequence[str]
    before: float
    after: float
    link: str
    noisy: bool = False


def bars(rows: Sequence[Bars], series: Sequence[str], title: str) -> Figure | None:
    """Ratios from zero, against a line at 1×."""
    ratios = [ratio for row in rows for ratio in row.ratios if ratio is not None]
    if not ratios:
        return None
    data: list[dict[str, Any]] = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "x": [row.ratios[i] for row in rows],
            "y": list(range(len(rows))),
            "text": [units.ratio(row.ratios[i]) for row in rows],
            "textposition": "outside",
            "textfont": {"color": style.TEXT},
            "constraintext": "none",
            "cliponaxis": False,
            "hoverinfo": "text",
            "hovertext": [hover(row.name, row.detail, f"{name}: {units.ratio(row.ratios[i])}") for row in rows],
            "customdata": [row.link for row in rows],
            "marker": {"color": style.SERIES[i], "cornerradius": 3},
        }
        for i, name in enumerate(series)
    ]
    names = [[f"<b>{plain(row.name, LABEL_WIDTH)}</b>", *_wrapped(row.detail)] for row in rows]
    return style.figure(
        data,
        height=110 + max(30 + 14 * len(series), 10 + 16 * max(map(len, names))) * len(rows),
        xaxis=style.axis(title, range=[0, max(*ratios, 1) * 1.18], ticksuffix="×", fixedrange=True),
        yaxis=style.rows_axis(["<br>".join(lines) for lines in names]),
        shapes=[style.rule(1) | {"layer": "below"}],
        bargap=0.28,
        bargroupgap=0.1,
    )


def _wrapped(detail: str) -> list[str]:
    """Up to three lines. A long text loses its middle, since a device is told from its twin by the closing brackets."""
    glued = re.sub(r"\([^()]*\)$", lambda brackets: brackets[0].replace(" ", "\N{NO-BREAK SPACE}"), detail)
    lines = textwrap.wrap(glued, LABEL_WIDTH, break_on_hyphens=False)
    return [plain(line) for line in (lines if len(lines) <= 3 else [lines[0], f"{lines[1]}…", lines[-1]])]


def changes(pairs: Sequence[Pair], margin: float) -> Figure | None:
    """Each problem's speed on side B relative to side A, against how long it takes."""
    if not pairs:
        return None
    scale, unit = units.time_unit(min(pair.before for pair in pairs))
    data = []
    bands = (
        ("Faster on B", 1 + margin, math.inf),
        ("Slower on B", 0, 1 / (1 + margin)),
        (f"Within {margin:.0%}", 1 / (1 + margin), 1 + margin),
    )
    for i, (name, low, high) in enumerate(bands):
        if side := [pair for pair in pairs if low < pair.before / pair.after <= high and not pair.noisy]:
            times = (f"A {units.duration(pair.before)}, B {units.duration(pair.after)}" for pair in side)
            data.append(
                style.scatter(
                    (pair.before / scale for pair in side),
                    (pair.before / pair.after for pair in side),
                    "markers",
                    name=name,
                    marker=style.marker(i),
                    hovertext=[hover(text, *pair.lines) for text, pair in zip(times, side, strict=True)],
                    customdata=[pair.link for pair in side],
                )
            )
    if noisy := [pair for pair in pairs if pair.noisy]:
        places = [pair.before / scale for pair in noisy], [pair.before / pair.after for pair in noisy]
        texts = [hover("Noisy on A or B", *pair.lines) for pair in noisy]
        data.append(style.noisy_points(*places, hovertext=texts, customdata=[pair.link for pair in noisy]))
    level = {"xref": "paper", "x0": 0, "x1": 1, "yref": "y", "y0": 1, "y1": 1}
    return style.figure(
        data,
        height=360,
        xaxis=style.log_axis(f"Time on A ({unit})", (pair.before / scale for pair in pairs)),
        yaxis=style.log_axis("Speed-up of B over A (×)", (1, *(pair.before / pair.after for pair in pairs))),
        shapes=[style.rule(1) | level],
        showlegend=True,
    )
