"""What `tune run` shows: progress on standard error, then the results."""

from __future__ import annotations

import math
import statistics
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from rich.console import Console
from rich.table import Column

from fusetune.cli.common import print_json, printable, say
from fusetune.cli.grid import say_wrapped
from fusetune.cli.problems import FIGURES, figures, option_defaults, print_problems
from fusetune_core.records import Study
from fusetune_core.types import Problem
from fusetune_dashboards import units

if TYPE_CHECKING:
    from fusetune.sweep.forecast import Forecast
    from fusetune.sweep.outcomes import Outcome, Report

LISTED = 20  # problems named under each heading; --json has them all
_REDRAW_SECONDS = 0.25


class Display:
    """A bar on a terminal, and a line a problem in a log. It draws only between trials: the CPU may be the device."""

    def __init__(self) -> None:
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

        console = Console(stderr=True)
        self._live = console.is_interactive
        label = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
        columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), label
        self._bar = Progress(*columns, console=console, auto_refresh=False, transient=True, expand=True)
        self._task = self._bar.add_task("starting", total=None)
        self._said: set[str] = set()
        self._drawn, self._lock = -math.inf, threading.Lock()

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def note(self, text: str) -> None:
        with self._lock:
            if text not in self._said:
                self._said.add(text)
                self._bar.console.out(printable(text), highlight=False)

    def began(self, total: int) -> None:
        self._bar.update(self._task, total=total, refresh=True)

    def trying(self, study: Study, done: int, trials: float) -> None:
        step = f"trial {done + 1}" + (f" of {trials}" if done < trials < math.inf else "")
        self._draw(description=printable(f"{step}: {_terse(study)}"))

    def updated(self, outcome: Outcome, settled: int, total: int) -> None:
        self._draw(completed=settled)
        if outcome.study and outcome.measured and not self._live:
            result = f", {units.duration(outcome.decision.time.value)}" if outcome.decision else ""
            result += " (noisy)" * bool(outcome.decision and outcome.decision.noise)
            say(f"[{settled}/{total}] {_terse(outcome.study)}: {outcome.state}{result}", err=True)

    def _draw(self, **changes: Any) -> None:
        due = time.monotonic() > self._drawn + _REDRAW_SECONDS
        self._bar.update(self._task, refresh=due, **changes)
        if due:
            self._drawn = time.monotonic()


def _terse(study: Study) -> Problem:
    """The problem without the options that are at their defaults."""
    usual = {(axis.name, axis.default) for axis in study.axes}
    return replace(study.problem, options=tuple(pair for pair in study.problem.options if pair not in usual))


def show_report(report: Report, *, out_of_time: bool) -> None:
    decided = [(o.study, o.decision, " *" * (o.state == "partial")) for o in report.outcomes if o.study and o.decision]
    for kernel, device in dict.fromkeys((study.problem.kernel, study.device) for study, *_ in decided):
        own = [each for each in decided if (each[0].problem.kernel, each[0].device) == (kernel, device)]
        problems, rows = [study.problem for study, *_ in own], [figures(*each) for each in own]
        defaults = option_defaults(axis for study, *_ in own for axis in study.axes)
        print_problems(f"{kernel} on {device}", problems, FIGURES, rows, defaults)
    quiet = [decision for _, decision, _ in decided if not decision.noise]
    _list("Skipped", report.having("skipped"))
    _list("Failed", report.having("failed"))
    _list("Not reached within the budget" if out_of_time else "Not reached", report.having("unreached"))
    if failures := sum((Counter(outcome.failures) for outcome in report.outcomes), Counter[str]()):
        counts = ", ".join(f"{count:,} {status}" for status, count in failures.most_common())
        say_wrapped(f"Configs that failed: {counts}. `tune explain` has their messages.")
    gains = [
        f"{units.ratio(statistics.geometric_mean(ratios))} over {name}"
        for name, ratios in (
            ("the default", [each.over_default.value for each in quiet if each.over_default]),
            ("eager PyTorch", [each.over_torch.value for each in quiet if each.over_torch]),
        )
        if ratios
    ]
    if gains:
        say_wrapped(f"Speed-up, geometric mean: {' and '.join(gains)}.")
    if picking := [each.autotune_seconds for each in report.outcomes if each.autotune_seconds is not None]:
        say_wrapped(
            "For a library's kernel, the default is the config that Triton's own timing picks. Picking took it "
            f"{sum(picking):.3g} s for {units.count(len(picking), 'problem')}, compiling aside."
        )
    if noisy := len(decided) - len(quiet):
        say_wrapped(
            f"Noisy: {noisy:,} of {units.count(len(decided), 'result')}. Do not trust those figures; the means leave "
            "them out. The same command times them again."
        )
    say_wrapped(_verdict(report))


def _verdict(report: Report) -> str:
    tuned, partial = len(report.having("tuned")), len(report.having("partial"))
    everything = units.count(len(report.outcomes), "problem")
    if tuned == len(report.outcomes) and not report.measured:
        return f"Nothing to measure: this sweep is already finished ({everything}). A larger --trials searches further."
    text = f"Tuned {tuned:,} of {everything}, with {units.count(report.measured, 'new trial')}."
    if partial:
        text += f" {partial:,} more (*) have a winner from a shorter search."
    return text + " The same command resumes." * bool(report.having("partial", "unreached"))


def _list(heading: str, outcomes: Sequence[Outcome]) -> None:
    if outcomes:
        say(f"{heading} ({len(outcomes):,}):")
    for outcome in outcomes[:LISTED]:
        problem = _terse(outcome.study) if outcome.study else outcome.problem
        say(f"  {problem}" + f": {outcome.reason}" * bool(outcome.reason))
    if len(outcomes) > LISTED:
        say(f"  and {len(outcomes) - LISTED:,} more; --json lists them all")


def show_forecast(forecast: Forecast, budget: float | None, *, as_json: bool) -> None:
    if as_json:
        problems = [
            {"problem": c.problem.to_json(), "trials": c.trials, "memory_bytes": c.memory, "seconds": c.seconds}
            for c in forecast.costs
        ]
        totals = {"seconds": forecast.seconds, "memory_bytes": forecast.memory}
        print_json({"format": 1, "device": forecast.device.to_json(), **totals, "problems": problems})
        return
    for kernel in dict.fromkeys(cost.problem.kernel for cost in forecast.costs):
        costs = [cost for cost in forecast.costs if cost.problem.kernel == kernel]
        rows = [(f"{cost.trials:,}", _memory(cost.memory), _span(cost.seconds)) for cost in costs]
        print_problems(kernel, [cost.problem for cost in costs], (">trials", ">memory", ">time"), rows)
    trials = units.count(sum(cost.trials for cost in forecast.costs), "trial")
    where = f"{forecast.devices} × {forecast.device}" if forecast.devices > 1 else forecast.device
    say(f"{units.count(len(forecast.costs), 'problem')}, up to {trials}, and {_memory(forecast.memory)} at the peak.")
    say(f"Very roughly {_span(forecast.seconds)} on {where}, from an empty database. Nothing was measured.")
    if budget is not None and budget < forecast.seconds:
        say(f"The budget will stop it at {_span(budget)}.")


def _memory(size: int) -> str:
    return f"{units.number(size / 1e9)} GB" if size >= 1e9 else f"{math.ceil(size / 1e6)} MB"


def _span(seconds: float) -> str:
    length, name = next((unit for unit in ((3600, "h"), (60, "min")) if seconds >= 2 * unit[0]), (1, "s"))
    return f"{seconds / length:,.0f} {name}"
