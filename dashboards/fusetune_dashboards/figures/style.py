"""What every figure shares. Colours are CSS variables, which the browser resolves for the current theme."""

import math
from collections.abc import Iterable
from typing import Any

from fusetune_core.types import spell

Figure = dict[str, Any]

TEXT, MUTED, LINE, CARD, NEUTRAL = (f"var(--{name})" for name in ("text", "muted", "line", "card", "neutral"))
SERIES = tuple(f"var(--series-{i})" for i in range(6))
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "star")
BLUE, ORANGE, GREEN, _, RED, _ = SERIES
LEGEND = {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "font": {"color": TEXT}}

# Plotly reads tags and entities in any text, "%{" in templates, and "$" as TeX.
_MARKUP = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "%": "&#37;", "$": "&#36;"})


def plain(value: object, limit: int = 80) -> str:
    """Text that Plotly shows as it is. Every name or message from a node goes through here."""
    text = " ".join(spell(value).split())
    return (text if len(text) <= limit else text[: limit - 1] + "…").translate(_MARKUP)


def hover(title: str, *lines: str) -> str:
    return "<br>".join((f"<b>{plain(title)}</b>", *(plain(line) for line in lines if line)))


def axis(title: str = "", **settings: Any) -> dict[str, Any]:
    return {
        "title": {"text": plain(title), "standoff": 10, "font": {"size": 12}},
        "automargin": True,
        "gridcolor": LINE,
        "linecolor": LINE,
        "zeroline": False,
        "ticks": "",
        "ticklabelstandoff": 5,
        **settings,
    }


def log_axis(title: str, values: Iterable[float], **settings: Any) -> dict[str, Any]:
    """A logarithmic axis around positive `values`, whose ticks are written in full."""
    logs = [math.log10(value) for value in values]
    margin = max((max(logs) - min(logs)) * 0.07, 0.05)
    low, high = min(logs) - margin, max(logs) + margin
    ticks = _ticks(low, high)
    labels = {"tickvals": ticks, "ticktext": [f"{tick:,.7g}" for tick in ticks]}
    return axis(title, **{"type": "log", "range": [low, high], **labels, **settings})


def _ticks(low: float, high: float) -> list[float]:
    """Round values between two powers of ten: evenly spaced if those are close, else by decades."""
    if high - low < 0.7:
        rough = (10**high - 10**low) / 7
        step = next(s for m in (1, 2, 5, 10) if (s := m * 10.0 ** math.floor(math.log10(rough))) >= rough)
        return [step * i for i in range(math.ceil(10**low / step), math.floor(10**high / step) + 1)]
    steps = (1,) if high - low > 3 else (1, 2, 5) if high - low > 1.2 else (1, 1.5, 2, 3, 5, 7)
    powers = range(max(math.floor(low), -300), min(math.ceil(high), 300), 1 + int((high - low) // 12))
    return [step * 10.0**power for power in powers for step in steps]


def named_axis(title: str, names: Iterable[str], **settings: Any) -> dict[str, Any]:
    """Categories at 0, 1, 2 and on, so that two that read alike stay apart. The names are already `plain`."""
    labels = list(names)
    ticks = {"tickvals": list(range(len(labels))), "ticktext": labels}
    return axis(title, **{"type": "linear", "showgrid": False, "fixedrange": True, **ticks, **settings})


def rows_axis(names: list[str]) -> dict[str, Any]:
    """A category for each row of a chart, the first at the top."""
    return named_axis("", names, range=[len(names) - 0.5, -0.5], tickfont={"color": TEXT})


def rule(x: float) -> dict[str, Any]:
    """A dotted line to read the other marks against."""
    line = {"color": MUTED, "width": 1.2, "dash": "dot"}
    return {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": line}


def scatter(x: Iterable[Any], y: Iterable[Any], mode: str, **settings: Any) -> dict[str, Any]:
    hoverinfo = "text" if "hovertext" in settings else "skip"
    named = {"showlegend": "name" in settings, "hoverinfo": hoverinfo}
    return {"type": "scatter", "x": list(x), "y": list(y), "mode": mode, **named, **settings}


def marker(series: int, size: float = 9) -> dict[str, Any]:
    """Series differ in shape as well as in colour."""
    series %= len(SERIES)
    return {"color": SERIES[series], "symbol": SYMBOLS[series], "size": size, "line": {"color": CARD, "width": 1}}


def noisy_points(x: Iterable[Any], y: Iterable[Any], **settings: Any) -> dict[str, Any]:
    """Results from a busy machine look the same in every figure: hollow, grey and joined to nothing."""
    hollow = {"color": MUTED, "symbol": "circle-open", "size": 10, "line": {"width": 2}}
    return scatter(x, y, "markers", name="Noisy", marker=hollow, **settings)


def figure(data: list[dict[str, Any]], height: int, **layout: Any) -> Figure:
    shared = {
        "height": height,
        "margin": {"l": 16, "r": 16, "t": 14, "b": 16},
        "paper_bgcolor": CARD,
        "plot_bgcolor": CARD,
        "font": {"color": MUTED, "size": 12},
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": CARD, "bordercolor": NEUTRAL, "font": {"color": TEXT, "size": 12}, "align": "left"},
        "legend": LEGEND,
        "modebar": {"bgcolor": CARD, "color": NEUTRAL, "activecolor": TEXT},
        "uirevision": "kept",  # a live update keeps the reader's zoom
    }
    return {"data": data, "layout": shared | layout}
