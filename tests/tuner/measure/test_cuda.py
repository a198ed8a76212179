"""The code that only a GPU reaches, against stand-ins. The times here are the stand-in's made-up ones."""

import itertools
import os
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest
import torch

from fusetune.measure import nvml, visible_devices
from fusetune.measure.check.workload import Workload
from fusetune.measure.timing import cuda
from fusetune.measure.worker.messages import MeasureRequest
from fusetune.measure.worker.runner import Runner
from fusetune_core.errors import FusetuneError, InputError
from fusetune_kernels.registry import find_kernel
from support import faulty
from support.fake_cuda import UUIDS, Card, StandInWorker
from support.faulty import config, ref

pytest.importorskip("triton")
PROBLEM = faulty.double.problem({})


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(cuda, "_LINGER", 0)
    card = Card()
    with card.install(monkeypatch):
        yield card


def runner(device="cuda:1", ours=()):
    return Runner(SimpleNamespace(announce=lambda *args: None), device, None, 60, ours)


def request(*faults, kernel="on_card"):
    return MeasureRequest(ref(kernel), PROBLEM, tuple(map(config, faults)), "run", None, None)


def test_everything_happens_on_the_chosen_device(card):
    assert visible_devices() == ["cuda:0", "cuda:1"]
    ours = runner()
    ours.trial(request("none"))
    this = ours.identity()
    assert (this.uuid, this.driver, this.device.arch, this.device.units) == (UUIDS[1], "570.86.10", "sm_90", 132)
    assert card.contexts == card.allocated_on == {1}
    assert card.stream.device == torch.device("cuda:1")
    with pytest.raises(InputError, match="no cuda:2: torch sees 2 GPUs"):
        runner("cuda:2")


def test_a_graph_gives_the_devices_time_a_call_on_rotating_inputs(card):
    seen = find_kernel(ref("on_card")).implementations[0].prepare.__globals__["seen"]
    (trial,) = runner().trial(request("none"))
    assert trial.samples == pytest.approx([10e-6] * len(trial.samples))
    assert trial.notes["timer"] == "graph"
    last = seen[-trial.notes["calls"] :][:7]  # 7 inputs and an output make twice the cache
    assert len(set(last)) == len(last)


def test_a_rounds_graphs_share_a_pool_and_a_dead_pool_is_never_named(card):
    ours = runner()
    for rounds in (1, 2):
        fast, failed, slow = ours.round(request("none", "raises", "slow"))
        assert (fast.samples[0], slow.samples[0]) == pytest.approx((10e-6, 30e-6))
        assert (failed.status, card.pools) == ("out_of_resources", rounds)


def checked_on_card():
    hardware, kernel = cuda.Cuda(torch.device("cuda:1"), None), find_kernel(ref("on_card"))
    workload = Workload(kernel, PROBLEM, hardware.device, 16 * hardware.cache_bytes, hardware.synchronize)
    return hardware, workload, workload.check(config("none"), lambda: None)


@pytest.mark.parametrize("seconds", [30e-6, 150e-6, 2e-3])
def test_every_config_takes_turns_over_all_the_copies_whatever_its_host_time(card, seconds):
    hardware, workload, checked = checked_on_card()
    timer = hardware.timer(workload, replace(checked, seconds=seconds), True)
    seen = workload.kernel.implementations[0].prepare.__globals__["seen"]
    seen.clear()
    assert timer.sample() == pytest.approx(10e-6)
    assert len(set(seen)) == len(workload.copies) > 100


def test_a_graph_that_is_not_used_does_not_take_the_others_workspace(card):
    trials = runner().round(request("none", "own_stream", "slow"))
    assert [(each.status, each.notes["timer"]) for each in trials] == [
        ("ok", "graph"),
        ("ok", "clock"),
        ("ok", "graph"),
    ]


def test_graphs_are_destroyed_only_when_no_timer_is_left(card):
    hardware, workload, checked = checked_on_card()
    dropped, kept = (hardware.timer(workload, replace(checked, seconds=1e-3), True) for _ in range(2))
    del dropped
    hardware.release()
    assert (kept.sample(), len(card.graphs)) == (pytest.approx(10e-6), 2)
    del kept
    hardware.release()
    assert not card.graphs


