"""When to stop sampling. Numbers in, an answer out."""

from collections.abc import Sequence

from fusetune.stats.statistics import median_interval

TIGHT = 0.02  # the interval's width, as a share of the median
LOSING = 1.1  # even the fastest sample is this much slower than the best config's time
TRIAL_SECONDS, TRIAL_FEWEST, TRIAL_MOST = 0.06, 3, 50
ROUND_SECONDS, ROUND_FEWEST, ROUND_USUAL, ROUND_MOST = 1.5, 7, 10, 60
COMPARISON_SECONDS, COMPARISON_MOST = 1.0, 200
WARM_SECONDS, WARM_FEWEST, WARM_MOST = 0.25, 9, 20
WARM_CHALLENGERS, WARM_REACH = 5, 1.02  # how many get warm samples, of those that take at most this times the default
TRIAL_RETAKES, ROUND_RETAKES = 0.02, 0.5  # seconds for taking disturbed samples again


def trial_done(samples: Sequence[float], best: float | None, spent: float, late: bool) -> bool:
    """A trial only guides the search, so it stops early. Noise adds time, so the fastest sample shows a loser."""
    count, slow = len(samples), spent >= TRIAL_SECONDS
    if late or count >= TRIAL_MOST or (slow and best is not None and min(samples) > 3 * best):
        return True
    if count < TRIAL_FEWEST:
        return False
    if slow or (best is not None and min(samples) > LOSING * best):
        return True
    return count >= 2 * TRIAL_FEWEST and median_interval(samples).relative_width <= TIGHT


def round_done(count: int, spent: float, late: bool) -> bool:
    """A round decides, so its length never depends on who is ahead: stopping at a lucky moment would bias it."""
    return count >= (ROUND_FEWEST if late else ROUND_USUAL if spent >= ROUND_SECONDS else ROUND_MOST)


def comparison_done(samples: Sequence[float], spent: float, late: bool) -> bool:
    """A round that goes on while it is cheap: a benchmark's figures are compared with those of other days."""
    return round_done(len(samples), spent, late) and (spent >= COMPARISON_SECONDS or len(samples) >= COMPARISON_MOST)


def warm_done(count: int, spent: float, late: bool) -> bool:
    return count >= (TRIAL_FEWEST if late else WARM_FEWEST if spent >= WARM_SECONDS else WARM_MOST)
