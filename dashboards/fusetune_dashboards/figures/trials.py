"""Figures of one problem's trials: why this winner."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fusetune_core.types import Config, Scalar, spell
from fusetune_dashboards import units
from fusetune_dashboards.figures import style
from fusetune_dashboards.figures.style import Figure, hover, plain

MAX_LINES = 300  # in the parallel coordinates
_BANDS = ((1.05, "Within 5% of the fastest"), (1.25, "Within 25%"), (2, "Within 2×"), (math.inf, "Slower"))


class Finalist(NamedTuple):
    """A config in the deciding round: its seconds a call, and their interval."""

    name: str
    config: Config
    verdict: str
    time: float
    low: float
    high: float


class Attempt(NamedTuple):
    """A trial of the search. A failed one has no time."""

    config: Config
    status: str
    time: float | None
    noisy: bool = False


def _lines(config: Config) -> list[str]:
    return [config.implementation, *(f"{name} = {spell(value)}" for name, value in config.values)]


def intervals(finalists: Sequence[Finalist]) -> Figure | None:
    """Each finalist's time with its interval, against a line at the winner's, or else at the round's best."""
    if not finalists:
        return None
    scale, unit = units.time_unit(min(each.time for each in finalists))
    data = []
    for i, verdict in enumerate(dict.fromkeys(("slower", "tie", "winner", *(each.verdict for each in finalists)))):
        rows = {row: each for row, each in enumerate(finalists) if each.verdict == verdict}
        if not rows:
            continue
        own, marker = rows.values(), style.marker(i, 10)
        spans = (f"{units.duration(each.time)} ({units.interval(each.low, each.high)})" for each in own)
        error = {
            "array": [(each.high - each.time) / scale for each in own],
            "arrayminus": [(each.time - each.low) / scale for each in own],
            "color": marker["color"],
            "thickness": 2,
            "width": 5,
        }
        data.append(
            style.scatter(
                (each.time / scale for each in own),
                rows,
                "markers",
                name=plain(verdict.capitalize()),
                marker=marker,
                error_x=error,
                hovertext=[hover(span, *_lines(each.config)) for span, each in zip(spans, own, strict=True)],
            )
        )
    ends = (end / scale for each in finalists for end in (each.low, each.high))
    return style.figure(
        data,
        height=max(320, 100 + 32 * len(finalists)),
        xaxis=style.log_axis(f"Time a call ({unit})", ends),
        yaxis=style.rows_axis([plain(each.name, 24) for each in finalists]),
        shapes=[style.rule(each.time / scale) for each in finalists if each.verdict in ("winner", "best in round")],
        legend=style.LEGEND | {"traceorder": "reversed"},
        showlegend=True,
    )


def progress(attempts: Sequence[Attempt]) -> Figure | None:
    """Every trial in the order it ran, and the best time so far. Failures sit along the top."""
    timed = [(number, each, each.time) for number, each in enumerate(attempts, 1) if each.time]
    if not timed:
        return None
    scale, unit = units.time_unit(min(time for *_, time in timed))
    times = [time / scale for *_, time in timed]
    quiet, noisy = ([entry for entry in timed if entry[1].noisy == flag] for flag in (False, True))
    records: list[tuple[int, float]] = []
    for number, _, time in quiet:
        if not records or time / scale < records[-1][1]:
            records.append((number, time / scale))
    records += [(len(attempts), time) for _, time in records[-1:]]
    best = {"color": style.ORANGE, "width": 2, "shape": "hv"}
    data = [
        style.scatter((x for x, _ in records), (y for _, y in records), "lines", name="Best so far", line=best),
        style.scatter(
            (number for number, *_ in quiet),
            (time / scale for *_, time in quiet),
            "markers",
            name="Trial",
            marker=style.marker(0, 8),
            hovertext=[hover(f"Trial {n}: {units.duration(time)}", *_lines(each.config)) for n, each, time in quiet],
        ),
    ]
    if noisy:
        texts = [hover(f"Trial {n}, noisy: {units.duration(time)}", *_lines(each.config)) for n, each, time in noisy]
        data.append(style.noisy_points([n for n, *_ in noisy], [time / scale for *_, time in noisy], hovertext=texts))
    if failed := {number: each for number, each in enumerate(attempts, 1) if not each.time}:
        data.append(
            style.scatter(
                failed,
                [0.5] * len(failed),
                "markers",
                name="Failed",
                yaxis="y2",
                marker={"color": style.RED, "symbol": "x", "size": 9},
                hovertext=[hover(f"Trial {n}: {each.status}", *_lines(each.config)) for n, each in failed.items()],
            )
        )
    return style.figure(
        data,
        height=320,
        showlegend=True,
        xaxis=style.axis("Trial (number)", tickformat="d", **({"dtick": 1} if len(attempts) < 12 else {})),
        yaxis=style.log_axis(f"Time a call ({unit})", times, domain=[0, 0.9 if failed else 1]),
        yaxis2={"domain": [0.92, 1], "range": [0, 1], "visible": False, "fixedrange": True},
    )


