"""Turns earlier results into predictions for the configs of the current space."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fusetune.search.features import Features
from fusetune.search.samplers import Point
from fusetune.search.surrogate import similarity
from fusetune_core.space import Space
from fusetune_core.types import Config, Scalar

MAX_PRIORS = 8  # the nearest ones are used
SUPPORT = 96  # configs of a prior from which the others' speeds are estimated
FAVOURITES = 32

Key = tuple[str, tuple[tuple[str, Scalar], ...]]  # a config's two fields, which are far quicker to build and to hash


@dataclass(frozen=True)
class Prior:
    """One earlier study's times, with None for a failure. Only their ratios matter.

    `distance` counts doublings from today's problem: 0 for the same problem, stale or on another device.
    """

    times: Mapping[Config, float | None]
    distance: float = 0.0


class PriorModel:
    """Predicts a config's speed from one prior, as a fraction of its best: measured if it can be, else estimated."""

    def __init__(self, prior: Prior, locate: Callable[[Config], Point | None], features: Features) -> None:
        self._times = {(config.implementation, config.values): time for config, time in prior.times.items()}
        self.distance = prior.distance
        configs = list(prior.times)
        seconds = np.array([time or np.inf for time in prior.times.values()])
        ranked = iter(np.argsort(seconds, kind="stable"))
        best = list(itertools.islice(((i, point) for i in ranked if (point := locate(configs[i]))), FAVOURITES))
        self.favourites = [point for i, point in best if seconds[i] < np.inf]
        if not self.favourites:
            return
        self._best = seconds[best[0][0]]
        rest = list(ranked)
        spread = rest[:: len(rest) // (SUPPORT - FAVOURITES) + 1]
        support = best + [(i, point) for i in spread if (point := locate(configs[i]))]
        speeds = self._best / seconds[[i for i, _ in support]]
        self._scales = np.sqrt(features.weights[features.groups])
        self._support = features([point for _, point in support]) * self._scales
        self._base = float(np.quantile(speeds, 0.25)) if len(support) > 3 else 0.5
        covariance = similarity(self._support, self._support) + 0.05 * np.eye(len(support))
        self._pull = np.linalg.solve(covariance, speeds - self._base)

    def speeds(self, keys: Sequence[Key], features: np.ndarray) -> np.ndarray:
        speeds = self._best / np.array([self._times.get(key, np.nan) or np.inf for key in keys])
        if (unmeasured := np.isnan(speeds)).any():
            estimates = self._base + similarity(features[unmeasured] * self._scales, self._support) @ self._pull
            speeds[unmeasured] = np.clip(estimates, 0, 0.99)
        return speeds


def prior_models(
    priors: Iterable[Prior], locate: Callable[[Config], Point | None], features: Features
) -> list[PriorModel]:
    """Those of the first priors that timed anything in today's space."""
    every = (PriorModel(prior, locate, features) for prior in priors)
    return list(itertools.islice((model for model in every if model.favourites), MAX_PRIORS))


def nearest(priors: Sequence[Prior], spaces: Mapping[str, Space], first: Sequence[Config]) -> Iterator[Prior]:
    """Nearest first, and in today's parameters: one that is gone is dropped, and a new one takes its default."""
    usual = {name: {key: v[0] for key, v in space.parameters.items() if len(v)} for name, space in spaces.items()}
    usual |= {config.implementation: config.params for config in reversed(first)}

    def carried(config: Config) -> Config:
        params, today = config.params, usual.get(config.implementation, {})
        if params.keys() == today.keys() or params.keys().isdisjoint(today):
            return config
        return Config.of(config.implementation, {key: params.get(key, value) for key, value in today.items()})

    for prior in sorted(priors, key=lambda prior: prior.distance):
        specimens = {config.implementation: config for config in prior.times}.values()
        if all(carried(config) is config for config in specimens):
            yield prior
        else:
            slowest_first = sorted(prior.times.items(), key=lambda pair: -(pair[1] or np.inf))
            yield Prior({carried(config): time for config, time in slowest_first}, prior.distance)
