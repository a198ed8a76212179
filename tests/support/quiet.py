"""Load for tests. They share the cores, so most use a worker that sees no counters and is never noisy by chance."""

import contextlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

from fusetune.measure import Worker
from fusetune.measure.timing import contention

RUNNER = "support.quiet:runner"
NOWHERE = Path(__file__).with_name("no-proc")


def runner(*args):
    from fusetune.measure.worker.runner import Runner

    contention.PROC = NOWHERE
    return Runner(*args)


def function_runner(*args):
    from fusetune.measure.functions.runner import FunctionRunner

    contention.PROC = NOWHERE
    return FunctionRunner(*args)


@contextlib.contextmanager
def busy_cores(cores):
    """A real busy process on each. One that is left behind ends within a minute."""
    code = "import time\nend = time.monotonic() + 60\nprint(flush=True)\nwhile time.monotonic() < end: pass"
    with contextlib.ExitStack() as stack:
        for core in cores:
            process = stack.enter_context(subprocess.Popen([sys.executable, "-Sc", code], stdout=subprocess.PIPE))
            stack.callback(process.kill)
            process.stdout.readline()
            os.sched_setaffinity(process.pid, {core})
        yield


class Surroundings:
    """A worker that loads no torch."""

    def __init__(self, progress):
        pass

    def cores(self):
        return os.sched_getaffinity(0)

    def babble(self):
        print("5 µs", flush=True)
        os.write(1, b"\xff\xfe")
        os._exit(3)


def main():
    """As `python -m fusetune`."""
    Worker._RUNNER = RUNNER
    runpy.run_module("fusetune", run_name="__main__", alter_sys=True)
