"""Sums up a benchmark's times, and sets them against its goals."""

import math
import statistics
from collections.abc import Iterable, Mapping

from cases import Case
from comparing import Times
from device import DEVICE
from gpu_check import GOAL
from printing import row

from fusetune_kernels.runtime.devices import describe_device

BANDWIDTH_BOUND_BYTES = 256 << 20  # a call that moves less may show the host's time, or the caches' speed


def goal(aim: str, wanted: float, form: str, figures: Mapping[str, float]) -> None:
    """On a GPU, a row that sets the worst case's figure against a goal. Only an H100 can meet or miss it."""
    if DEVICE.type != "cuda":
        return
    result = "not judged: no case that it covers was run"
    if figures:
        worst, card = min(figures, key=figures.__getitem__), describe_device(DEVICE).name
        verdict = f"not judged on {card}" if "H100" not in card else "met" if figures[worst] >= wanted else "MISSED"
        result = f"{verdict}: {form.format(figures[worst])} at worst, for {worst}"
    row(f"{GOAL}{aim.format(form.format(wanted))}", result)


def bandwidth_goal(name: str, cases: Iterable[Case], results: Mapping[str, Times]) -> None:
    """The least bytes that a call must move, a second, as a share of those that `clone` of its first input moves."""
    shares = {}
    for case in cases if DEVICE.type == "cuda" else ():
        if (times := results.get(case.label)) and (moved := case.work("bytes")) >= BANDWIDTH_BOUND_BYTES:
            shares[case.label] = moved / times["tuned"] / (2 * case.inputs()[0].nbytes / times["clone"])
    goal(f"{name} at {{}} of a copy's bandwidth", 0.9, "{:.1%}", shares)


def speedup(results: Iterable[Times], *peers: str) -> float:
    """The geometric mean of the fastest of `peers` over ours, on the cases that have them."""
    ratios = [min(t[peer] for peer in peers) / t["tuned"] for t in results if all(peer in t for peer in peers)]
    return statistics.geometric_mean(ratios) if ratios else math.nan


def slower(results: Mapping[str, Times], peer: str, slack: float) -> str:
    """The cases that lose to `peer` by more than both 5% and `slack` seconds."""
    losses = [
        f"{label} (+{(t['tuned'] - t[peer]) * 1e6:,.1f} µs)"
        for label, t in results.items()
        if t["tuned"] > max(1.05 * t[peer], t[peer] + slack)
    ]
    return "; ".join(losses) or f"none of {len(results)}"
