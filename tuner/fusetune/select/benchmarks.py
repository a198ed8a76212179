"""What a benchmark's samples say: a row for each candidate, and what changed between two measurements."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fusetune.stats.statistics import Interval, median_interval, unpaired_ratio
from fusetune.stats.verdict import ERROR_RATE, MARGIN, Comparisons
from fusetune_core.records import CODE, PEAK_BYTES, UNCHECKED, Comparison, Round, Run, Trial

Row = dict[str, Any]

FIELDS = (  # of a row, after the candidate and the axes
    *("status", "time_us", "speedup", "verdict", "peak_bytes", "gb_per_s", "flops_per_s", "roofline"),
    *("checked", "noisy", "message"),
)
STEP = 0.05  # the least change between two measurements that counts: identical code differs from process to process


def rows_of(comparison: Comparison, run: Run) -> list[Row]:
    """`verdict` is baseline, faster, slower or tie, or None where there is no speed-up."""
    timed, first, rows = Comparisons(Round(comparison.run_id, comparison.trials)), comparison.trials[0], []
    for trial in comparison.trials:
        config, ok = trial.config, trial.status == "ok"
        row = {"candidate": config.implementation, **comparison.point, **dict.fromkeys(FIELDS), "status": trial.status}
        unchecked, noise = trial.notes.get(UNCHECKED), comparison.noise * ok
        notes = trial.message, unchecked and f"not checked: {unchecked}", noise and f"noisy: {noise}"
        row |= {"checked": not unchecked and trial.status in ("ok", "wrong"), "noisy": bool(noise)}
        row["message"] = "; ".join(str(note) for note in notes if note)
        if ok:
            row |= {"time_us": timed.times[config].to_json(1e6), "peak_bytes": trial.notes.get(PEAK_BYTES)}
            row |= _rates(comparison, run, timed.times[config].value)
        if ok and first.status == "ok":
            row["speedup"] = timed.speedup(config, first.config).to_json()
            faster, slower = timed.beats(config, first.config), timed.beats(first.config, config)
            row["verdict"] = "baseline" if trial is first else "faster" if faster else "slower" if slower else "tie"
        rows.append(row)
    return rows


def _rates(comparison: Comparison, run: Run, seconds: float) -> Row:
    """The share of the roofline is the time that the tighter of its two ceilings allows, over the time taken."""
    moved, flops = comparison.bytes, comparison.flops
    ceilings = (moved, run.peak_bytes_per_s), (flops, run.peak_flops.get(str(comparison.point.get("dtype"))))
    least = [work / peak if peak else None for work, peak in ceilings if work]
    return {
        "gb_per_s": None if moved is None else moved / seconds / 1e9,
        "flops_per_s": None if flops is None else flops / seconds,
        "roofline": max(filter(None, least)) / seconds if least and all(least) else None,
    }


@dataclass(frozen=True)
class Change:
    """`slowdown` is a candidate's time after over its time before, and `basis` says how that was judged."""

    candidate: str
    verdict: Literal["regressed", "improved", "same", "cannot tell", "new", "fixed", "failing"]
    slowdown: Interval | None = None
    basis: str = ""

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "slowdown": self.slowdown and self.slowdown.to_json()}


def changes(before: Comparison | None, after: Comparison, judged: int = 1) -> list[Change]:
    """One for each candidate of `after`. The intervals hold for `judged` points at once.

    A machine's speed drifts, so times are taken relative to the first candidate whose code is unchanged.
    """
    old = before.candidates if before else {}
    both = {name: (old[name], new) for name, new in after.candidates.items() if name in old}
    timed = {name: pair for name, pair in both.items() if all(trial.samples for trial in pair)}
    anchor = next((name for name, (a, b) in timed.items() if (a.notes.get(CODE) or None) == b.notes.get(CODE, "")), "")
    confidence = 1 - ERROR_RATE / (judged * max(len(timed) - bool(anchor), 1))

    def change(name: str, new: Trial) -> Change:
        if before is None or name not in both:
            return Change(name, "new" if new.samples else "failing")
        if name not in timed:
            if not old[name].samples:
                return Change(name, "fixed" if new.samples else "failing")
            unsure = new.status == "timeout" and after.noise
            return Change(name, "cannot tell" if unsure else "regressed", basis=f"its status is now {new.status}")
        if name == anchor:
            return Change(name, "same", basis="its code is unchanged, so it sets the scale")
        if anchor:
            slowdown = _relative(timed[name], [trial.samples for trial in timed[anchor]], confidence)
            basis, margin = f"relative to {anchor}", MARGIN
        else:
            slowdown, basis, margin = _absolute(timed[name], before, after, confidence), "by its own time", STEP
        if noise := after.noise or before.noise:
            return Change(name, "cannot tell", slowdown, noise)
        slower, faster = (each.low > 1 + margin and each.value > 1 + STEP for each in (slowdown, slowdown.inverse()))
        return Change(name, "regressed" if slower else "improved" if faster else "same", slowdown, basis)

    return [change(name, trial) for name, trial in after.candidates.items()]


def _relative(trials: Iterable[Trial], scales: Iterable[tuple[float, ...]], confidence: float) -> Interval:
    old, new = (list(np.divide(trial.samples, scale)) for trial, scale in zip(trials, scales, strict=True))
    return unpaired_ratio(new, old, confidence)


def _absolute(trials: tuple[Trial, Trial], before: Comparison, after: Comparison, confidence: float) -> Interval:
    """A candidate may or may not drift as the yardstick does, so the interval covers both."""
    plain = unpaired_ratio(trials[1].samples, trials[0].samples, confidence)
    if not (before.yardstick and after.yardstick):
        return plain
    scaled = _relative(trials, (before.yardstick, after.yardstick), confidence)
    value = median_interval([plain.value, 1.0, scaled.value]).value
    return Interval(value, min(plain.low, scaled.low, value), max(plain.high, scaled.high, value))


def standing(comparisons: Iterable[Comparison]) -> dict[str, Comparison]:
    """By key, the newest quiet measurement of each point, or the newest of all if none is quiet.

    `comparisons` are oldest first, as the store gives them: their own dates may come from a wrong clock.
    """
    return {each.key: each for each in sorted(comparisons, key=lambda each: not each.noise)}
