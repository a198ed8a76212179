"""What the search does with the compiler's reports."""

import pytest

from fusetune.search import Search
from fusetune_core.space import Space
from fusetune_core.types import Config

SPACES = {"k": Space({"tile": range(1, 13)}), "other": Space({"tile": [1, 2]})}


def tile(size, implementation="k"):
    return Config.of(implementation, {"tile": size})


def order(search):
    tried = []
    for config in iter(search.ask, None):
        tried.append(config)
        search.tell(config, config.params["tile"])
    return tried


def test_heavy_spills_and_misfits_come_last_and_once():
    search = Search(SPACES)
    assert not search.report(tile(5), spill_bytes=0)
    assert search.report(tile(1), launches=False)
    assert search.report(tile(2), spill_bytes=9000)
    assert search.report(tile(3), spill_bytes=2000)
    tried = order(search)
    assert tried[-3:] == [tile(3), tile(2), tile(1)]
    assert len(tried) == len(set(tried)) == 14


@pytest.mark.parametrize("spill", [None, 0, 24, 512])
def test_a_small_spill_changes_nothing(spill):
    search = Search(SPACES)
    search.report(tile(5), spill_bytes=0)
    assert not search.report(tile(1), spill_bytes=spill)
    assert order(search) == order(Search(SPACES))


def test_a_spill_is_judged_beside_its_own_implementation():
    search = Search(SPACES)
    search.report(tile(1, "other"), spill_bytes=0)
    deferred = [search.report(tile(size), spill_bytes=spill) for size, spill in ((1, 2000), (2, 4000), (3, 9000))]
    assert deferred == [False, False, True]


def test_a_config_that_was_asked_for_is_deferred_only_once():
    search = Search(SPACES)
    config = search.ask()
    assert search.report(config, launches=False)
    assert [*iter(search.ask, None)][-1] == config
    assert not search.report(config, launches=False)
    assert search.ask() is None


def test_a_default_a_result_and_a_ban_outrank_a_report():
    search = Search(SPACES, first=[tile(1)])
    search.tell(tile(2), 1.0)
    search.exclude(tile(3))
    assert not any(search.report(tile(size), launches=False) for size in (1, 2, 3, 99))
    assert all(search.report(tile(size), launches=False) for size in (4, 5))
    search.tell(tile(4), 1.0)
    search.exclude(tile(5))
    tried = order(search)
    assert tried[0] == tile(1)
    assert set(tried).isdisjoint(map(tile, (2, 3, 4, 5, 99)))


@pytest.mark.parametrize("strategy", ["random", "exhaustive"])
def test_the_other_strategies_keep_their_order(strategy):
    search = Search(SPACES, strategy=strategy)
    assert not search.report(tile(1), launches=False)
    assert order(search) == order(Search(SPACES, strategy=strategy))
