"""A job with several tables, or with another device's entries."""

import os
from dataclasses import replace

import pytest
import torch

import fusetune_kernels as fk
from fusetune_core.errors import FusetuneWarning, InputError, TableError
from fusetune_core.table import Ban, Entry, Table
from fusetune_core.types import Config, Device
from fusetune_kernels.ops.rope.description import KERNEL
from fusetune_kernels.registry import find_kernel
from fusetune_kernels.runtime import tables
from fusetune_kernels.runtime.devices import describe_device
from fusetune_kernels.runtime.rescaling import rescaled

CPU = describe_device(torch.device("cpu"))
BIGGER = replace(CPU, units=4 * CPU.units)
TORCH = Config.of("torch")


def entry(seq, config=TORCH, device=CPU):
    problem = KERNEL.problem({"dtype": "fp32", "seq_len": seq, "heads": 8, "head_dim": 16})
    return Entry(problem, device, KERNEL.environment(CPU), config)


def call(seq=32):
    with fk.trace() as calls:
        out = fk.fused_apply_rotary_pos_emb(torch.ones(seq, 1, 8, 16), torch.zeros(seq, 1, 1, 16))
    assert out.eq(1).all()
    return calls[0]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(tables, "_entries_from", "")
    Table([entry(32), entry(64)]).write("site.json")
    Table([entry(64)]).write("mine.json")
    Table([entry(32, device=BIGGER)]).write("bigger.json")
    yield
    fk.load_configs(None)


def start_with(configs, entries_from=""):
    fk.load_configs(None)
    os.environ.update(FUSETUNE_CONFIGS=configs, FUSETUNE_ENTRIES_FROM=entries_from)
    tables.load_from_environment()


def test_a_trace_names_the_layer():
    fk.load_configs(["site.json", "mine.json"])
    assert [call(seq).table for seq in (32, 64, 70, 4096)] == ["site.json", "mine.json", "mine.json", None]
    assert call().entries_from is None
    fk.load_configs([])
    assert call().source == "default"


def test_each_layer_may_have_its_hash():
    fk.load_configs(("site.json", "mine.json"), sha256=[Table.read("site.json").sha256, None])
    assert call().table == "site.json"


@pytest.mark.parametrize(
    ("sources", "options", "error", "words"),
    [
        (["mine.json", "absent.json"], {}, TableError, "absent.json"),
        (["site.json", "mine.json"], {"sha256": "0" * 64}, TableError, "for each table: 2, not 1"),
        (["site.json", "mine.json"], {"sha256": [None, "0" * 64]}, TableError, "mine.json has sha256"),
        ({"site.json", "mine.json"}, {}, TypeError, "layers are a list"),
        ("bigger.json", {"entries_from": "H100"}, InputError, "'H100' matches no device in bigger.json"),
    ],
)
def test_bad_input_raises_and_what_was_loaded_stays(sources, options, error, words):
    fk.load_configs("site.json")
    with pytest.raises(error, match=words):
        fk.load_configs(sources, **options)
    assert call(64).table == "site.json"


def test_a_stale_warning_names_the_layer():
    old = entry(64)
    Table([replace(old, environment=replace(old.environment, torch="1.0"))]).write("mine.json")
    fk.load_configs(["site.json", "mine.json"])
    assert call(32).table == "site.json"
    with pytest.warns(FusetuneWarning, match=r"^mine\.json is stale"):
        call(64)


def test_the_variable_layers_and_goes_on_without_a_broken_table():
    with pytest.warns(FusetuneWarning, match="without 1 of its tables: cannot read the table absent.json"):
        start_with(os.pathsep.join(["site.json", "absent.json", "mine.json"]))
    assert [call(seq).table for seq in (32, 64)] == ["site.json", "mine.json"]


def test_another_devices_entries_are_used_only_on_request_and_show_in_the_trace():
    fk.load_configs("bigger.json")
    with pytest.warns(FusetuneWarning, match="has nothing for .*entries_from"):
        assert call().source == "default"
    fk.load_configs("bigger.json", entries_from=f"x{BIGGER.units}")
    assert (call().source, call().config, call().device, call().entries_from) == ("exact", TORCH, CPU, BIGGER)
    assert (call(4096).source, call(4096).entries_from) == ("default", None)


def test_the_variable_for_the_device_also_serves_later_loads_and_a_bad_one_warns():
    start_with("bigger.json", str(BIGGER))
    assert call().entries_from == BIGGER
    fk.load_configs(["bigger.json"])
    assert call().entries_from == BIGGER
    with pytest.warns(FusetuneWarning, match="FUSETUNE_ENTRIES_FROM is ignored: 'H100' matches no device"):
        start_with("site.json", "H100")
    assert call().source == "exact"


def test_children_get_the_same_layers_and_device(tmp_path):
    os.rename("mine.json", "a,b:c.json")
    fk.load_configs(["a,b:c.json", "bigger.json"], entries_from=BIGGER)
    tables.share_with_children()
    os.chdir(tmp_path.parent)
    start_with(os.environ["FUSETUNE_CONFIGS"], os.environ["FUSETUNE_ENTRIES_FROM"])
    assert [layer.name for layer in tables.loaded().layers] == [f"{tmp_path}/a,b:c.json", f"{tmp_path}/bigger.json"]
    assert tables.loaded().entries_from == BIGGER


def test_more_threads_than_this_device_has_are_scaled_down():
    small = KERNEL.default(entry(32).problem, CPU)
    many, all_here = (Config.of("numba", small.params | {"threads": each.units}) for each in (BIGGER, CPU))
    fk.load_configs(Table([entry(32, many, BIGGER)]), entries_from=BIGGER)
    assert (call().source, call().config) == ("exact", all_here)


@pytest.mark.parametrize(("programs", "expected"), [(132, 114), (8 * 132, 8 * 114), (114, 114), (7, 7)])
def test_an_h100_pcie_runs_an_sxms_number_of_programs_for_each_sm(programs, expected):
    pytest.importorskip("triton")
    norm, pcie = find_kernel("rms_norm"), Device("cuda", "NVIDIA H100 PCIe", "sm_90", 114)
    problem = norm.problem({"pass": "backward"})
    tuned, fitted = (
        Config.of("triton", norm.default(problem, pcie).params | {"programs": each}) for each in (programs, expected)
    )
    assert rescaled(norm, problem, pcie, tuned, 132) == fitted
    assert norm.accepts(problem, pcie, fitted) == (programs != 7)


def test_a_ban_from_before_the_space_gained_a_parameter_still_holds():
    space = fk.Space({"tile": (1, 2), "stages": (1, 2)}, added={"stages": 1})
    ours = fk.Implementation(
        "ours", lambda *args: torch.neg, lambda *args: space, lambda *args: {"tile": 1, "stages": 1}
    )
    kernel = fk.Kernel(
        *("gained", (), lambda problem, device: (torch.ones(2, device=device),), lambda problem, x: -x),
        *((ours, fk.Implementation("torch", lambda *args: torch.neg)), len, len, ()),
    )
    tuned = Entry(kernel.problem({}), CPU, kernel.environment(CPU), Config.of("ours", {"tile": 2, "stages": 1}))
    for tiles, expected in (([], "ours stages=1 tile=2"), ([2], "ours stages=1 tile=1"), ([1, 2], "torch")):
        fk.load_configs(Table([tuned], [Ban("gained", Config.of("ours", {"tile": tile})) for tile in tiles]))
        with fk.trace() as calls:
            kernel(torch.ones(2))
        assert str(calls[0].config) == expected
