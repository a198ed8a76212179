"""Intervals for times and their ratios. All are exact rank intervals, so one slow sample cannot move them far."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_MAX_PAIRWISE = 64  # with more samples the sign test is sharp enough alone, and the other two cost n squared


class Interval(NamedTuple):
    """An estimate between its confidence bounds."""

    value: float
    low: float
    high: float

    @property
    def relative_width(self) -> float:
        return (self.high - self.low) / self.value

    def inverse(self) -> "Interval":
        return Interval(1 / self.value, 1 / self.high, 1 / self.low)

    def to_json(self, scale: float = 1.0) -> dict[str, float]:
        return {"value": self.value * scale, "low": self.low * scale, "high": self.high * scale}


def median_interval(samples: Sequence[float], confidence: float = 0.95) -> Interval:
    """The median and its interval. Too few samples for this confidence (under 6 at 95%) give their whole range."""
    ordered = np.sort(np.asarray(samples, dtype=np.float64))
    if not len(ordered):
        raise ValueError("a median needs at least one sample")
    cut = max(_cut(_sign_odds, len(ordered), (1 - confidence) / 2), 0)
    return Interval(_middle(ordered), float(ordered[cut]), float(ordered[-1 - cut]))


def ratio_interval(a: Sequence[float], b: Sequence[float], confidence: float = 0.95) -> Interval:
    """The median of a[i] / b[i] for times taken in pairs: above 1 if b is faster. With too few pairs it spans 1.

    Three tests share the error rate, and the interval holds the ratios that none rejects. The signed-rank test is the
    sharpest under drift, the rank-sum test when a neighbour spoils single samples, and the sign test under both.
    """
    if len(a) != len(b) or not len(a):
        raise ValueError("a ratio needs equally many samples of each, and at least one")
    x, y, n = np.log(a), np.log(b), len(a)
    paired = np.sort(x - y)
    tests: list[tuple[Callable[[int], Floats], Floats]] = [(_sign_odds, paired)]
    if n <= _MAX_PAIRWISE:
        tests.append((_signed_rank_odds, np.sort(np.add.outer(paired, paired)[_triangle(n)]) / 2))
        tests.append((_rank_sum_odds, np.sort(np.subtract.outer(x, y), axis=None)))
    tail = (1 - confidence) / 2 / len(tests)
    bounds = [(shifts[cut], shifts[-1 - cut]) for odds, shifts in tests if (cut := _cut(odds, n, tail)) >= 0]
    value = _middle(paired)
    if not bounds:
        low, high = min(x.min() - y.max(), 0), max(x.max() - y.min(), 0)
    else:
        lows, highs = zip(*bounds, strict=True)
        low, high = (max(lows), min(highs)) if max(lows) <= min(highs) else (min(lows), max(highs))
    return Interval(math.exp(value), math.exp(min(low, value)), math.exp(max(high, value)))


def unpaired_ratio(a: Sequence[float], b: Sequence[float], confidence: float = 0.95) -> Interval:
    """The median of a over that of b, for samples taken apart. The two medians' errors add in quadrature."""
    x, y = median_interval(a, confidence), median_interval(b, confidence)
    below = math.hypot(math.log(x.value / x.low), math.log(y.high / y.value))
    above = math.hypot(math.log(x.high / x.value), math.log(y.value / y.low))
    return Interval(value := x.value / y.value, value * math.exp(-below), value * math.exp(above))


def _middle(ordered: Floats) -> float:
    return float(ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2


@lru_cache(_MAX_PAIRWISE)
def _triangle(n: int) -> NDArray[np.bool_]:
    return np.tri(n, dtype=bool)


@lru_cache(4096)
def _cut(odds: Callable[[int], Floats], n: int, tail: float) -> int:
    """The largest value of a statistic whose lower tail holds at most `tail`, or -1 if there is none."""
    return int(np.searchsorted(np.cumsum(odds(n)), tail, side="right")) - 1


def _sign_odds(n: int) -> Floats:
    k = np.arange(1, n + 1)
    return np.exp(np.concatenate(([0], np.cumsum(np.log((n + 1 - k) / k)))) - n * math.log(2))


@lru_cache(_MAX_PAIRWISE)
def _signed_rank_odds(n: int) -> Floats:
    odds = np.ones(1)
    for rank in range(1, n + 1):
        odds = (np.pad(odds, (0, rank)) + np.pad(odds, (rank, 0))) / 2
    return odds


@lru_cache(_MAX_PAIRWISE)
def _rank_sum_odds(n: int) -> Floats:
    """The lower half of the Gaussian binomial's coefficients, in whole numbers: floats would cancel."""
    ways = [1] + [0] * (n * n // 2)
    for i in range(1, n + 1):
        for u in range(len(ways) - 1, n + i - 1, -1):
            ways[u] -= ways[u - n - i]
        for u in range(i, len(ways)):
            ways[u] += ways[u - i]
    return np.array(ways, dtype=np.float64) / float(math.comb(2 * n, n))
