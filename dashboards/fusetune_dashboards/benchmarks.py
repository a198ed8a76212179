"""A benchmark's rows as the cells of a table, which are the same in a terminal, a notebook and a page."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusetune_core.types import spell
from fusetune_dashboards import units

Row = Mapping[str, Any]


def _time(row: Row) -> str:
    if not (time := row["time_us"]):
        return ""
    scale, unit = units.time_unit(time["value"] / 1e6)
    value, low, high = (units.number(time[key] / 1e6 / scale) for key in ("value", "low", "high"))
    return f"{value} {unit} ({low}–{high})"


def _speedup(row: Row) -> str:
    if row["verdict"] in (None, "baseline"):
        return row["verdict"] or ""
    value, low, high = (units.ratio(row["speedup"][key]) for key in ("value", "low", "high"))
    return f"{'tie' if row['verdict'] == 'tie' else value} ({low[:-1]}–{high[:-1]})"


def _status(row: Row) -> str:
    flags = ["noisy"] * row["noisy"] + ["unchecked"] * (row["status"] == "ok" and not row["checked"])
    return ", ".join([row["status"], *flags])


def _size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{units.number(size / 1024**power)} {' KMG'[power]}iB" if power else f"{size} B"


def _known(key: str, show: Callable[[Any], str]) -> Callable[[Row], str]:
    return lambda row: "" if row[key] is None else show(row[key])


_COLUMNS = {
    "status": _status,
    ">time": _time,
    ">speed-up": _speedup,
    ">peak memory": _known("peak_bytes", lambda size: _size(int(size))),
    ">GB/s": _known("gb_per_s", units.number),
    ">GFLOP/s": _known("flops_per_s", lambda rate: units.number(rate / 1e9)),
    ">roofline": _known("roofline", "{:.0%}".format),
}


def table(rows: Sequence[Row], axes: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    """The columns that hold anything, and the cells. A column whose name starts with ">" is aligned right."""
    columns = [(name, [spell(row.get(name, "")) for row in rows]) for name in (*axes, "candidate")]
    columns += [(name, [cell(row) for row in rows]) for name, cell in _COLUMNS.items()]
    kept = [(name, cells) for name, cells in columns if any(cells)]
    return [name for name, _ in kept], [[cells[at] or units.MISSING for _, cells in kept] for at in range(len(rows))]


def point_of(row: Row, axes: Sequence[str]) -> str:
    return " ".join(f"{name}={spell(row[name])}" for name in axes if name in row)


def remarks(rows: Sequence[Row], axes: Sequence[str]) -> list[str]:
    """Each message once, with the rows that it is about."""
    about: dict[str, list[Row]] = {}
    for row in rows:
        if row["message"]:
            about.setdefault(row["message"], []).append(row)
    lines = []
    for message, found in about.items():
        names = ", ".join(dict.fromkeys(row["candidate"] for row in found))
        points = list(dict.fromkeys(point_of(row, axes) for row in found))
        where = f" at {points[0] if len(points) == 1 else f'{len(points)} points'}" * bool(points[0])
        lines.append(f"{names}{where}: {' '.join(message.split())}")
    return lines
