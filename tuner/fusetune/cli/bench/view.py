"""What `tune bench` shows: a progress bar, and its results in each format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from fusetune.cli.common import printable, say
from fusetune.microbench.result import Result, csv_of, markdown_text
from fusetune.select.benchmarks import Change
from fusetune_dashboards import units
from fusetune_dashboards.benchmarks import point_of


class Bar:
    """A bar on a terminal, and a line a point in a log. It draws only between points: the CPU may be the device."""

    def __init__(self, name: str) -> None:
        console, label = Console(stderr=True), TextColumn("{task.description}", markup=False)
        columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), label
        self._bar = Progress(*columns, console=console, auto_refresh=False, transient=True)
        self._name, self._live, self._done, self._total = printable(name), console.is_interactive, 0, 0
        self._task = self._bar.add_task(self._name, total=None)

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def began(self, total: int) -> None:
        self._total = total
        self._bar.update(self._task, total=total, refresh=True)

    def advance(self, point: Mapping[str, Any]) -> None:
        self._done += 1
        self._bar.update(self._task, completed=self._done, refresh=True)
        if not self._live:
            say(f"[{self._done}/{self._total}] {self._name} {point_of(point, list(point))}", err=True, verbatim=True)


@dataclass
class Report:
    """If there is a commit to compare `against`, `changes` has one for each of the result's rows."""

    against: str
    changes: list[Change] = field(default_factory=list)
    result: Result = field(init=False)

    def rows(self) -> list[dict[str, Any]]:
        rows = [{"benchmark": self.result.name, **row} for row in json.loads(self.result.to_json())]
        for row, change in zip(rows, self.changes, strict=False):
            row |= {"change": change.verdict, "slowdown": change.slowdown and change.slowdown.to_json()}
            row["basis"] = change.basis
        return rows

    def news(self) -> list[str]:
        lines = []
        for row, change in zip(self.rows(), self.changes, strict=False):
            if change.verdict not in ("same", "failing"):
                how = ""
                if slowdown := change.slowdown:
                    value, low, high = map(units.ratio, slowdown)
                    how = f"{value} the time ({low[:-1]}–{high[:-1]})"
                where = " at ".join(filter(None, (change.candidate, point_of(row, self.result.axes))))
                lines.append(f"{where}: {', '.join(filter(None, (change.verdict, how, change.basis)))}")
        return lines or ["no change beyond the noise"]


def render(reports: Sequence[Report], form: str) -> str:
    if form in ("json", "csv"):
        rows = [row for report in reports for row in report.rows()]
        return json.dumps(rows, indent=2) + "\n" if form == "json" else csv_of(rows)
    parts = []
    for report in reports:
        markdown = form == "markdown"
        parts.append(report.result.to_markdown().rstrip() if markdown else repr(report.result))
        if report.against:
            lines = (f"- {markdown_text(line)}" if markdown else f"  {line}" for line in report.news())
            parts.append("\n".join((f"Against {report.against}:", *lines)))
    return "\n\n".join(parts) + "\n"
