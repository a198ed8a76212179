"""The first trials of a cold start, and the expectations behind them."""

import math
import statistics

import pytest

from fusetune.search import Search
from fusetune.search.features import Features
from fusetune_core.space import Space

POWERS = [2**power for power in range(8)]


def opening(spaces, seed=0):
    search = Search(spaces, seed=seed)
    return [search.ask() for _ in range(5)]


@pytest.mark.parametrize("seed", range(3))
def test_it_opens_with_aligned_sizes_of_a_middling_product_and_varies_the_rest(seed):
    space = Space({"a": range(8, 129, 8), "b": POWERS, "c": POWERS, "flag": [False, True]})
    tried = [config.params for config in opening({"k": space}, seed)]
    assert all(params["a"] in POWERS for params in tried)
    assert all(9 <= math.log2(params["a"] * params["b"] * params["c"]) <= 17 for params in tried)
    assert {params["flag"] for params in tried} == {False, True}


def test_a_small_implementation_is_in_the_opening():
    spaces = {"large": Space(dict.fromkeys("abc", POWERS)), "small": Space({"a": [3, 4, 6]}), "plain": Space()}
    assert {config.implementation for config in opening(spaces)} == set(spaces)


def test_counts_need_no_alignment_and_sizes_form_families_by_name():
    encode = Features({"k": Space({"depth": [1, 2, 3, 4], "edge_i": [8, 24, 32], "edge_j": POWERS, "lone_k": POWERS})})
    assert (len(encode.aligned), len(encode.volumes[0])) == (1, 2)


def test_trials_overturn_the_expectations():
    """The fastest configs have the largest product, and a size that is not a power of two."""
    space, found = Space({"a": range(8, 129, 8), "b": POWERS, "c": POWERS}), []
    for seed in range(4):
        search, times = Search({"k": space}, seed=seed), []
        for _ in range(30):
            a, b, c = (config := search.ask()).params.values()
            times.append(1 + (a in POWERS) + math.log2(120 * 128 * 128 / (a * b * c)) ** 2 / 10)
            search.tell(config, times[-1])
        found.append(min(times))
    assert statistics.fmean(found) < 1.05
