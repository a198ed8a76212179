"""Figures of a benchmark's candidates across sizes."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from fusetune_dashboards import units
from fusetune_dashboards.assets import asset
from fusetune_dashboards.benchmarks import Row, point_of
from fusetune_dashboards.figures import style
from fusetune_dashboards.figures.style import Figure, hover, plain

MAX_PANELS = 12
MAX_DOT_ROWS = 60
_PANEL, _GAP = 220, 70  # pixels: a panel's height, and the room between two for ticks and a heading

Trace = dict[str, Any]


def across_sizes(rows: Sequence[Row], axes: Sequence[str]) -> Figure:
    """Times against the numeric axis with most values, with a panel for each combination of the other axes.

    Where no numeric axis varies, each point is a row of dots.
    """
    timed = [row for row in rows if row["time_us"]]
    if not timed:
        hidden = {"visible": False}
        return style.figure([], 140, xaxis=hidden, yaxis=hidden, annotations=[_note("No candidate has a time", 0.5)])
    names = list(dict.fromkeys(row["candidate"] for row in rows))
    values = {name: {row.get(name) for row in rows} for name in axes}
    varied = [name for name in axes if len(values[name]) > 1]
    numeric = [name for name in varied if all(type(value) in (int, float) for value in values[name])]
    if not numeric:
        return _dots(timed, names, axes, varied or axes)
    along = max(numeric, key=lambda name: len(values[name]))
    return _panels(timed, names, axes, along, [name for name in varied if name != along])


def _panels(rows: Sequence[Row], names: list[str], axes: Sequence[str], along: str, others: list[str]) -> Figure:
    groups = _grouped(rows, others)
    shown, data, layout, notes = groups[:MAX_PANELS], [], {}, []
    height = len(shown) * (_PANEL + _GAP) - _GAP
    scale, unit = time_unit(rows)
    for at, group in enumerate(shown):
        n, top = str(at + 1) if at else "", 1 - at * (_PANEL + _GAP) / height
        ordered = sorted(group, key=lambda row: row[along])
        traces = candidates(ordered, names, scale, lambda row: row[along], lambda row: point_of(row, axes))
        data += [trace | {"xaxis": f"x{n}", "yaxis": f"y{n}"} for trace in traces]
        layout[f"xaxis{n}"] = _size_axis(along, sorted({row[along] for row in rows})) | {"anchor": f"y{n}"}
        place = {"anchor": f"x{n}", "domain": [max(top - _PANEL / height, 0), top]}
        layout[f"yaxis{n}"] = time_axis(group, scale, unit) | place
        if others:
            notes.append(_note(_heading(point_of(group[0], others), at, len(shown), len(groups)), top))
    legend = style.LEGEND | {"y": 1 + (26 if others else 6) / height}
    return style.figure(one_legend(data), height + 120, **layout, annotations=notes, legend=legend, showlegend=True)


def _dots(rows: Sequence[Row], names: list[str], axes: Sequence[str], varied: Sequence[str]) -> Figure:
    groups = _grouped(rows, varied)
    shown, (scale, unit) = groups[:MAX_DOT_ROWS], time_unit(rows)
    places = {
        id(row): at + 0.7 * ((names.index(row["candidate"]) + 0.5) / len(names) - 0.5)
        for at, group in enumerate(shown)
        for row in group
    }
    kept = [row for group in shown for row in group]
    data = candidates(kept, names, scale, lambda row: places[id(row)], lambda row: point_of(row, axes))
    for trace in data:
        trace.update(x=trace["y"], y=trace["x"], error_x=trace.pop("error_y"), mode="markers")
    labels = ["<br>".join(plain(point_of(group[0], [name]), 22) for name in varied[:4]) for group in shown]
    if len(groups) > len(shown):
        unit += f", the first {len(shown)} of {len(groups):,} points"
    height = 120 + len(shown) * (20 + 14 * max(min(len(names), 8), len(varied[:4])))
    xaxis, yaxis = time_axis(kept, scale, unit), style.rows_axis(labels)
    return style.figure(one_legend(data), height, xaxis=xaxis, yaxis=yaxis, showlegend=True)


def candidates(
    rows: Sequence[Row], names: list[str], scale: float, place: Callable[[Row], Any], where: Callable[[Row], str]
) -> list[Trace]:
    """A line for each candidate. Its noisy times are hollow and joined to nothing."""

    def marks(found: list[Row]) -> tuple[list[Any], list[float]]:
        return [place(row) for row in found], [row["time_us"]["value"] / scale for row in found]

    def details(found: list[Row], colour: str) -> dict[str, Any]:
        times = [row["time_us"] for row in found]
        up, down = ([abs(time[end] - time["value"]) / scale for time in times] for end in ("high", "low"))
        error = {"type": "data", "array": up, "arrayminus": down, "color": colour, "thickness": 1.2, "width": 3}
        return {"error_y": error, "hovertext": [_hover(row, where(row)) for row in found]}

    data = []
    for index, name in enumerate(names):
        own, marker = [row for row in rows if row["candidate"] == name], style.marker(index, 8)
        if quiet := [row for row in own if not row["noisy"]]:
            line = {"color": marker["color"], "width": 2, "dash": ("solid", "dash", "dot")[index // 6 % 3]}
            looks = {"name": plain(name, 40), "marker": marker, "line": line, **details(quiet, marker["color"])}
            data.append(style.scatter(*marks(quiet), "lines+markers", legendgroup=f"{index}", **looks))
        if noisy := [row for row in own if row["noisy"]]:
            hollow = marker | {"symbol": f"{marker['symbol']}-open", "size": 10, "line": {"width": 2}}
            looks = {"name": f"{plain(name, 40)} (noisy)", "marker": hollow, **details(noisy, style.MUTED)}
            data.append(style.scatter(*marks(noisy), "markers", legendgroup=f"{index} noisy", **looks))
    return data


def one_legend(data: list[Trace]) -> list[Trace]:
    """Only the first trace of each group is listed."""
    first = {trace["legendgroup"]: trace for trace in reversed(data)}
    return [trace | {"showlegend": first[trace["legendgroup"]] is trace} for trace in data]


def time_unit(rows: Sequence[Row]) -> tuple[float, str]:
    """The microseconds in the unit that suits the shortest time, and the unit's name."""
    seconds, unit = units.time_unit(min(row["time_us"]["value"] for row in rows) / 1e6)
    return seconds * 1e6, unit


