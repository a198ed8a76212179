"""Small kernels with every fault that the tuner must catch. The parameter `fault` chooses one."""

import ctypes
import itertools
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fusetune_core.axes import Axis
from fusetune_core.space import Space
from fusetune_core.types import TORCH, Config
from fusetune_kernels.kernel import Implementation, Kernel

_calls = itertools.count()
seen = []  # the address of each input that `record` was given


def ref(name="double"):
    return f"{Path(__file__).resolve()}:{name}"


def config(fault):
    return Config.of("ours", {"fault": fault})


def _poke(tensor, element):
    ctypes.memset(tensor.data_ptr() + element * tensor.itemsize, 0xFF, tensor.itemsize)


def _hang_with_a_child():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path(os.environ["TMPDIR"], "hanging").write_text(f"{os.getpid()} {child.pid}\n")
    ctypes.PyDLL(None).sleep(600)  # holds the GIL, as a compiled loop may


def _hoard():
    hoard = []
    while len(hoard) < 100:
        hoard.append(torch.ones(1 << 22))
        time.sleep(0.02)


def _raise(error):
    raise error


def _bump(out):
    out[0] = torch.nextafter(out[0], out[0] + (-1) ** next(_calls))


FAULTS = {
    "none": lambda x, out: None,
    "record": lambda x, out: seen.append(x.data_ptr()),
    "slow": lambda x, out: time.sleep(0.02),
    "workspace": lambda x, out: torch.empty(1000).fill_(0),
    "wrong": lambda x, out: out.mul_(1.001),
    "skips_last_tile": None,
    "skips_last_tile_in_numpy": None,
    "wrong_dtype": None,
    "past_the_end": lambda x, out: _poke(out, len(out)),
    "before_the_start": lambda x, out: _poke(out, -1),
    "past_the_input": lambda x, out: ctypes.memset(x.data_ptr() + x.nbytes, 0, 4),
    "past_the_workspace": lambda x, out: _poke(torch.zeros(10), 12),
    "changes_input": lambda x, out: x[5].add_(1),
    "varies": lambda x, out: _bump(out),
    "raises": lambda x, out: _raise(IndexError("tile 7 of 6")),
    "no_build": None,
    "no_memory": lambda x, out: torch.empty(1 << 60, dtype=torch.uint8),
    "hoards": lambda x, out: _hoard(),
    "hangs": lambda x, out: _hang_with_a_child(),
    "segfaults": lambda x, out: ctypes.string_at(0),
    "exits": lambda x, out: (print("last words", flush=True), os._exit(3)),
    "exits_while_timed": None,
    "changes_input_while_timed": None,
}


def _prepare(problem, params, first):
    fault, calls = params["fault"], itertools.count()
    if fault == "no_build":
        raise ValueError("no such tile")

    def launch(x):
        out = torch.from_numpy(np.empty(len(x), np.float32)) if "numpy" in fault else torch.empty_like(x)
        count = len(x) - 8 * fault.startswith("skips")
        torch.mul(x[:count], 2, out=out[:count])
        if fault.endswith("_while_timed") and next(calls) > 8:
            FAULTS[fault.removesuffix("_while_timed")](first, out)
        if FAULTS[fault]:
            FAULTS[fault](x, out)
        return out.double() if fault == "wrong_dtype" else out

    return launch


double = Kernel(
    name="double",
    axes=(Axis("size", 4096),),
    make_inputs=lambda problem, device: (torch.randn(problem["size"], device=device),),
    reference=lambda problem, x: x * 2,
    implementations=(
        Implementation("ours", _prepare, lambda p, d: Space({"fault": tuple(FAULTS)}), lambda p, d: {"fault": "none"}),
        Implementation(TORCH, lambda problem, params, x: _prepare(problem, {"fault": "varies"}, x)),
    ),
    bytes=lambda problem: 8 * problem["size"],
    flops=lambda problem: problem["size"],
    sources=(Path(__file__),),
)
waived = replace(double, name="waived", repeatable=False)
no_reference = replace(double, name="no_reference", reference=lambda problem, x: x.view(7, -1))
fatal_reference = replace(double, name="fatal_reference", reference=lambda problem, x: os._exit(1))


def _prepare_on_card(problem, params, x):
    from support.fake_cuda import card

    fault = params["fault"]

    def launch(x):
        out = torch.empty_like(x)
        if fault == "reads_back":
            card.read_back()
        if fault == "waits":
            card.wait()  # torch's debug mode does not see every way to wait
        if fault == "illegal_address":
            card.fault = "an illegal memory access was encountered"
        if fault == "raises":
            raise RuntimeError("Triton Error [CUDA]: too many resources requested for launch")

        def work():
            seen.append(x.data_ptr())
            torch.mul(x, 2, out=out)

        card.launch(work, 30 if fault == "slow" else 10, own_stream=fault == "own_stream")
        return out

    return launch


def _prepare_in_place(problem, params, x):
    from support.fake_cuda import card

    return lambda x: card.launch(lambda: x.mul_(2), 10)


on_card = replace(
    double, name="on_card", implementations=(Implementation("ours", _prepare_on_card, compiler="triton"),)
)
in_place_on_card = replace(
    double, name="in_place_on_card", mutates=(0,), implementations=(Implementation("ours", _prepare_in_place),)
)
