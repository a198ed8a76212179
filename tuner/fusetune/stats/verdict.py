"""Picks a round's winner. Pure: the same round and rules always give the same decision."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusetune.stats.chronology import oldest_first
from fusetune.stats.statistics import Interval, median_interval, ratio_interval
from fusetune_core.records import IMPLAUSIBLE, NOISY, PRUNED, WARM, Round, Trial
from fusetune_core.types import TORCH, Config

MARGIN = 0.02  # the least gain that replaces a winner
MOST_LOST = 0.05  # by a substitute, at the far end of its interval. A loose tie may be much slower another day
WARM_LOSS = 0.02  # of the default's time: the most that a winner may add to it when the caches are warm
ERROR_RATE = 0.05  # two-sided, for all of a round's challengers together
REJECTED = ("wrong", "unrepeatable")  # one such trial bars its config from the study for good
_NO_SAMPLES = "its samples were pruned, so only medians are left"


class Substitute(NamedTuple):
    """A tie within the margin of the winner, which an export may take instead."""

    config: Config
    time: float
    speedup: float | None
    repeatable: bool


@dataclass(frozen=True)
class Decision:
    """A study's winner. Times are seconds a call. A speed-up is None if its baseline has no time in the round."""

    winner: Config
    time: Interval
    over_default: Interval | None
    over_torch: Interval | None
    why: str
    ties: tuple[Config, ...] = ()  # not shown to be slower than the winner by the margin
    substitutes: tuple[Substitute, ...] = ()
    repeatable: bool = True
    pinned: bool = False
    round_id: str | None = None  # None for a pinned config that the deciding round did not time
    noise: str = ""  # why the figures cannot be trusted; empty if they were measured on a quiet machine

    def to_json(self) -> dict[str, Any]:
        return {
            "config": self.winner.to_json(),
            "time_us": self.time.to_json(1e6),
            "over_default": self.over_default.to_json() if self.over_default else None,
            "over_torch": self.over_torch.to_json() if self.over_torch else None,
            "why": self.why,
            "ties": [config.to_json() for config in self.ties],
            "repeatable": self.repeatable,
            "pinned": self.pinned,
            "round_id": self.round_id,
            "noisy": bool(self.noise),
            "noise": self.noise,
        }


class Comparisons:
    """The comparisons within one round, each at a confidence that makes them hold for all challengers at once."""

    def __init__(self, round_: Round | None) -> None:
        believed = (t for t in (round_.trials if round_ else ()) if t.samples and IMPLAUSIBLE not in t.notes)
        timed = sorted(believed, key=lambda t: t.config.key)
        self.samples = {trial.config: trial.samples for trial in timed}
        self.confidence = 1 - ERROR_RATE / max(len(timed) - 1, 1)
        self.times = {config: median_interval(samples, self.confidence) for config, samples in self.samples.items()}
        self._medians_only = bool(round_ and round_.pruned)
        self._speedups: dict[tuple[Config, Config], Interval] = {}

    def speedup(self, config: Config, over: Config) -> Interval:
        if config == over:
            return Interval(1.0, 1.0, 1.0)
        if (config, over) not in self._speedups:
            ratio = ratio_interval(self.samples[over], self.samples[config], self.confidence)
            self._speedups[config, over], self._speedups[over, config] = ratio, ratio.inverse()
        return self._speedups[config, over]

    def beats(self, config: Config, other: Config) -> bool:
        gain = self.speedup(config, other)
        return (gain.low > 1 or self._medians_only) and gain.value > 1 + MARGIN

    def fastest(self, configs: Collection[Config]) -> Config | None:
        return min(configs, key=lambda config: self.times[config].value, default=None)


def noise_of(trial: Trial) -> str:
    """Why a trial's time cannot be trusted, or nothing."""
    return str(trial.notes.get(NOISY) or "")


def deciding_round(rounds: Iterable[Round], excluded: Collection[Config] = ()) -> Round | None:
    """The newest quiet round. A noisy one after it decides only if nothing in the quiet one may win."""
    return last_deciding(oldest_first(rounds), excluded)


def last_deciding(ordered: Sequence[Round], excluded: Collection[Config] = ()) -> Round | None:
    """`deciding_round`, of rounds that are already oldest first."""
    quiet = next((round_ for round_ in reversed(ordered) if not round_.noise), None)
    if quiet and any(trial.samples and trial.config not in excluded for trial in quiet.trials):
        return quiet
    return ordered[-1] if ordered else None


def baseline_of(round_: Round | None, default: Config) -> Config:
    """The study's default, or for a library's kernel the config that Triton's own timing picked for this round."""
    return round_.tritons_choice.config if round_ and round_.tritons_choice else default


