"""Runs a test's function in a child that interprets Triton, whatever the test process itself has done to Triton."""

import multiprocessing
import runpy
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import torch

import fusetune_kernels as fk
from fusetune_core.table import Entry, Table
from fusetune_kernels.runtime import tables
from fusetune_kernels.runtime.devices import describe_device
from support import interpreter

EXAMPLES = Path(__file__).parents[2] / "examples"
CPU = torch.device("cpu")


def load_table(kernel, point, config):
    """Loads a table with one entry, for this CPU."""
    device = describe_device(CPU)
    tables.install(Table([Entry(kernel.problem(point), device, kernel.environment(device), config)]))


def call_in_file(file, name, args):
    torch.manual_seed(0)
    fk.load_configs(None)
    runpy.run_path(file)[name](*args)


@cache
def _child():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=interpreter.enable)


def interpret(function, *args):
    _child().submit(call_in_file, function.__code__.co_filename, function.__name__, args).result()
