"""What is expected of any kernel's configs before a single one has been timed."""

import numpy as np

from fusetune.search.features import Features

# In standard deviations of the scores. Each is also the doubt about itself, so a few trials can overturn it.
UNALIGNED = 0.7  # lost by a size that is not a power of two: warps, vectors and cache lines all come in those
EXTREME = 0.2  # lost by products of sizes one deviation from the usual: small ones idle a device, large ones spill
ADDITIVE = 0.5  # variance of a feature's own effect, whatever the other parameters are, for each unit of its weight


class Trends:
    """Terms of the surrogate's mean, with the value that each coefficient starts at and its variance.

    They are measured from the usual in `sample`, within each implementation, so that they favour none of them.
    """

    def __init__(self, encode: Features, sample: np.ndarray) -> None:
        self._encode = encode
        self._volumes = volumes = [column for columns in encode.volumes for column in columns]
        losses = [EXTREME / len(columns) for columns in encode.volumes for _ in columns]
        self.expected = np.array([*[UNALIGNED] * len(encode.aligned), *losses, *np.zeros(len(encode.groups))])
        doubts = np.repeat([UNALIGNED, EXTREME], [len(encode.aligned), len(volumes)])
        self.variances = np.concatenate([doubts**2, ADDITIVE * encode.weights[encode.groups]])
        owners = encode.implementations(sample)
        self._centres = np.zeros((len(encode.volumes), len(encode.groups)))
        self._sharpness = np.zeros((len(encode.volumes), len(volumes)))
        self._usual = np.zeros((len(encode.volumes), len(encode.aligned) + len(volumes)))
        for owner in np.unique(owners):
            own = sample[owners == owner]
            self._centres[owner] = own.mean(0)
            self._centres[owner, : len(encode.volumes)] = 0  # an implementation has an effect of its own too
            spreads = own[:, volumes].std(0)
            self._sharpness[owner] = (spreads > 1e-6) / np.maximum(spreads, 1e-6)
            self._usual[owner] = self(own)[:, : self._usual.shape[1]].mean(0)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        owners = self._encode.implementations(features)
        centred = features - self._centres[owners]
        extremes = (centred[:, self._volumes] * self._sharpness[owners]) ** 2
        return np.hstack([np.hstack([centred[:, self._encode.aligned], -extremes]) - self._usual[owners], centred])
