"""`fusetune.verify`. A clock that the kernel itself moves stands in for time."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import fusetune
import fusetune_kernels as fk
from fusetune import verification
from fusetune_core.errors import InputError, TableError
from fusetune_core.table import Entry, Table
from fusetune_core.types import Config
from fusetune_kernels.runtime import tables
from fusetune_kernels.runtime.devices import describe_device


class Job:
    """A step is 6 ms of other work, and three calls that each take `cost` ms."""

    def __init__(self, monkeypatch, tmp_path):
        self.now, self.steps, self.path = 0.0, 0, tmp_path / "configs.json"
        monkeypatch.setattr(verification, "time", self)

        @fk.autotune([{"cost": cost} for cost in (4, 1, 8)], ["n"], axes={"n": 1}, make_inputs=print, reference=print)
        def kernel(x, n, *, cost):
            self.now += cost / 1e3

        self.kernel = kernel

    def perf_counter(self):
        return self.now

    def step(self):
        self.steps += 1
        self.now += 6e-3 * (1 + 0.01 * (self.steps * 7 % 5 - 2))
        for n in (100, 150, 100_000):
            self.kernel(torch.ones(1), n)

    def table(self, cost):
        kernel, device = self.kernel.description, describe_device(torch.device("cpu"))
        config = Config.of("function", {"cost": cost})
        Table([Entry(kernel.problem({"n": 100}), device, kernel.environment(device), config)]).write(self.path)
        return self.path


@pytest.fixture
def job(monkeypatch, tmp_path):
    yield Job(monkeypatch, tmp_path)
    fk.load_configs(None)


@pytest.mark.parametrize(
    ("cost", "verdict", "speedup", "share"),
    [(1, "faster", 1.5, 0.5), (4, "no difference", 1, 2 / 3), (8, "slower", 18 / 26, 20 / 26)],
)
def test_the_verdict_the_calls_and_the_share(job, cost, verdict, speedup, share):
    result = fusetune.verify(job.step, job.table(cost))
    assert (result.verdict, result.calls) == (verdict, {"exact": 1, "nearest": 1, "default": 1})
    assert (result.speedup.value, result.kernel_share) == pytest.approx((speedup, share), rel=0.02)
    assert result.speedup.low <= result.speedup.value <= result.speedup.high
    assert ("no difference" in str(result)) == (verdict == "no difference") and "1 exact, 1 nearest" in str(result)


def test_layers_and_another_devices_entries(job):
    slow, fast = (Table.read(job.table(cost)).entries[0] for cost in (8, 1))
    other = replace(fast.device, name="Other")
    layers = [Table([replace(each, device=other)]) for each in (slow, fast)]
    assert fusetune.verify(job.step, layers, entries_from="Other").verdict == "faster"


def test_the_loaded_table_stays_whatever_happens(job):
    fk.load_configs(job.table(8))
    before = tables.loaded()
    fusetune.verify(job.step, job.table(1))
    for step, table, error in (
        (lambda: 1 / 0, job.path, ZeroDivisionError),
        (job.step, job.path.with_name("absent.json"), TableError),
        (job.step, None, InputError),
        (None, job.path, TypeError),
    ):
        with pytest.raises(error):
            fusetune.verify(step, table)
    assert tables.loaded() is before


def test_importing_the_package_loads_no_torch():
    subprocess.run([sys.executable, "-c", "import sys, fusetune; assert 'torch' not in sys.modules"], check=True)