def test_an_in_place_kernel_is_captured_on_fresh_arguments(card):
    (trial,) = runner().trial(request("none", kernel="in_place_on_card"))
    assert (trial.notes["timer"], trial.samples[0]) == ("graph", pytest.approx(10e-6))


@pytest.mark.parametrize("fault", ["reads_back", "own_stream"])
def test_what_a_graph_cannot_hold_is_timed_by_the_clock(card, fault):
    (trial,) = runner().trial(request(fault))
    assert (trial.status, trial.notes["timer"]) == ("ok", "clock")
    assert (card.sync_mode, card.fault) == ("default", None)


def clocks(card, *readings):
    """The clock for the first sample and those after it."""
    rest = itertools.chain(readings, itertools.repeat(readings[-1]))
    card.after_clock_read = lambda: setattr(card, "mhz", next(rest))


def test_samples_in_a_dip_are_taken_again(card):
    clocks(card, 1980, 1200, 1300, 1980)
    (trial,) = runner().trial(request("none"))
    assert trial.samples == pytest.approx([10e-6] * 6)
    assert {"dropped_samples": 2, "dip_mhz": 1200, "clock_mhz": 1980}.items() <= trial.notes.items()


def test_retries_are_bounded(card):
    clocks(card, *[1980] * 4, *range(1500, 0, -100))
    card.reasons = pynvml.nvmlClocksThrottleReasonHwThermalSlowdown
    timer = SimpleNamespace(notes={}, sample=lambda: next(count))
    count = itertools.count(1)
    steady = cuda.Steady(timer, nvml.Card(UUIDS[0]))
    assert [steady.sample() for _ in range(5)] == [1, 2, 3, 4, 8]
    assert (timer.notes["dropped_samples"], timer.notes["dipped_samples"], timer.notes["hot"]) == (3, 1, True)


def test_steady_power_capping_is_only_recorded(card):
    card.mhz, card.reasons = 1400, pynvml.nvmlClocksThrottleReasonSwPowerCap
    (trial,) = runner().trial(request("none"))
    assert trial.notes.keys() == {"timer", "calls", "clock_mhz", "power_capped"}


def test_it_works_without_nvml(card):
    card.nvml, card.processes[1] = False, [77]
    ours = runner()
    (trial,) = ours.trial(request("none"))
    assert (trial.status, trial.notes.keys(), ours.identity().driver) == ("ok", {"timer", "calls"}, "")


@pytest.mark.parametrize("prefix", ["GPU-", "MIG-"])
def test_a_busy_gpu_is_refused_unless_forced(card, prefix):
    card.prefix, card.processes[1] = prefix, [77, 55, os.getpid()]
    with pytest.raises(FusetuneError, match=r"cuda:1 is in use by process 77, which.*--force"):
        runner(ours=(55,))
    assert not card.contexts
    assert runner("cuda:0").identity().uuid == UUIDS[0]
    assert runner(ours=None).identity().uuid == UUIDS[1]


def test_a_machine_that_cannot_run_triton_blames_no_config(card):
    card.probe_error = RuntimeError("Failed to find C compiler")
    with pytest.raises(FusetuneError, match=r"(?s)C compiler.*tune doctor"):
        runner().trial(request("none"))


def test_the_cards_memory_decides_what_is_too_big(card):
    assert "0.1 GB is free" in runner().too_big(ref("on_card"), faulty.double.problem({"size": 10**7}))


def test_a_sticky_fault_or_a_failed_capture_gets_a_new_worker():
    with StandInWorker("cuda:1") as worker:
        assert worker.run().device_uuid == UUIDS[1]
        faults = ("none", "illegal_address", "waits")
        fine, faulted, waiting = worker.round(ref("on_card"), PROBLEM, map(config, faults), "run").trials
    assert (faulted.status, fine.status, waiting.status) == ("crash", "ok", "ok")
    assert "illegal memory access" in faulted.message
    assert waiting.notes["timer"] == "clock"
