"""What every strategy promises, then what the model adds. The spaces here are made up."""

import math
import random
import statistics
import tracemalloc

import numpy as np
import pytest

from fusetune.search import STRATEGIES, Prior, Search
from fusetune.search.surrogate import SPREAD, Surrogate, similarity
from fusetune_core.errors import InputError
from fusetune_core.listed import Listed
from fusetune_core.space import Space
from fusetune_core.types import Config

SMALL = {
    "tiled": Space(
        {"tile": [1, 2, 3, 4, 8], "order": ["rows", "columns", "both"], "copy": [False, True], "only": [7]},
        lambda params: params["tile"] > 1 or not params["copy"],
    ),
    "plain": Space(),
    "empty": Space({"tile": []}),
}
POWERS = [2**power for power in range(8)]
GRID = {"k": Space({"a": POWERS, "b": POWERS, "c": POWERS, "d": POWERS, "mode": ["x", "y", "z"]})}

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


def members(spaces):
    return [Config.of(name, params) for name, space in spaces.items() for params in space]


def bowl(config, centre=(5, 2, 6, 1)):
    *sizes, mode = config.params.values()
    apart = sum((math.log2(size) - middle) ** 2 for size, middle in zip(sizes, centre, strict=True))
    return (1 + apart / 10) * {"x": 1.5, "y": 1, "z": 2}[mode]


def arbitrary(config):
    return random.Random(config.key).choice([None, 1.0, 2.0, 3.0, 4.5])


def drive(search, clock, trials):
    tried = []
    while len(tried) < trials and (config := search.ask()) is not None:
        tried.append(config)
        search.tell(config, clock(config))
    return tried


def mean_best(trials, clock=bowl, **options):
    searches = (drive(Search(GRID, seed=seed, **options), clock, trials) for seed in range(6))
    return statistics.fmean(min(clock(config) or math.inf for config in tried) for tried in searches)


@pytest.fixture(scope="module")
def grid():
    return members(GRID)


@every_strategy
@pytest.mark.parametrize("clock", [arbitrary, lambda config: None, lambda config: 1.0])
def test_every_valid_config_comes_once(strategy, clock):
    search = Search(SMALL, strategy=strategy)
    tried = drive(search, clock, 1000)
    assert len(tried) == 28
    assert set(tried) == set(members(SMALL))
    assert search.ask() is None


@every_strategy
@pytest.mark.parametrize("spaces", [{}, {"none": Space({"a": [1, 2]}, lambda params: False)}])
def test_nothing_to_search(strategy, spaces):
    assert Search(spaces, strategy=strategy, priors=[Prior({Config.of("none", {"a": 1}): 1.0})]).ask() is None


@every_strategy
def test_first_comes_first_unless_told_excluded_or_outside(strategy):
    a, b, told, excluded = members(SMALL)[-4:]
    broken = Config.of("tiled", {"tile": 1, "order": "rows", "copy": True, "only": 7})
    search = Search(SMALL, strategy=strategy, first=[told, b, Config("gone"), broken, b, excluded, a])
    search.tell(told, 1.0)
    search.tell(broken, 0.1)
    search.tell(Config("gone"), 0.1)
    search.exclude(excluded)
    tried = drive(search, arbitrary, 1000)
    assert tried[:2] == [b, a]
    assert set(tried) == set(members(SMALL)) - {told, excluded}


@every_strategy
@pytest.mark.parametrize("stop", [3, 17])
@pytest.mark.parametrize("warm", [False, True])
def test_a_resumed_search_goes_on_as_the_first_would_have(strategy, stop, warm, grid):
    priors = [Prior({config: bowl(config, (4, 4, 4, 4)) for config in grid[::97]})] * warm
    whole = drive(Search(GRID, strategy=strategy, seed=3, priors=priors), bowl, 25)
    resumed = Search(GRID, strategy=strategy, seed=3, priors=priors)
    for config in whole[:stop]:
        resumed.tell(config, bowl(config))
    assert drive(resumed, bowl, 25 - stop) == whole[stop:]


@pytest.mark.parametrize("strategy", ["model", "random"])
def test_seeds_differ(strategy):
    assert len({tuple(drive(Search(GRID, strategy=strategy, seed=seed), bowl, 8)) for seed in (-1, 0, 1)}) == 3