def parallel(
    space: Mapping[str, Sequence[Scalar]], times: Mapping[Config, float], winner: Config | None
) -> Figure | None:
    """Parallel coordinates of one implementation: a line through each config's values to its time."""
    fastest = dict(sorted(times.items(), key=lambda item: item[1])[:MAX_LINES])
    tried = [config.params for config in fastest]
    scales = {}
    for name, values in space.items():
        used = dict.fromkeys(params[name] for params in tried if name in params)
        if len(used) > 1:
            scales[name] = [value for value in dict.fromkeys((*values, *used)) if value in used]
    if not scales:
        return None
    best, worst = min(fastest.values()), max(fastest.values())
    span = math.log(worst / best) or 1

    def path(config: Config) -> list[float | None]:
        params = config.params
        heights = (v.index(params[name]) / (len(v) - 1) if name in params else None for name, v in scales.items())
        return [*heights, math.log(fastest[config] / best) / span]

    def trace(name: str, configs: Sequence[Config], colour: str, width: float, opacity: float) -> dict[str, Any]:
        hovers = [hover(units.duration(fastest[config]), *_lines(config)) for config in configs]
        return style.scatter(
            [*range(len(scales) + 1), None] * len(configs),
            (height for config in configs for height in (*path(config), None)),
            "lines",
            name=name,
            opacity=opacity,
            line={"color": colour, "width": width},
            hovertext=[text for each in hovers for text in (*[""] * len(scales), each, "")],
        )

    bands: dict[str, list[Config]] = {name: [] for _, name in _BANDS}
    for config, time in fastest.items():
        if config != winner:
            bands[next(name for limit, name in _BANDS if time <= best * limit)].append(config)
    looks = ((style.BLUE, 2.2, 0.9), (style.ORANGE, 1.6, 0.8), (style.SERIES[3], 1.2, 0.65), (style.NEUTRAL, 1, 0.45))
    data = [trace(name, own, *look) for (name, own), look in zip(bands.items(), looks, strict=True) if own][::-1]
    if winner in fastest:
        data.append(trace("Winner", [winner], style.GREEN, 4, 1))

    ticks = [[(i / (len(v) - 1), plain(value, 14)) for i, value in enumerate(v)] for v in scales.values()]
    ticks.append([(i / 4, units.duration(best * math.exp(span * i / 4))) for i in range(5 if worst > best else 1)])
    label = {"showarrow": False, "bgcolor": style.CARD, "bordercolor": style.LINE, "font": {"color": style.TEXT}}
    beside = {"xanchor": "left", "xshift": 4}
    names = [*(plain(name, 18) for name in scales), "time a call"]
    return style.figure(
        data,
        height=380,
        xaxis=style.named_axis("", names, showgrid=True, gridcolor=style.NEUTRAL, tickfont={"color": style.TEXT}),
        yaxis={"range": [-0.06, 1.06], "visible": False, "fixedrange": True},
        annotations=[
            {"x": x, "y": y, "text": text, **label, **(beside if x == len(scales) else {})}
            for x, column in enumerate(ticks)
            for y, text in column[:: 1 + len(column) // 14]
        ],
        margin={"l": 48, "r": 76, "t": 14, "b": 16},
        legend=style.LEGEND | {"traceorder": "reversed"},
        showlegend=True,
    )
