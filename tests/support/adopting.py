"""Runs `tune` on jobs that use Triton's interpreter. For sweeps, a stand-in clock takes the place of a GPU."""

import json
import os
import random
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

_WITH_A_STAND_IN = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r}); import {__name__} as m; m.main()"
TRITONS_CHOICE = 32  # the stand-in for Triton's timing likes this BLOCK best


class Job:
    def __init__(self, folder):
        self.folder = folder
        shutil.copy(Path(__file__).with_name("planted.py"), folder / "planted.py")

    def tune(self, *args, status=0, stand_in=False, **variables):
        command = [sys.executable, *(("-c", _WITH_A_STAND_IN) if stand_in else ("-m", "fusetune")), *map(str, args)]
        variables = {**os.environ, "TRITON_INTERPRET": "1", "TMPDIR": str(self.folder), **variables}
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def record(self, *cases, output="shapes.jsonl"):
        return self.tune("record", "-o", output, "--", sys.executable, "planted.py", *cases)

    def audit(self, *args, status=0):
        return json.loads(self.tune("audit", *args, "--json", status=status).stdout)

    def launched(self, *cases, options=("--configs", "configs.json"), **variables):
        """The configs that the job's launches of `rows` took."""
        done = self.tune("exec", *options, "--", sys.executable, "planted.py", *cases, **variables)
        return json.loads(done.stdout)


class _Clock:
    """A larger BLOCK is faster, and two warps are fastest of all."""

    def __init__(self, params):
        self.notes, self._noise = {"timer": "stand-in"}, random.Random(0)
        self._seconds = 1e-2 / params["BLOCK"] * (0.5 if params["num_warps"] == 2 else 1)

    def sample(self):
        return self._seconds * self._noise.uniform(0.999, 1.001)


def runner(*args):
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.autotuner import Autotuner

    from fusetune.measure.check.workload import Workload
    from fusetune.measure.timing import contention
    from fusetune.measure.worker import runner as module

    contention.PROC, module._refuse_interpreter = Path("/no-proc"), lambda: None
    made, check, configs = module.Runner(*args), Workload.check, {}

    def noting(workload, config, announce):
        checked = check(workload, config, announce)
        configs[checked.launch] = config
        return checked

    def do_bench(call, quantiles):
        call()
        return [float(sys._getframe(1).f_locals["config"].kwargs["BLOCK"] != TRITONS_CHOICE)] * 3

    Workload.check, Autotuner.do_bench = noting, staticmethod(do_bench)
    made._hardware.timer = lambda workload, checked, graph: _Clock(configs[checked.launch].params)
    made._hardware.cache_bytes, made.peaks = 1, lambda: (None, {})  # nothing fits, so there are no warm samples
    return made


def main():
    from fusetune.measure import Worker

    Worker._RUNNER = f"{__name__}:runner"
    runpy.run_module("fusetune", run_name="__main__", alter_sys=True)
