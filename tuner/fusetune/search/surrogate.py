"""A Gaussian process that learns which features matter and which earlier results to trust."""

import numpy as np
from scipy.linalg import lapack

SPREAD = 0.8  # the prior's standard deviation for the logarithm of each hyperparameter
STEP = 0.25
NOISE = 0.01
LEVEL = 1.0  # variance of the constant term


def squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    squares = a @ (-2 * b.T)
    squares += np.einsum("ij,ij->i", a, a)[:, None]
    squares += np.einsum("ij,ij->i", b, b)
    return np.maximum(squares, 0, out=squares)


def similarity(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The Matérn 3/2 correlation between the rows of `a` and those of `b`."""
    apart = squared_distances(a, b)
    apart *= 3
    np.sqrt(apart, out=apart)
    decay = np.negative(apart)
    apart += 1
    apart *= np.exp(decay, out=decay)
    return apart


def whitener(covariance: np.ndarray) -> np.ndarray:
    """The inverse of the lower Cholesky factor."""
    return lapack.dtrtri(np.linalg.cholesky(covariance), lower=1)[0]


class Surrogate:
    """score = a constant + a weighted sum of hints + a smooth function of the features + noise.

    A hint is one prior's predicted speed, or a trend. Its coefficient starts at its `trust`, and moves as far as its
    variance allows if the trials disagree. The hyperparameters are one weight a feature group, one variance a hint,
    and the variances of the smooth part and the noise. They climb the posterior density a step at a time, so no one
    call is slow.
    """

    def __init__(self, groups: np.ndarray, weights: np.ndarray, trust: np.ndarray, variances: np.ndarray) -> None:
        self._groups, self._trust, self._count = groups, trust, len(weights)
        self._centre = np.log([*weights, *variances, 1.0, NOISE])
        self._logs = self._centre.copy()
        self._power = np.ones_like(self._logs)

    def _parts(self) -> tuple[np.ndarray, np.ndarray, float, float]:
        values = np.exp(self._logs)
        return np.sqrt(values[self._groups]), np.sqrt(values[self._count : -2]), values[-2], values[-1] + 1e-4

    def learn(self, features: np.ndarray, hints: np.ndarray, scores: np.ndarray) -> None:
        """One step of RMSprop."""
        scales, sway, smooth, noise = self._parts()
        x, h = features * scales, hints * sway
        apart = np.sqrt(3 * squared_distances(x, x))
        decay = smooth * np.exp(-apart)
        shape = (1 + apart) * decay
        white = whitener(shape + h @ h.T + LEVEL + noise * np.eye(len(x)))
        inverse = white.T @ white
        pull = inverse @ (scores - hints @ self._trust)
        slope = 0.5 * (np.outer(pull, pull) - inverse)  # of the log likelihood, by each entry of the covariance
        by_distance = -1.5 * slope * decay
        by_column = 2 * (by_distance.sum(1) @ x**2 - np.einsum("ij,ij->j", x, by_distance @ x))
        by_group = np.bincount(self._groups, by_column, self._count)
        by_hint = np.einsum("ij,ij->j", h, slope @ h)
        gradient = np.concatenate([by_group, by_hint, [np.vdot(slope, shape), noise * np.trace(slope)]])
        gradient -= (self._logs - self._centre) / SPREAD**2
        self._power = 0.8 * self._power + 0.2 * gradient**2
        self._logs += STEP * gradient / np.sqrt(self._power + 0.1)

    def condition(self, features: np.ndarray, hints: np.ndarray, scores: np.ndarray) -> None:
        """Rows beyond the scores are trials still under way: they lower the doubt near them, and move no mean."""
        self._scales, self._sway, self._smooth, noise = self._parts()
        x, h, told = features * self._scales, hints * self._sway, len(scores)
        white = whitener(self._smooth * similarity(x, x) + h @ h.T + LEVEL + noise * np.eye(len(x)))
        residuals = white[:told, :told] @ (scores - hints[:told] @ self._trust)
        self._x, self._h, self._white, self._residuals = (a.astype(np.float32) for a in (x, h, white, residuals))

    def predict(self, features: np.ndarray, hints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of each row's score."""
        h = (hints * self._sway).astype(np.float32)
        cross = similarity(self._x, (features * self._scales).astype(np.float32))
        cross *= self._smooth
        cross += LEVEL
        if h.size:
            cross += self._h @ h.T
        seen = self._white @ cross
        mean = hints @ self._trust + self._residuals @ seen[: len(self._residuals)]
        variance = self._smooth + LEVEL + np.einsum("ij,ij->i", h, h) - np.einsum("ij,ij->j", seen, seen)
        return mean, np.sqrt(np.maximum(variance, 1e-6))