def time_axis(rows: Sequence[Row], scale: float, unit: str) -> dict[str, Any]:
    return style.log_axis(f"Time ({unit})", (row["time_us"][end] / scale for row in rows for end in ("low", "high")))


def _size_axis(name: str, values: list[float]) -> dict[str, Any]:
    ticks = {"tickvals": values, "ticktext": [f"{value:,.10g}" for value in values]} if len(values) <= 10 else {}
    if values[0] > 0 and 4 * values[0] <= values[-1] < 1e300:
        return style.log_axis(name, values, **ticks)
    return style.axis(name, type="linear", **ticks)


def _grouped(rows: Sequence[Row], axes: Sequence[str]) -> list[list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(repr([row.get(name) for name in axes]), []).append(row)
    return list(groups.values())


def _heading(point: str, at: int, shown: int, total: int) -> str:
    return f"<b>{plain(point, 60)}</b>" + f" ({at + 1} of {total:,}; the first {shown} are drawn)" * (total > shown)


def _note(text: str, y: float) -> dict[str, Any]:
    place = {"xref": "paper", "yref": "paper", "x": 0, "y": y, "xanchor": "left", "yanchor": "bottom"}
    return {"text": text, "showarrow": False, "font": {"color": style.TEXT}, **place}


def _hover(row: Row, where: str) -> str:
    value, low, high = (row["time_us"][key] / 1e6 for key in ("value", "low", "high"))
    compared = row["verdict"] not in (None, "baseline")
    speedup = f"{row['verdict']}: speed-up {units.ratio(row['speedup']['value'])}" if compared else ""
    time = f"{units.duration(value)} ({units.interval(low, high)})"
    return hover(row["candidate"], where, time, speedup, row["message"])


def standalone(figure: Figure) -> Figure:
    """A copy in the light theme's colours, for use outside the dashboard."""

    def resolved(value: Any, key: str = "") -> Any:
        if isinstance(value, Mapping):
            return {name: resolved(each, name) for name, each in value.items()}
        if isinstance(value, (list, tuple)):
            return [resolved(each, key) for each in value]
        return _light_theme().get(value, value) if key.endswith("color") else value

    return dict(resolved(figure))


@cache
def _light_theme() -> dict[str, str]:
    found = re.findall(r"(--[\w-]+): (?:light-dark\()?(#[0-9a-f]{6})", asset("dashboard.css").content.decode())
    return {f"var({name})": colour for name, colour in found}
