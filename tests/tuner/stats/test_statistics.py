import numpy as np
import pytest
from scipy import stats

from fusetune.stats import statistics
from fusetune.stats.statistics import median_interval, ratio_interval


def test_the_median_interval_uses_the_textbook_ranks():
    assert median_interval(range(1, 21)) == (10.5, 6, 15)
    assert median_interval([3, 1, 2]) == (2, 1, 3)
    assert median_interval(range(1, 10_001))[1:] == (4902, 5099)


@pytest.mark.parametrize("n", [6, 13, 40])
def test_the_null_distributions_agree_with_scipy(n):
    rng = np.random.default_rng(n)
    x, y = rng.normal(-0.5, 1, n), rng.normal(0.5, 1, n)
    signed = stats.wilcoxon(x, alternative="less", method="exact")
    summed = stats.mannwhitneyu(x, y, alternative="less", method="exact")
    assert statistics._signed_rank_odds(n)[: int(signed.statistic) + 1].sum() == pytest.approx(signed.pvalue)
    assert statistics._rank_sum_odds(n)[: int(summed.statistic) + 1].sum() == pytest.approx(summed.pvalue)
    assert statistics._sign_odds(n) == pytest.approx(stats.binom.pmf(range(n + 1), n, 0.5))


@pytest.mark.parametrize("n", [6, 20, 100])
def test_the_ratio_interval_covers_the_truth_under_drift_and_spikes(n):
    rng = np.random.default_rng(0)
    times = rng.lognormal(0, 0.03, (500, 2, n)) * rng.lognormal(0, 0.1, (500, 1, n))
    times *= np.where(rng.random(times.shape) < 0.15, 3, 1)
    intervals = [ratio_interval(1.3 * a, b) for a, b in times]
    assert np.mean([each.low <= 1.3 <= each.high for each in intervals]) >= 0.94
    assert np.median([each.value for each in intervals]) == pytest.approx(1.3, rel=0.01)


def test_too_few_pairs_prove_nothing():
    assert ratio_interval([2, 2, 2], [1, 1, 1]) == pytest.approx((2, 1, 2))
    assert ratio_interval([2] * 8, [1] * 8) == pytest.approx((2, 2, 2))


def test_empty_or_unpaired_samples_are_refused():
    for call in (lambda: median_interval([]), lambda: ratio_interval([], []), lambda: ratio_interval([1], [1, 2])):
        with pytest.raises(ValueError):
            call()
