"""What `tune bench` adds to a benchmark's run: its flags, a progress bar, and the comparison with another commit."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import FrameType

from fusetune.cli.bench.view import Bar, Report
from fusetune.cli.common import notice
from fusetune.microbench import git, script
from fusetune.microbench.result import Result
from fusetune.microbench.session import Benchmark, Location, Session
from fusetune.select.benchmarks import changes, standing
from fusetune.store import open_store
from fusetune.store.creating import open_or_create
from fusetune_core.errors import InputError
from fusetune_core.records import Comparison, Run

ATTEMPTS = 3  # a regression must show in this many rounds running


class CommandSession(Session):
    def __init__(self, db: str, device: str | None, timeout: float | None, force: bool) -> None:
        self.db, self.force, self._device, self._timeout = db, force, device, timeout
        self.reports: list[Report] = []
        self._flags: Mapping[str, Sequence[str]] = {}
        self._wanted, self._against = "", ""
        self._met: dict[str, list[str]] = {}  # each benchmark's axes
        self._calls: Counter[str] = Counter()
        self._stored: list[tuple[Comparison, Run]] = []

    def compare_with(self, reference: str | None, file: Path | None) -> None:
        if reference is None:
            return
        self._against = (sha := git.resolve(reference, file))[:8]
        with open_store(self.db) as store:
            found = store.benchmarks.at_commit(sha)
        self._stored = [(comparison, run) for comparison, run in found if not comparison.commit.dirty]
        if not self._stored:
            held = "only results with uncommitted changes" if found else "no results"
            raise InputError(
                f"the database has {held} for {reference} ({self._against}). Check it out, and run `tune bench` there"
            )

    def run_target(self, target: str, flags: Mapping[str, Sequence[str]], against: str | None) -> None:
        (path, self._wanted), self._flags = script.split_target(target), flags
        defined = script.functions_in(path)
        self.compare_with(against, path)

        def not_yet_called() -> list[str]:
            usual = [name for name in defined if name.startswith("bench") and not self._met]
            return [] if self.reports else [self._wanted] if self._wanted in defined else usual

        script.run_file(path, self, not_yet_called)
        if not self.reports:
            listed = "; ".join(f"{name} ({', '.join(axes) or 'no axes'})" for name, axes in self._met.items())
            asked = [f"the name {self._wanted}"] * bool(self._wanted) + [f"an axis {name}" for name in flags]
            if not listed:
                raise InputError(f"{path} does not call fusetune.bench, and neither does a bench...() function in it")
            raise InputError(f"no benchmark in {path} has {' and '.join(asked)}. It has: {listed}")

    def _is_wanted(self, name: str) -> bool:
        """By its name, with or without the file's, or by a function that it is called from."""
        frame: FrameType | None = sys._getframe()
        while frame and not (frame.f_code.co_name == self._wanted and frame.f_globals["__name__"] == "__main__"):
            frame = frame.f_back
        return frame is not None or self._wanted in ("", name, name.partition(":")[2], name.rpartition(" #")[0])

    def run(self, benchmark: Benchmark, *, device: str | None, timeout: float | None, db: Location) -> Result:
        if benchmark.file is not None:  # two calls of one name must not share a history
            self._calls[name := benchmark.name] += 1
            benchmark.name += f" #{self._calls[name]}" * (self._calls[name] > 1)
        self._met[benchmark.name] = list(benchmark.axes)
        axes = {name.replace("-", "_"): name for name in ("dtype", *benchmark.axes)}
        if not (self._is_wanted(benchmark.name) and self._flags.keys() <= axes.keys()):
            return Result(benchmark.name, [], None, [], [])
        benchmark.replace_axes({axes[name]: texts for name, texts in self._flags.items()})
        open_or_create(self.db, notice).close()
        self._report = Report(self._against)
        with Bar(benchmark.name) as self._bar:
            result = super().run(benchmark, device=self._device or device, timeout=self._timeout or timeout, db=self.db)
        self._report.result = result
        self.reports.append(self._report)
        return result

    def began(self, benchmark: Benchmark, run: Run, points: int) -> None:
        self._before = standing(each for each, its in self._stored if its.device == run.device)
        self._points, self._varied = points, [name for name, values in benchmark.axes.items() if len(values) > 1]
        self._bar.began(points)

    def take(self, measure: Callable[[], Comparison]) -> Comparison:
        for _ in range(ATTEMPTS):
            comparison = measure()
            found = changes(self._before.get(comparison.key), comparison, self._points) if self._against else []
            if not any(each.slowdown and each.verdict in ("regressed", "cannot tell") for each in found):
                break
        self._report.changes += found
        self._bar.advance({name: comparison.point[name] for name in self._varied})
        return comparison

    def count(self, verdict: str) -> int:
        return sum(each.verdict == verdict for report in self.reports for each in report.changes)

    def verdict(self) -> str:
        counts = Counter(each.verdict for report in self.reports for each in report.changes)
        if counts and counts.keys() <= {"new", "failing"} and counts["new"]:
            raise InputError(f"nothing stored for {self._against} has these benchmarks, points and device")
        listed = ", ".join(f"{count:,} {verdict}" for verdict, count in sorted(counts.items()))
        return listed and f"Against {self._against}: {listed}."