@every_strategy
def test_a_billion_configs_are_never_listed(strategy):
    checks = 0

    def constraint(params):
        nonlocal checks
        checks += 1
        return params["p7"] + params["p8"] < 12

    space = Space({f"p{i}": range(1, 11) for i in range(9)}, constraint)
    tracemalloc.start()
    tried = drive(Search({"k": space}, strategy=strategy), lambda config: sum(config.params.values()), 20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert checks < 50_000
    assert peak < 50e6
    assert len(set(tried)) == 20
    assert all(config.params in space for config in tried)


@every_strategy
def test_a_short_list_on_a_vast_grid_is_searched_whole(strategy):
    space = Listed.of([f"p{i}" for i in range(12)], [(row,) * 12 for row in range(20)])
    assert len(drive(Search({"k": space}, strategy=strategy), arbitrary, 100)) == 20


def test_bad_arguments():
    with pytest.raises(InputError, match="Did you mean 'random'"):
        Search(SMALL, strategy="randm")
    for seconds in (0, -1, math.nan, math.inf):
        with pytest.raises(ValueError, match="positive and finite"):
            Search(SMALL).tell(Config("plain"), seconds)


def test_the_model_beats_random_search_with_twice_the_trials():
    assert mean_best(35) < 1.05
    assert mean_best(70, strategy="random") > 1.2


def test_asking_ahead_still_finds_the_optimum():
    search = Search(GRID)
    queue, tried = [search.ask() for _ in range(4)], []
    while len(tried) < 60:
        tried.append(queue.pop(0))
        search.tell(tried[-1], bowl(tried[-1]))
        queue.append(search.ask())
    assert len(set(tried + queue)) == 64
    assert min(map(bowl, tried)) == 1


def test_it_learns_which_configs_fail():
    def clock(config):
        return None if config.params["a"] * config.params["c"] > 32 else bowl(config, (2, 2, 2, 1))

    def failing(strategy):
        later = [c for seed in range(4) for c in drive(Search(GRID, strategy=strategy, seed=seed), clock, 40)[15:]]
        return statistics.fmean(clock(config) is None for config in later)

    assert failing("random") > 0.55
    assert failing("model") < 0.25


def test_a_long_list_of_values_and_a_long_search():
    space = Space({"n": range(1, 20_001), "flag": [False, True]})
    tried = drive(Search({"k": space}), lambda c: 1 + abs(c.params["n"] - 12_345) + 500 * c.params["flag"], 280)
    assert len(set(tried)) == 280
    assert min(abs(config.params["n"] - 12_345) for config in tried if not config.params["flag"]) < 100


def test_a_partial_prior_from_a_near_problem_saves_trials(grid):
    prior = Prior({c: 7 * bowl(c, (5, 3, 6, 1)) for c in random.Random(0).sample(grid, 150)}, 1.0)
    assert mean_best(10, priors=[prior]) < 1.15
    assert mean_best(10) > 1.4


def test_misleading_priors_do_not_trap_it(grid):
    opposite = Prior({config: 1 / bowl(config) for config in grid})
    shuffled = Prior({config: arbitrary(config) for config in grid[::3]})
    assert mean_best(45, priors=[opposite, shuffled]) < 1.05


def test_the_nearest_of_hundreds_of_priors_leads(grid):
    far = [Prior({grid[i]: 1.0, grid[-1]: 2.0}, 3.0 + i) for i in range(300)]
    outside = Config.of("k", grid[0].params | {"a": 4096})
    useless = [Prior({}), Prior({grid[5]: None}), Prior({outside: 1.0, Config("gone"): 1.0}), Prior({}, math.inf)]
    near = Prior({outside: 0.1, grid[777]: 1.0, grid[-1]: 2.0, grid[3]: None}, 0.5)
    assert Search(GRID, priors=[*far, *useless * 5, near]).ask() == grid[777]


def test_a_prior_survives_a_change_of_parameters(grid):
    old = {"a": 32, "b": 4, "c": 64, "mode": "y", "dropped": 1}
    prior = Prior({Config.of("k", old): 1.0, Config.of("k", old | {"a": 1}): 5.0})
    default = Config.of("k", grid[0].params | {"d": 16})
    search = Search(GRID, first=[default], priors=[prior])
    assert drive(search, bowl, 2)[1].params == {"a": 32, "b": 4, "c": 64, "d": 16, "mode": "y"}


def test_learning_ends_at_a_peak_of_the_posterior(monkeypatch):
    rng = np.random.default_rng(0)
    features, hints = rng.uniform(size=(40, 3)), rng.normal(size=(40, 1))
    scores = np.sin(5 * features[:, 0]) + 0.05 * rng.normal(size=40)
    surrogate = Surrogate(np.array([0, 1, 1]), np.ones(2), np.array([0.7]), np.array([0.3]))
    centre = surrogate._logs.copy()

    def density(logs):
        first, others, hint, smooth, noise = np.exp(logs)
        x = features * np.sqrt([first, others, others])
        covariance = smooth * similarity(x, x) + hint * hints @ hints.T + 1 + (noise + 1e-4) * np.eye(40)
        residual = scores - 0.7 * hints[:, 0]
        misfit = residual @ np.linalg.solve(covariance, residual) + np.linalg.slogdet(covariance)[1]
        return -(misfit + np.sum((logs - centre) ** 2) / SPREAD**2) / 2

    monkeypatch.setattr("fusetune.search.surrogate.STEP", 0.02)
    for _ in range(600):
        surrogate.learn(features, hints, scores)
    peak = surrogate._logs
    assert peak[0] > 0 > peak[1]
    assert all(density(peak) > density(peak + step) for step in np.vstack([np.eye(5), -np.eye(5)]) * 0.1)
