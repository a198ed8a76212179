"""`fusetune.verify`: does a table make the user's own step faster?"""

import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import fusetune_kernels as fk
from fusetune.stats.statistics import Interval, ratio_interval
from fusetune_core.errors import InputError
from fusetune_core.types import Device
from fusetune_kernels.kernel import Launch
from fusetune_kernels.runtime import dispatch, tables
from fusetune_kernels.runtime.reading import Sources

FEWEST_PAIRS = 8  # with fewer, no interval can exclude 1


@dataclass(frozen=True)
class Verification:
    """Times are seconds a step. `calls` counts one step's kernel calls by where their configs came from."""

    speedup: Interval
    seconds_without: float
    seconds_with: float
    calls: dict[str, int]
    kernel_share: float

    @property
    def verdict(self) -> str:
        return "faster" if self.speedup.low > 1 else "slower" if self.speedup.high < 1 else "no difference"

    def __str__(self) -> str:
        value, low, high = self.speedup
        gain = "no difference" if self.verdict == "no difference" else f"{value:.3f}× the speed"
        counts = ", ".join(f"{count:,} {source}" for source, count in self.calls.items())
        return (
            f"With the table: {gain} (95% interval {low:.3f} to {high:.3f}). A step takes "
            f"{self.seconds_with * 1e3:.4g} ms with it, and {self.seconds_without * 1e3:.4g} ms without.\n"
            f"Kernel calls in a step: {counts}.\n"
            f"Share of the step in kernels that can be tuned: {self.kernel_share:.0%}."
        )


def verify(
    step: Callable[[], object], table: Sources, *, pairs: int = 15, entries_from: str | Device | None = None
) -> Verification:
    """Times `step()` with the table and with none, in turn, and leaves the loaded table as it was.

    `table`, which may be a list of layers, and `entries_from` are as for `load_configs`.
    `step` is called about 3 times for each of the `pairs`, the same number on every rank. It should do the same work
    each time. The first call after each change of table is not timed, since it looks its configs up again.
    """
    if not callable(step):
        raise TypeError(f"step must be a function of no arguments, not {type(step).__name__}")
    if pairs < FEWEST_PAIRS:
        raise InputError(f"pairs must be at least {FEWEST_PAIRS}, or no difference could ever show")
    before = tables.loaded()
    try:
        fk.load_configs(table, entries_from=entries_from)
        sides, times = (None, tables.loaded()), (list[float](), list[float]())
        if sides[1] is None:
            raise InputError("verify needs a table: a file, a URL, a Table or a list of those")
        calls, share = _profile(step)
        # In the order 1 0, 0 1, 1 0, so that drift favours neither.
        for side in (side for pair in range(pairs) for side in ((1, 0), (0, 1))[pair % 2]):
            if tables.loaded() is not sides[side] or not times[side]:
                tables.switch(sides[side])
                step()
            times[side].append(_seconds(step))
    finally:
        tables.switch(before)
    without, with_ = map(statistics.median, times)
    return Verification(ratio_interval(*times), without, with_, calls, share)


def _seconds(step: Callable[[], object]) -> float:
    _wait()
    started = time.perf_counter()
    step()
    _wait()
    return time.perf_counter() - started


def _wait() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def _profile(step: Callable[[], object]) -> tuple[dict[str, int], float]:
    """One step's calls, and the share of it that their launches take. On a GPU, events time them."""
    spans: list[Callable[[], float]] = []
    inside = threading.local()

    def timed(launch: Launch) -> Launch:
        def timing(*args: Any) -> Any:
            if getattr(inside, "launch", False):  # one kernel calls another
                return launch(*args)
            device = next(arg for arg in args if isinstance(arg, torch.Tensor)).device
            inside.launch, stop = True, _stopwatch(device)
            try:
                return launch(*args)
            finally:
                inside.launch = False
                spans.append(stop())

        return timing

    with dispatch.instrumented(timed):
        step()
        spans.clear()
        with fk.trace() as calls:
            seconds = _seconds(step)
    counts = Counter(call.source for call in calls)
    by_source = {source: counts[source] for source in ("exact", "nearest", "default")}
    return by_source, min(sum(span() for span in spans) / seconds, 1.0)


def _stopwatch(device: torch.device) -> Callable[[], Callable[[], float]]:
    """Starts timing. The result stops it, and returns what reads the seconds once the device has caught up."""
    started = time.perf_counter()
    events = [torch.Event(device, enable_timing=True) for _ in range(2)] if device.index is not None else []
    if events:
        events[0].record()

    def stop() -> Callable[[], float]:
        seconds = time.perf_counter() - started
        if events:
            events[1].record()
        return lambda: events[0].elapsed_time(events[1]) / 1e3 if events else seconds

    return stop
