import ctypes
import platform
import resource
import subprocess
import sys

import pytest
import torch

from fusetune.measure import heap, host
from fusetune.measure.check.workload import Workload
from fusetune.measure.timing.timers import ClockTimer
from fusetune.stats.stopping import round_done, trial_done
from support import faulty


def taken(samples, best=None, late=False):
    """How many of these samples a trial takes."""
    return next(n for n in range(1, 99) if trial_done(samples[:n], best, sum(samples[:n]), late))


def test_a_trial_stops_when_tight_losing_slow_or_late():
    steady, noisy = [5e-4] * 99, [5e-4, 7e-4] * 50
    assert taken(steady) == 6
    assert taken(noisy) == taken(noisy, best=5e-4) == 50
    assert taken(noisy, best=4e-4) == 3
    assert taken([0.5] * 99, best=0.45) == 3
    assert taken([0.5] * 99, best=0.1) == taken(noisy, late=True) == 1


def test_one_slow_sample_does_not_make_a_loser():
    assert taken([5e-3, *[5e-4] * 98], best=5e-4) > 3


def test_a_round_takes_7_to_60_samples():
    def length(each, late=False):
        return next(n for n in range(1, 99) if round_done(n, n * each, late))

    assert (length(0.001), length(0.05), length(5), length(0.001, late=True)) == (60, 30, 10, 7)


def test_calls_take_turns_over_twice_the_cache():
    workload = Workload(faulty.double, faulty.double.problem({}), torch.device("cpu"), 1 << 17, lambda: None)
    timer = ClockTimer(workload, workload.check(faulty.config("record"), lambda: None))
    faulty.seen.clear()
    for _ in range(20):
        timer.sample()
    assert len(set(faulty.seen[:15])) == len(set(faulty.seen)) == 15  # and one output makes 16 × 16 KiB


HOLE = """
import ctypes, mmap, resource, torch
from fusetune.measure import heap

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.empty(heap.FRESH, dtype=torch.uint8).fill_(1)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

heap.settle()
blocks = [torch.empty(16 << 20, dtype=torch.uint8) for _ in range(6)]
start = blocks[0].data_ptr() // 4096 * 4096
ctypes.CDLL(None).madvise(ctypes.c_size_t(start), ctypes.c_size_t(80 << 20), mmap.MADV_HUGEPAGE)
blocks = [block.fill_(1) for block in blocks][-1]
reused = faults()
heap.forget()
print(reused, faults())
"""


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or heap.huge_page_mode() == "always", reason="counts 4 KiB faults"
)
def test_a_large_output_faults_its_pages_whatever_ran_before():
    _, fresh = map(int, subprocess.check_output([sys.executable, "-c", HOLE]).split())
    assert fresh >= heap.FRESH // resource.getpagesize() * 0.95


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs mallopt")
def test_poisoned_memory_is_nan():
    with heap.poisoned():
        block = torch.empty(1 << 16)
    assert ctypes.string_at(block.data_ptr(), block.nbytes) == b"\xff" * block.nbytes


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / f"memory.{name}").write_text(text)


def test_cgroup_limits_count_at_every_level_and_cached_files_do_not(tmp_path):
    write(tmp_path / "job/step", max="max\n", current="10\n", stat="")
    write(tmp_path / "job", max="1000\n", current="900\n", stat="anon 500\ninactive_file 300\nactive_file 100\n")
    write(tmp_path / "memory", limit_in_bytes="700\n", usage_in_bytes="650\n", stat="total_inactive_file 20\n")
    (tmp_path / "cgroup").write_text("0::/job/step\n4:memory:/outside/the/container\n3:cpu:/job\n")
    assert list(host.cgroup_room(tmp_path, tmp_path / "cgroup")) == [500, 70]
