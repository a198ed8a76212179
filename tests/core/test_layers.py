"""Lookup in several tables, and in another device's entries."""

from dataclasses import replace

import pytest

from fusetune_core.errors import InputError
from fusetune_core.layers import Layer, Layers, find_device
from fusetune_core.table import Ban, Entry, Table
from fusetune_core.types import Config, Device, Environment, Problem

SXM = Device("cuda", "NVIDIA H100 80GB HBM3", "sm_90", 132)
PCIE = Device("cuda", "NVIDIA H100 PCIe", "sm_90", 114)
CPU8, CPU16 = (Device("cpu", "AMD EPYC", "x86_64-avx2", threads) for threads in (8, 16))


def problem(n):
    return Problem.of("k", "forward", "bf16", {"n": n})


def config(tile, **more):
    return Config.of("triton", {"tile": tile, **more})


def entry(n, tile, device=SXM, **more):
    return Entry(problem(n), device, Environment("abc", "2.13", "triton 3.6"), config(tile), **more)


def layers(*tables, entries_from=None):
    return Layers([Layer(table, name) for table, name in zip(tables, "abc", strict=False)], entries_from)


def chosen(loaded, n, device=SXM, **options):
    found = loaded.find(problem(n), device, **options)
    return found and (found.config.params["tile"], found.layer)


def test_a_later_layer_wins_even_over_a_pin_but_its_nearest_entry_loses_to_an_exact_one():
    site, mine = Table([entry(64, 1, pinned=True), entry(128, 2)]), Table([entry(64, 3), entry(512, 4)])
    loaded = layers(site, mine)
    assert [chosen(loaded, n) for n in (64, 128, 512, 140)] == [(3, "b"), (2, "a"), (4, "b"), (2, "a")]
    assert chosen(layers(mine, site), 64) == (1, "b")
    assert [chosen(each, 256)[1] for each in (loaded, layers(mine, site))] == ["b", "b"]  # equally near
    assert sorted(each.config.params["tile"] for each in loaded.table.entries) == [2, 3, 4]


def test_an_unusable_entry_gives_way_to_the_one_beneath():
    loaded = layers(Table([entry(64, 1)]), Table([entry(64, 2)]), Table([entry(64, 3, repeatable=False), entry(65, 4)]))
    assert chosen(loaded, 64, repeatable_only=True) == (2, "b")
    assert chosen(loaded, 64, valid=lambda each: each in (config(1), config(4))) == (1, "a")


@pytest.mark.parametrize("order", [1, -1])
def test_a_ban_holds_for_the_layers_above_and_below(order):
    tables = [Table([entry(64, 1)], [Ban("k", config(2))]), Table([entry(64, 2, pinned=True)])]
    loaded = layers(*tables[::order])
    assert chosen(loaded, 64)[0] == 1
    assert loaded.table.bans == tables[0].bans


@pytest.mark.parametrize(
    ("stored", "banned", "covered"),
    [({"stages": 1}, {}, True), ({}, {"stages": 1}, True), ({"stages": 2}, {}, False), ({}, {"stages": 2}, False)],
)
def test_a_ban_follows_its_config_when_the_space_gains_a_parameter(stored, banned, covered):
    table = Table([replace(entry(64, 1), config=config(1, **stored))], [Ban("k", config(1, **banned))])
    assert (chosen(layers(table), 64, added=lambda implementation: {"stages": 1}) is None) == covered


def test_another_devices_entries_serve_only_on_request_after_its_own_and_within_its_kind():
    table = Table([entry(64, 1), entry(4096, 2), entry(100, 3, PCIE)])
    assert chosen(layers(table), 4096, PCIE) is None
    loaded = layers(table, entries_from=SXM)
    assert [chosen(loaded, n, PCIE)[0] for n in (64, 4096, 5000)] == [3, 2, 2]
    assert chosen(loaded, 64, CPU8) is None and not loaded.serves(CPU8)


@pytest.mark.parametrize("device", [SXM, PCIE, None])
def test_either_devices_ban_holds_for_the_others_entry(device):
    assert (
        chosen(layers(Table([entry(64, 1)], [Ban("k", config(1), None, device)]), entries_from=SXM), 64, PCIE) is None
    )


def test_the_other_devices_ban_leaves_a_devices_own_entry_alone():
    table = Table([entry(64, 2), entry(64, 1, PCIE)], [Ban("k", config(1), None, SXM)])
    assert chosen(layers(table, entries_from=SXM), 64, PCIE) == (1, "a")


def test_a_config_that_is_banned_once_rescaled_is_skipped():
    def rescale(config_, units):
        return config(config_.params["tile"] * PCIE.units // units)

    table = Table([entry(64, 132), entry(128, 264)], [Ban("k", config(114), None, PCIE)])
    assert chosen(layers(table, entries_from=SXM), 64, PCIE, rescale=rescale) == (228, "a")


FOUR = layers(Table(entry(1, 1, device) for device in (SXM, PCIE, CPU8, CPU16))).layers


@pytest.mark.parametrize(
    ("name", "device"),
    [(SXM, SXM), (str(PCIE), PCIE), ("h100-pcie", PCIE), ("HBM3", SXM), ("x8", CPU8), (" EPYC ×16 ", CPU16)],
)
def test_a_device_is_named_by_words_of_its_own(name, device):
    assert find_device(name, FOUR) == device


@pytest.mark.parametrize(
    ("name", "count"), [("H100", "2 devices"), ("AMD EPYC", "2 devices"), ("H10", "no device"), ("", "no device")]
)
def test_a_name_that_is_not_one_devices_lists_them(name, count):
    with pytest.raises(InputError, match=f"matches {count} in a.* It holds: AMD EPYC .*NVIDIA H100 PCIe"):
        find_device(name, FOUR)
