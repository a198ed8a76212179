"""Figures of a benchmark's candidates across sizes."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

from fusetune_dashboards import units
from fusetune_dashboards.assets import asset
from fusetune_dashboards.benchmarks import Row, point_of
from fusetune_dashboards.figures import style
from fusetune_dashboards.figures.style import Figure, hover, plain

MAX_PANELS = 12
MAX_DOT_ROWS = 60
_PANEL, _GAP = 220, 70  # pixels: a panel's height, and the room between two for ticks and a heading

T = TypeVar("T")
Trace = dict[str, Any]


class Mark(NamedTuple):
    """A timed row at its place along the horizontal axis. `flag` is noisy, dirty or nothing."""

    row: Row
    place: float
    where: str
    flag: str
    link: str = ""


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
        traces = candidates([_mark(row, row[along], axes) for row in ordered], names, scale)
        data += [trace | {"xaxis": f"x{n}", "yaxis": f"y{n}"} for trace in traces]
        layout[f"xaxis{n}"] = _size_axis(along, sorted({row[along] for row in rows})) | {"anchor": f"y{n}"}
        place = {"anchor": f"x{n}", "domain": [max(top - _PANEL / height, 0), top]}
        layout[f"yaxis{n}"] = time_axis(group, scale, unit) | place
        if others:
            notes.append(_note(_heading(" ".join(_labels(group[0], others)), at, len(shown), len(groups)), top))
    legend = style.LEGEND | {"y": 1 + (26 if others else 6) / height}
    return style.figure(one_legend(data), height + 120, **layout, annotations=notes, legend=legend, showlegend=True)


def _dots(rows: Sequence[Row], names: list[str], axes: Sequence[str], varied: Sequence[str]) -> Figure:
    groups = _grouped(rows, varied)
    shown, (scale, unit) = groups[:MAX_DOT_ROWS], time_unit(rows)
    offsets = {name: 0.7 * ((index + 0.5) / len(names) - 0.5) for index, name in enumerate(names)}
    marks = [_mark(row, at + offsets[row["candidate"]], axes) for at, group in enumerate(shown) for row in group]
    data = candidates(marks, names, scale)
    for trace in data:
        trace.update(x=trace["y"], y=trace["x"], error_x=trace.pop("error_y"), mode="markers")
    labels = ["<br>".join(_labels(group[0], varied)) for group in shown]
    if len(groups) > len(shown):
        unit += f", the first {len(shown)} of {len(groups):,} points"
    height = 120 + len(shown) * (20 + 14 * max(min(len(names), 8), len(varied)))
    xaxis, yaxis = time_axis([mark.row for mark in marks], scale, unit), style.rows_axis(labels)
    across = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "line": {"color": style.LINE, "width": 1}}
    rules = [across | {"y0": at - 0.5, "y1": at - 0.5} for at in range(1, len(shown))]
    return style.figure(one_legend(data), height, xaxis=xaxis, yaxis=yaxis, shapes=rules, showlegend=True)


def candidates(marks: Sequence[Mark], names: list[str], scale: float) -> list[Trace]:
    """A line for each candidate. A flagged time is hollow and joined to nothing.

    Flagged times share one entry of the legend, unless their candidate has no line to name it.
    """
    data, lines = [], _by(marks, lambda mark: (mark.row["candidate"], mark.flag))
    for index, name in enumerate(names):
        marker = style.marker(index, 8)
        line = {"color": marker["color"], "width": 2, "dash": ("solid", "dash", "dot")[index // 6 % 3]}
        for flag, symbol in ("", marker["symbol"]), ("noisy", f"{marker['symbol']}-open"), ("dirty", "x-open"):
            if not (found := lines.get((name, flag))):
                continue
            times = [mark.row["time_us"] for mark in found]
            up, down = ([abs(time[end] - time["value"]) / scale for time in times] for end in ("high", "low"))
            shared = flag if (name, "") in lines else ""
            trace = style.scatter(
                (mark.place for mark in found),
                (time["value"] / scale for time in times),
                "markers" if flag else "lines+markers",
                name=shared.capitalize() or plain(name, 40) + f" ({flag})" * bool(flag),
                legendgroup=shared or f"{index} {flag}",
                marker=marker | {"symbol": symbol, "size": 11, "line": {"width": 1.5}} if flag else marker,
                line=line,
                error_y={"array": up, "arrayminus": down, "color": marker["color"], "thickness": 1.2, "width": 3},
                hovertext=[_hover(mark.row, mark.where) for mark in found],
                customdata=[mark.link for mark in found],
            )
            data.append(trace)
    return data


def one_legend(data: list[Trace]) -> list[Trace]:
    """Only the first trace of each group is listed."""
    first = {trace["legendgroup"]: trace for trace in reversed(data)}
    return [trace | {"showlegend": first[trace["legendgroup"]] is trace} for trace in data]


def _mark(row: Row, place: float, axes: Sequence[str]) -> Mark:
    return Mark(row, place, point_of(row, axes), "noisy" * row["noisy"])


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
    return list(_by(rows, lambda row: repr([row.get(name) for name in axes])).values())


def _by(items: Sequence[T], key: Callable[[T], Hashable]) -> dict[Hashable, list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _labels(row: Row, axes: Sequence[str]) -> list[str]:
    return [f"{plain(name, 16)}={plain(row[name], 24)}" for name in axes if name in row]


def _heading(point: str, at: int, shown: int, total: int) -> str:
    return f"<b>{point}</b>" + f" ({at + 1} of {total:,}; the first {shown} are drawn)" * (total > shown)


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
