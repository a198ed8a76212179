from dataclasses import replace

import numpy as np
import pytest

from fusetune.stats.verdict import Comparisons, judge
from fusetune_core.records import Round, Trial
from fusetune_core.types import Config
from support.history import CONFIGS, DEFAULT, TORCH, config, make_round, make_run, make_trial

RUN, A, B = make_run(), config(64), config(128)


def decided(times, incumbent=None, noise=0.001, **rules):
    return judge(make_round(RUN, times, incumbent=incumbent, noise=noise), DEFAULT, **rules)


def noisy_round(rng, times, samples):
    """A neighbour spoils 15% of the samples, and the whole machine drifts."""
    shape = len(times), samples
    noise = rng.lognormal(0, 0.02, shape) * np.where(rng.random(shape) < 0.15, rng.uniform(1.2, 3, shape), 1)
    rows = noise * np.exp(np.cumsum(rng.normal(0, 0.02, samples))) * np.array(times)[:, None]
    configs = [DEFAULT, *(each for each in CONFIGS if each != DEFAULT)]
    return Round(
        RUN.id, tuple(Trial(RUN.id, c, "ok", tuple(row)) for c, row in zip(configs, rows.tolist(), strict=False))
    )


@pytest.mark.parametrize(("configs", "samples"), [(2, 10), (6, 10), (6, 40), (20, 20)])
def test_identical_configs_rarely_give_a_winner(configs, samples):
    rng = np.random.default_rng(0)
    winners = [judge(noisy_round(rng, [1] * configs, samples), DEFAULT).winner for _ in range(200)]
    assert np.mean([winner != DEFAULT for winner in winners]) <= 0.05


def test_a_true_gain_of_a_tenth_is_found_and_its_interval_holds_later():
    rng, times = np.random.default_rng(0), [1, 1 / 1.1, 1, 1, 1, 1]
    decisions = [judge(noisy_round(rng, times, 30), DEFAULT) for _ in range(200)]
    found = [decision.over_default for decision in decisions if decision.winner == CONFIGS[0]]
    later = [Comparisons(noisy_round(rng, times, 30)).speedup(CONFIGS[0], DEFAULT).value for _ in found]
    assert len(found) >= 180
    assert np.mean([gain.low <= value <= gain.high for gain, value in zip(found, later, strict=True)]) >= 0.9


def test_a_gain_must_pass_the_margin():
    kept = decided({DEFAULT: 1.0, A: 0.99, B: 1.5})
    assert (kept.winner, kept.ties, kept.over_default.value, kept.over_torch) == (DEFAULT, (A,), 1, None)
    assert decided({DEFAULT: 1.0, A: 0.97}).winner == A


def test_ties_keep_the_incumbent_else_the_default():
    assert decided({DEFAULT: 0.995, A: 1.0, B: 0.99}, incumbent=A).winner == A
    assert decided({DEFAULT: 1.0, A: 2.0, B: 0.99}, incumbent=A).winner == DEFAULT
    assert decided({DEFAULT: 1.0, A: "crash", B: 0.99}, incumbent=A).winner == DEFAULT
    assert decided({DEFAULT: 1.0, A: 2.0, B: 0.9}, incumbent=A).winner == B


def test_speedups_are_over_the_default_and_the_fastest_of_pytorch():
    other = Config.of("torch", {"backend": "math"})
    decision = decided({DEFAULT: 2.0, A: 1.0, TORCH: 5.0, other: 3.0}, noise=0)
    assert [decision.time.value, decision.over_default.value, decision.over_torch.value] == pytest.approx([1, 2, 3])
    assert decision.why == "2.00× as fast as the default (2.00 to 2.00)"
    assert decided({DEFAULT: 2.0, A: 1.0, TORCH: 0.5}).winner == TORCH


def test_without_the_default_the_fastest_wins():
    decision = decided({DEFAULT: "compile_error", A: 1.0, B: 0.99})
    assert (decision.winner, decision.over_default) == (B, None)
    assert decided({DEFAULT: "crash", A: 1.0}, excluded={A}) is None
    assert judge(None, DEFAULT) is None


def test_only_close_and_equally_repeatable_ties_may_stand_in():
    assert [each.config for each in decided({DEFAULT: 1.0, A: 1.01, B: 1.01}, unrepeatable={B}).substitutes] == [A]
    unsure = judge(make_round(RUN, {DEFAULT: 1.0, A: 1.5}, samples=3), DEFAULT)
    assert (unsure.ties, unsure.substitutes) == ((A,), ())
    erratic = Round(RUN.id, (Trial(RUN.id, DEFAULT, "ok", (1.0,) * 21), Trial(RUN.id, A, "ok", (0.9, 1.0, 1.3) * 7)))
    assert (judge(erratic, DEFAULT).ties, judge(erratic, DEFAULT).substitutes) == ((A,), ())
    assert decided({DEFAULT: 1.0, A: 1.0}, pin=make_trial(RUN, A)).substitutes == ()
    assert not decided({DEFAULT: 2.0, TORCH: 1.0}, unrepeatable={TORCH}).repeatable


@pytest.mark.parametrize(
    ("warm_us", "winner"),
    [
        ((300, 290, 301), A),
        ((300, 310, 301), B),
        ((60, 61.5, 60.2), B),  # 1.5 µs is little beside the cold call, but 7% of the warm one
        ((300, 310, None), DEFAULT),
        ((None, None, None), A),
    ],
)
def test_a_winner_must_keep_up_with_the_default_when_the_caches_are_warm(warm_us, winner):
    round_ = make_round(RUN, {DEFAULT: 100e-6, A: 70e-6, B: 85e-6}, incumbent=A, noise=0.001)
    trials = (replace(t, notes={"warm_us": us} if us else {}) for t, us in zip(round_.trials, warm_us, strict=True))
    decision = judge(replace(round_, trials=tuple(trials)), DEFAULT)
    assert decision.winner == winner and ("still in the cache" in decision.why) == (winner == DEFAULT)
