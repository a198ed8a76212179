"""What a benchmark returns, and its forms."""

import html
import json
import re
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

from fusetune.select.benchmarks import rows_of
from fusetune.select.csv import csv_line
from fusetune_core.records import Comparison, Run
from fusetune_dashboards import benchmarks as tables

_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~$@#!]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class Result:
    """`rows` has a dict for each candidate at each point. docs/microbenchmarks.md lists their keys."""

    def __init__(
        self, name: str, axes: list[str], run: Run | None, comparisons: Sequence[Comparison], points: Sequence[Any]
    ) -> None:
        self.name, self._run, self._comparisons = name, run, comparisons
        labels = [each.point for each in comparisons]
        self._fixed = [axis for axis in axes if len(axes) > 2 and all(p[axis] == labels[0][axis] for p in labels)]
        self.axes = [axis for axis in axes if axis not in self._fixed]  # those that get a column
        self._labelled: list[dict[str, Any]] = []  # with each axis's value as it is stored
        self.rows: list[dict[str, Any]] = []
        for comparison, point in zip(comparisons, points, strict=True):
            assert run is not None
            self._labelled += (rows := rows_of(comparison, run))
            self.rows += [row | {axis: point[axis] for axis in point if axis != "dtype"} for row in rows]

    def _title(self) -> str:
        if not self._comparisons or self._run is None:
            return f"{self.name} was not run"
        options, commit = self._comparisons[0].options, self._comparisons[0].commit
        at = f", at {commit.sha[:8]}{' with changes' * commit.dirty}" * bool(commit.sha)
        name = f"{self.name} {tables.point_of(self._comparisons[0].point, self._fixed)}".rstrip()
        return f"{name}: {options['pass']}, {options['cache']} cache, on {self._run.device}{at}"

    def _parts(self, escape: Any) -> tuple[str, list[str], list[bool], list[list[str]], list[str]]:
        """The title, the columns, which of them are aligned right, the cells, and the remarks."""

        def text(value: str) -> str:
            return str(escape(_CONTROL.sub(" ", value)))

        columns, rows = tables.table(self._labelled, self.axes)
        names, right = [text(each.removeprefix(">")) for each in columns], [each[0] == ">" for each in columns]
        remarks = [text(each) for each in tables.remarks(self._labelled, self.axes)]
        return text(self._title()), names, right, [list(map(text, row)) for row in rows], remarks

    def __repr__(self) -> str:
        title, names, right, rows, remarks = self._parts(str)
        widths = [max(map(cell_len, column)) for column in zip(names, *rows, strict=True)]

        def line(cells: Sequence[str]) -> str:
            pads = [" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)]
            return "  ".join(p + c if r else c + p for c, p, r in zip(cells, pads, right, strict=True)).rstrip()

        table = [line(names), line(["─" * width for width in widths]), *map(line, rows)] if rows else []
        return "\n".join([title, *table, *remarks])

    def to_markdown(self) -> str:
        title, names, right, rows, remarks = self._parts(markdown_text)
        lines = (f"| {' | '.join(row)} |" for row in (names, ["--:" if each else "---" for each in right], *rows))
        return "\n\n".join(filter(None, (title, "\n".join(lines), "\n".join(f"- {each}" for each in remarks)))) + "\n"

    def to_csv(self) -> str:
        """An interval takes three columns, such as `time_us`, `time_us_low` and `time_us_high`."""
        return csv_of(self._labelled)

    def to_json(self) -> str:
        """The rows, as a JSON list."""
        return json.dumps(self._labelled, indent=2, allow_nan=False)

    def to_figure(self) -> Any:
        """A `plotly.graph_objects.Figure`."""
        from plotly.graph_objects import Figure

        from fusetune_dashboards.figures.benchmarks import across_sizes, standalone

        return Figure(standalone(across_sizes(self._labelled, self.axes)))

    def _repr_html_(self) -> str:
        title, names, right, rows, remarks = self._parts(html.escape)
        sides = [f' style="padding: 0.2em 0.6em; text-align: {"right" if each else "left"}"' for each in right]

        def line(tag: str, cells: Sequence[str]) -> str:
            return "".join(("<tr>", *(f"<{tag}{s}>{c}</{tag}>" for c, s in zip(cells, sides, strict=True)), "</tr>"))

        body, notes = "".join(line("td", row) for row in rows), "".join(f"<p>{each}</p>" for each in remarks)
        return f"<p>{title}</p><table><thead>{line('th', names)}</thead><tbody>{body}</tbody></table>{notes}"

    def _ipython_display_(self) -> None:
        from IPython import get_ipython
        from IPython.display import display

        display({"text/plain": repr(self), "text/html": self._repr_html_()}, raw=True)
        if hasattr(get_ipython(), "kernel"):  # in a terminal, Plotly would open a browser
            display(self.to_figure())


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", text)


def csv_of(rows: Sequence[dict[str, Any]]) -> str:
    flat: list[dict[str, Any]] = [{} for _ in rows]
    for row, cells in zip(rows, flat, strict=True):
        for key, value in row.items():
            if key in ("time_us", "speedup", "slowdown"):
                value = value or {}
                cells |= {key: value.get("value"), f"{key}_low": value.get("low"), f"{key}_high": value.get("high")}
            else:
                cells[key] = value
    names = list(dict.fromkeys(key for cells in flat for key in cells))
    return "".join(map(csv_line, [names, *(map(cells.get, names) for cells in flat)]))
