"""Chooses the first trials of a cold start: plausible configs that say the most about the other plausible ones."""

import numpy as np

from fusetune.search.surrogate import NOISE, similarity

SHARE, FEWEST, MOST = 8, 16, 128  # one config in SHARE is plausible, within these bounds


def plausible(expected: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """The places of the configs that are expected to be fastest in each implementation, in their given order."""
    kept = []
    for owner in np.unique(owners):
        own = np.flatnonzero(owners == owner)
        kept.append(own[np.argsort(-expected[own], kind="stable")[: min(max(len(own) // SHARE, FEWEST), MOST)]])
    return np.sort(np.concatenate(kept))


def most_telling(candidates: np.ndarray, owners: np.ndarray, tried: np.ndarray) -> int:
    """The place of the candidate whose time would remove the most doubt about them all. The first, if none is tried.

    Each implementation counts alike, however few its configs.
    """
    if not len(tried):
        return 0
    known = similarity(candidates, tried)
    doubt = similarity(candidates, candidates)
    doubt -= known @ np.linalg.solve(similarity(tried, tried) + NOISE * np.eye(len(tried)), known.T)
    removed = (1 / np.bincount(owners)[owners]) @ doubt**2 / (doubt.diagonal() + NOISE)
    return int(removed.round(9).argmax())  # rounded, so that the seed settles a tie
