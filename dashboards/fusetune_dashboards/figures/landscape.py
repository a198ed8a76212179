"""Figures over many problems of one kernel on one device: where it is slow."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from plotly.colors import diverging, sequential

from fusetune_core.types import Scalar, spell
from fusetune_dashboards import units
from fusetune_dashboards.figures import style
from fusetune_dashboards.figures.style import Figure, hover, plain

MAX_LABELLED_CELLS = 200


class Metric(NamedTuple):
    """What a heat map shows. A ratio is coloured on both sides of 1; anything else from dark (slow) to bright."""

    name: str
    text: Callable[[float | None], str]
    is_ratio: bool = False
    higher_is_faster: bool = True


METRICS = {
    "bytes_per_s": Metric("Bandwidth", units.bandwidth),
    "flops_per_s": Metric("Throughput", units.throughput),
    "time": Metric("Time", units.duration, higher_is_faster=False),
    "over_default": Metric("Speed-up over the default", units.ratio, is_ratio=True),
    "over_torch": Metric("Speed-up over eager PyTorch", units.ratio, is_ratio=True),
}


class Cell(NamedTuple):
    x: Scalar
    y: Scalar
    value: float | None  # None if all of its problems are noisy
    problems: int
    link: str
    noisy: int = 0  # more problems, which the value leaves out


class Step(NamedTuple):
    """One size on a scaling curve, in seconds."""

    size: float
    time: float
    torch_time: float | None
    link: str
    noisy: bool = False


class Dot(NamedTuple):
    """One problem under the roofline."""

    lines: Sequence[str]
    dtype: str
    bytes: int
    flops: int
    time: float
    link: str
    noisy: bool = False


def heat_map(
    x: str, xs: Sequence[Scalar], y: str, ys: Sequence[Scalar], cells: Sequence[Cell], metric: Metric
) -> Figure | None:
    """Colour follows the logarithm, as the values span orders of magnitude. Unmeasured cells stay blank.

    A cell whose problems are all noisy has a mark and no colour.
    """
    if not cells:
        return None
    found = {(cell.x, cell.y): cell for cell in cells if cell.value}

    def grid(read: Callable[[Cell], Any], blank: Any = "") -> list[list[Any]]:
        return [[read(found[i, j]) if (i, j) in found else blank for i in xs] for j in ys]

    def label(cell: Cell) -> str:
        noisy = f", {cell.noisy:,} noisy" * bool(cell.noisy)
        return f"<b>{metric.text(cell.value)}</b><br>{units.count(cell.problems, 'problem')}{noisy}"

    def describe(cell: Cell) -> str:
        basis = f"geometric mean of {cell.problems:,} problems" if cell.problems > 1 else "one problem"
        basis += f"; {cell.noisy:,} noisy left out" * bool(cell.noisy)
        return hover(f"{metric.name}: {metric.text(cell.value)}", f"{x} {spell(cell.x)}, {y} {spell(cell.y)}", basis)

    logs = [math.log2(cell.value) for cell in cells if cell.value] or [0.0]
    if metric.is_ratio:
        reach = max(0.25, *map(abs, logs))
        low, high, colours = -reach, reach, diverging.RdBu[1:-1]
    else:
        low, high, colours = min(logs) - 0.01, max(logs) + 0.01, sequential.Viridis
    ticks = [low + (high - low) * i / 4 for i in range(5)]
    trace = {
        "type": "heatmap",
        "z": grid(lambda cell: cell.value and math.log2(cell.value), None),
        "text": grid(label),
        "texttemplate": "%{text}" if len(xs) <= 12 and len(xs) * len(ys) <= MAX_LABELLED_CELLS else "",
        "textfont": {"size": 12},
        "hovertext": grid(describe),
        "hoverinfo": "text",
        "hoverongaps": False,
        "customdata": grid(lambda cell: cell.link),
        "xgap": 3,
        "ygap": 3,
        "showscale": bool(found),
        "zmin": low,
        "zmax": high,
        "colorscale": _scale(colours),
        "reversescale": not metric.higher_is_faster,
        "colorbar": _colour_bar(ticks, [metric.text(2**tick) for tick in ticks]),
    }
    data = [trace]
    ranges: list[dict[str, Any]] = [{}, {}]
    if noisy := [cell for cell in cells if not cell.value]:
        texts = [hover("Noisy: no figure", f"{x} {spell(cell.x)}, {y} {spell(cell.y)}") for cell in noisy]
        places = [xs.index(cell.x) for cell in noisy], [ys.index(cell.y) for cell in noisy]
        data.append(style.noisy_points(*places, hovertext=texts, customdata=[cell.link for cell in noisy]))
        ranges = [{"range": [-0.5, len(side) - 0.5]} for side in (xs, ys)]
    return style.figure(
        data,
        showlegend=bool(noisy),
        height=max(270, min(90 + 62 * len(ys), 720)),
        xaxis=style.named_axis(x, (plain(value, 20) for value in xs), tickfont={"color": style.TEXT}, **ranges[0]),
        yaxis=style.named_axis(y, (plain(value, 20) for value in ys), tickfont={"color": style.TEXT}, **ranges[1]),
    )


def _scale(colours: Sequence[str]) -> list[list[Any]]:
    return [[i / (len(colours) - 1), colour] for i, colour in enumerate(colours)]


def _colour_bar(ticks: Sequence[float], labels: Sequence[str]) -> dict[str, Any]:
    return {"tickvals": ticks, "ticktext": [f" {label}" for label in labels], "thickness": 12, "outlinewidth": 0}


def scaling(axis: str, curves: Mapping[str, Sequence[Step]]) -> Figure | None:
    """Time against one size: the winner solid, PyTorch dotted. Along a curve every other axis is fixed."""
    steps = [step for curve in curves.values() for step in curve]
    if not steps:
        return None
    times = [time for step in steps for time in (step.time, not step.noisy and step.torch_time) if time]
    scale, unit = units.time_unit(min(times))
    data = []
    for i, (name, whole) in enumerate(curves.items()):
        curve = [step for step in whole if not step.noisy]
        sizes = [step.size for step in curve]
        shared = {
            "legendgroup": str(i),
            "customdata": [step.link for step in curve],
            "hovertext": [
                hover(
                    f"{axis} {spell(step.size)}",
                    name,
                    f"winner {units.duration(step.time)}, PyTorch {units.duration(step.torch_time)}",
                )
                for step in curve
            ],
        }
        line = {"color": style.SERIES[i % len(style.SERIES)], "width": 2}
        torch = (step.torch_time and step.torch_time / scale for step in curve)
        tuned = (step.time / scale for step in curve)
        data += [
            style.scatter(sizes, torch, "lines", line=line | {"dash": "dot", "width": 1.5}, **shared),
            style.scatter(
                sizes, tuned, "lines+markers", name=plain(name, 48), line=line, marker=style.marker(i), **shared
            ),
        ]
    data.append(style.scatter([None], [None], "lines", name="PyTorch", line={"color": style.MUTED, "dash": "dot"}))
    if noisy := [(name, step) for name, curve in curves.items() for step in curve if step.noisy]:
        texts = [hover(f"{axis} {spell(s.size)}", name, f"noisy: {units.duration(s.time)}") for name, s in noisy]
        places = [step.size for _, step in noisy], [step.time / scale for _, step in noisy]
        data.append(style.noisy_points(*places, hovertext=texts, customdata=[step.link for _, step in noisy]))
    sizes = sorted({step.size for step in steps})
    ticks = {"tickvals": sizes, "ticktext": [f"{size:,}" for size in sizes]} if len(sizes) <= 10 else {}
    return style.figure(
        data,
        height=max(400, 280 + 36 * len(curves)),  # on a narrow screen the legend takes a line for each
        xaxis=style.log_axis(
            f"{axis} (count)" if all(isinstance(size, int) for size in sizes) else axis, sizes, **ticks
        ),
        yaxis=style.log_axis(f"Time a call ({unit})", (time / scale for time in times)),
    )


def roofline(dots: Sequence[Dot], peak_bytes_per_s: float | None, peak_flops: Mapping[str, float]) -> Figure | None:
    """Throughput against arithmetic intensity, under the device's measured copy and matrix-product speeds."""
    dots = [dot for dot in dots if dot.bytes and dot.flops]
    if not dots:
        return None
    intensities = [dot.flops / dot.bytes for dot in dots]
    left, right = min(intensities) / 3, max(intensities) * 3
    heights = [dot.flops / dot.time / 1e9 for dot in dots]
    data = []
    if peak_bytes_per_s:
        slope = [peak_bytes_per_s * x / 1e9 for x in (left, right)]
        heights.append(min(peak_bytes_per_s * max(intensities), max(peak_flops.values(), default=math.inf)) / 1e9)
        name = f"Copy, {units.bandwidth(peak_bytes_per_s)}"
        data.append(style.scatter((left, right), slope, "lines", name=name, line={"color": style.MUTED, "width": 2}))
    for i, dtype in enumerate(sorted({dot.dtype for dot in dots})):
        own = [dot for dot in dots if dot.dtype == dtype and not dot.noisy]
        data.append(
            style.scatter(
                (dot.flops / dot.bytes for dot in own),
                (dot.flops / dot.time / 1e9 for dot in own),
                "markers",
                name=plain(dtype, 20),
                marker=style.marker(i),
                hovertext=[hover(_rates(dot, peak_bytes_per_s), *dot.lines) for dot in own],
                customdata=[dot.link for dot in own],
            )
        )
        if peak := peak_flops.get(dtype):
            ridge = max(left, peak / peak_bytes_per_s) if peak_bytes_per_s else left
            if ridge < right:
                heights.append(peak / 1e9)
                name = f"{plain(dtype, 20)} matmul, {units.throughput(peak)}"
                line = {"color": style.marker(i)["color"], "width": 2, "dash": "dash"}
                data.append(style.scatter((ridge, right), [peak / 1e9] * 2, "lines", name=name, line=line))
    if noisy := [dot for dot in dots if dot.noisy]:
        texts = [hover(f"Noisy: {_rates(dot, None)}", *dot.lines) for dot in noisy]
        places = [dot.flops / dot.bytes for dot in noisy], [dot.flops / dot.time / 1e9 for dot in noisy]
        data.append(style.noisy_points(*places, hovertext=texts, customdata=[dot.link for dot in noisy]))
    return style.figure(
        data,
        height=400,
        xaxis=style.log_axis("Arithmetic intensity (FLOP/byte)", (left * 1.3, right / 1.3)),
        yaxis=style.log_axis("Throughput (GFLOP/s)", (*heights, max(heights) * 1.3)),
        showlegend=True,
    )


def _rates(dot: Dot, peak_bytes_per_s: float | None) -> str:
    share = f" ({dot.bytes / dot.time / peak_bytes_per_s:.0%} of a copy)" if peak_bytes_per_s else ""
    return f"{units.throughput(dot.flops / dot.time)}, {units.bandwidth(dot.bytes / dot.time)}{share}"
