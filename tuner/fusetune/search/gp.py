"""The model-based sampler: a few opening trials, then always the config with the greatest expected improvement."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import ndtr, ndtri

from fusetune.search import opening, samplers
from fusetune.search.pool import Pool
from fusetune.search.priors import Prior
from fusetune.search.surrogate import Surrogate
from fusetune.search.trends import Trends
from fusetune_core.space import Space
from fusetune_core.types import Config

OPENING = 5  # trials before the surrogate chooses
SAMPLE, MAX_DRAWS = 1024, 20_000  # the random configs that stand for a whole space, and the work spent finding them
LOOKS = 256  # how many of them one choice scores
LEADERS, CLIMBERS, CLIMBS = 3, 2, 2
MAX_ROWS = 128  # trials that the surrogate sees
TRUST = 0.7  # how much of the scores' spread the priors are expected to explain
DOUBT = 0.3  # variance of all the priors' coefficients together
MAX_AVOIDED = 64  # the latest configs with no time yet that a choice keeps away from
MIN_GAIN = 0.002  # of the best speed: a prior's favourite that adds less is left to the surrogate


class GPSampler:
    """Scores a random sample and the neighbours of the fastest trials, then climbs from the most promising."""

    def __init__(
        self, spaces: Mapping[str, Space], seed: int, priors: Sequence[Prior], first: Sequence[Config]
    ) -> None:
        self._seed = seed % 2**64
        self._pool = pool = Pool(spaces, priors, first)
        self._sample = pool.add(itertools.islice(samplers.shuffled(spaces, seed, MAX_DRAWS), SAMPLE), check=False)
        self._favourites = pool.add(point for model in pool.prior_models for point in model.favourites)
        nearness = np.array([1 / (1 + min(model.distance, 64)) ** 2 for model in pool.prior_models])
        self._shares = nearness / nearness.sum()
        known = pool.speeds[np.concatenate([self._sample, self._favourites])]
        self._usual: np.ndarray | float = known.mean(0) if known.size else 0.0
        self._range: np.ndarray | float = known.std(0) + 0.01 if known.size else 1.0
        self._trends = trends = Trends(pool.encode, pool.features[self._sample])
        left = 1 - TRUST * self._shares.sum()  # earlier results show the same trends, so these count only for the rest
        trust = np.concatenate([TRUST * self._shares, left * trends.expected])
        variances = np.concatenate([DOUBT * self._shares, left**2 * trends.variances])
        self._surrogate = Surrogate(pool.encode.groups, pool.encode.weights, trust, variances)
        self._told: dict[int, float] = {}  # a config's number to its speed, 0 for a failure
        self._pending: dict[int, None] = {}
        self._learned = 0

    def observe(self, config: Config, seconds: float | None) -> None:
        for number in self._close(config):
            self._told[number] = 0.0 if seconds is None else 1 / seconds

    def expect(self, config: Config) -> None:
        self._pending |= dict.fromkeys(self._close(config))

    def exclude(self, config: Config) -> None:
        self._close(config)

    def _close(self, config: Config) -> list[int]:
        point = self._pool.locate(config)
        numbers: list[int] = self._pool.add([point] if point else []).tolist()
        for number in numbers:
            self._pool.open[number] = False
            self._pending.pop(number, None)
        return numbers

    def propose(self) -> Config | None:
        """Returns the next config, or None if there is no data to choose by or no untried candidate."""
        number = self._from_priors()
        if number is None:
            informed = len(self._told) >= OPENING and any(self._told.values())
            number = self._most_promising() if informed else self._opening()
        if number is None:
            return None
        self._pool.open[number] = False
        return self._pool.config(number)

    def _open(self, numbers: np.ndarray) -> np.ndarray:
        return numbers[self._pool.open[numbers]]

    def _from_priors(self) -> int | None:
        """The config that would have added most to those tried, over all the earlier studies."""
        tried, candidates = [*self._told, *self._pending], self._open(self._favourites)
        if not len(candidates) or len(tried) >= OPENING + len(self._shares):
            return None
        worked = [number for number in tried if self._told.get(number, 1)]
        reached = self._pool.speeds[worked].max(0, initial=0)
        gains = np.maximum(self._pool.speeds[candidates] - reached, 0) @ self._shares
        if gains.max() > MIN_GAIN:
            return int(candidates[gains.argmax()])
        if len(self._told) < OPENING:
            return int(candidates[(self._pool.speeds[candidates] @ self._shares).argmax()])
        return None

    def _opening(self) -> int | None:
        """Spreads trials over the plausible configs, or over any if those have all failed."""
        candidates, encode = self._open(self._sample), self._pool.encode
        if not len(candidates):
            return None
        features = self._pool.features[candidates]
        owners, scales = encode.implementations(features), np.sqrt(encode.weights[encode.groups])
        expected = self._trends(features) @ self._trends.expected * (len(self._told) < OPENING)
        kept = opening.plausible(expected, owners)
        tried = self._pool.features[[*self._told, *self._pending][-MAX_AVOIDED:]]
        return int(candidates[kept[opening.most_telling(features[kept] * scales, owners[kept], tried * scales)]])

    def _rows(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The first `count` trials, or the fastest and a spread of the rest, with their scores."""
        numbers, speeds = np.fromiter(self._told, int, count), np.fromiter(self._told.values(), float, count)
        if count > MAX_ROWS:
            order, half = np.argsort(-speeds, kind="stable"), MAX_ROWS // 2
            kept = np.concatenate([order[:half], order[np.linspace(half, count - 1, half).astype(int)]])
            numbers, speeds = numbers[kept], speeds[kept]
        return numbers, _scores(speeds)

    def _inputs(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        features = self._pool.features[numbers]
        return features, np.hstack([(self._pool.speeds[numbers] - self._usual) / self._range, self._trends(features)])

    def _update(self) -> tuple[np.ndarray, np.ndarray]:
        """Takes one learning step for each new trial, as it would have when that trial was the latest."""
        while self._learned < len(self._told):
            self._learned += 1
            if self._learned >= OPENING and (self._learned <= MAX_ROWS or self._learned % 16 == 0):
                numbers, scores = self._rows(self._learned)
                self._surrogate.learn(*self._inputs(numbers), scores)
        numbers, scores = self._rows(len(self._told))
        under_way = np.array(list(self._pending)[-MAX_AVOIDED:], int)
        self._surrogate.condition(*self._inputs(np.concatenate([numbers, under_way])), scores)
        return numbers, scores

    def _most_promising(self) -> int | None:
        numbers, scores = self._update()
        rng = np.random.default_rng([self._seed, len(self._told) + len(self._pending)])
        leaders = numbers[np.argsort(-scores, kind="stable")[:LEADERS]]
        fresh = np.concatenate(
            [self._pool.neighbours(leaders), self._favourites, rng.permutation(self._sample)[:LOOKS]]
        )
        seen, promise = np.zeros(0, int), np.zeros(0)
        for climb in range(CLIMBS + 1):
            if climb:
                fresh = self._pool.neighbours(seen[np.argsort(-promise, kind="stable")[:CLIMBERS]])
            unseen = self._pool.open.copy()
            unseen[seen] = False
            fresh = np.array([*dict.fromkeys(fresh[unseen[fresh]].tolist())], int)
            if not len(fresh):
                break
            mean, doubt = self._surrogate.predict(*self._inputs(fresh))
            seen = np.concatenate([seen, fresh])
            promise = np.concatenate([promise, _expected_improvement(mean - scores.max(), doubt)])
        return int(seen[promise.argmax()]) if len(seen) else None


def _scores(speeds: np.ndarray) -> np.ndarray:
    """Normal scores by rank, which a config that is 100 times slower cannot distort. Failures tie for last."""
    ordered = np.sort(speeds)
    places = np.searchsorted(ordered, speeds) + np.searchsorted(ordered, speeds, "right")
    scores = ndtri(places / (2 * len(speeds)))
    return (scores - scores.mean()) / (scores.std() or 1)


def _expected_improvement(lead: np.ndarray, doubt: np.ndarray) -> np.ndarray:
    z = lead / doubt
    return lead * ndtr(z) + doubt * np.exp(-0.5 * z * z) / np.sqrt(2 * np.pi)