def warm_losers(round_: Round, default: Config) -> set[Config]:
    """The configs that were not shown to keep up with the default between a producer and a consumer."""
    trials = {trial.config: trial for trial in round_.trials if trial.samples}
    warm = {config: us for config, t in trials.items() if isinstance(us := t.notes.get(WARM), int | float)}
    if default not in warm:
        return set()
    # A small call is far quicker warm than cold. Between two passes over its data, it takes about a third of the time.
    call_us = min(1e6 * median_interval(trials[default].samples).value, warm[default] / 3)
    limit = warm[default] + WARM_LOSS * call_us
    return {config for config in trials if warm.get(config, math.inf) > limit}


def judge(
    round_: Round | None,
    default: Config,
    *,
    excluded: Collection[Config] = (),
    unrepeatable: Collection[Config] = (),
    pin: Trial | None = None,
) -> Decision | None:
    """Returns the decision that a round gives, or None if nothing in it may win.

    `excluded` configs are banned or were once wrong. `unrepeatable` ones may win, and are marked. `pin` is an ok trial
    of the pinned config.
    """
    comparisons, default = Comparisons(round_), baseline_of(round_, default)
    eligible = [config for config in comparisons.times if config not in excluded]
    losers = warm_losers(round_, default) if round_ and default in eligible else set()
    if pin is not None and pin.config in excluded:
        pin = None
    if pin is not None and pin.config not in eligible:
        time, why = median_interval(pin.samples), "pinned; the deciding round has no time for it"
        repeatable, noise = pin.config not in unrepeatable, noise_of(pin) or _NO_SAMPLES * (PRUNED in pin.notes)
        return Decision(pin.config, time, None, None, why, repeatable=repeatable, pinned=True, noise=noise)
    if round_ is None or not eligible:
        return None
    held_back = pin is None and any(comparisons.beats(config, default) for config in losers)
    eligible = [config for config in eligible if config not in losers or (pin and config == pin.config)]
    title = "Triton's own choice" if round_.tritons_choice else "the default"
    winner, why = (
        (pin.config, "pinned") if pin else _pick_winner(comparisons, eligible, round_.incumbent, default, title)
    )
    if held_back and winner == default:
        why = f"{title} stays: a challenger is faster on cold inputs, but not when they are still in the cache"

    def over(config: Config, baseline: Config | None) -> Interval | None:
        return comparisons.speedup(config, baseline) if baseline is not None and baseline in comparisons.times else None

    def substitute(config: Config) -> Substitute:
        gain = over(config, default)
        return Substitute(config, comparisons.times[config].value, gain.value if gain else None, config not in shaky)

    shaky = {*unrepeatable, *(trial.config for trial in round_.trials if trial.repeatable is False)}
    ties = [
        c for c in eligible if c != winner and not comparisons.beats(winner, c) and not comparisons.beats(c, winner)
    ]
    losses = {c: comparisons.speedup(winner, c) for c in ties if c not in shaky or winner in shaky}
    close = [c for c, loss in losses.items() if loss.value <= 1 + MARGIN and loss.high <= 1 + MOST_LOST]
    noise = round_.noise or _NO_SAMPLES * round_.pruned
    return Decision(
        winner,
        comparisons.times[winner],
        over(winner, default),
        over(winner, comparisons.fastest([config for config in comparisons.times if config.implementation == TORCH])),
        why,
        tuple(ties),
        () if pin or noise else tuple(map(substitute, close)),
        repeatable=winner not in shaky,
        pinned=pin is not None,
        round_id=round_.id,
        noise=noise,
    )


def _pick_winner(
    comparisons: Comparisons, eligible: list[Config], incumbent: Config | None, default: Config, default_title: str
) -> tuple[Config, str]:
    """Returns the winner and the reason. The current best stays until a config beats it, and so on for that one."""
    if default in eligible and (incumbent == default or incumbent not in eligible):
        holder, title = default, default_title
    elif incumbent is not None and incumbent in eligible:
        holder, title = incumbent, "the previous winner"
    else:
        return comparisons.fastest(eligible) or eligible[0], "the fastest left: the default failed or may not be used"
    held = [holder]
    while better := [config for config in eligible if config not in held and comparisons.beats(config, held[-1])]:
        best = max(better, key=lambda config: comparisons.speedup(config, held[-1]).value)
        held.append(default if default in better and not comparisons.beats(best, default) else best)
    if len(held) == 1:
        return holder, f"{title} stays: no challenger was clearly more than {MARGIN:.0%} faster"
    gain = comparisons.speedup(held[-1], holder)
    return held[-1], f"{gain.value:.2f}× as fast as {title} ({gain.low:.2f} to {gain.high:.2f})"
