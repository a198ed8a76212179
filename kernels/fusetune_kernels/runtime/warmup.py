"""Compiles ahead what a recorded job will need."""

import os
from collections import defaultdict
from collections.abc import Iterable

import torch

from fusetune_core.errors import InputError
from fusetune_core.shapes import read_recording
from fusetune_core.types import Problem
from fusetune_kernels.registry import find_kernel
from fusetune_kernels.runtime.devices import describe_device
from fusetune_kernels.runtime.dispatch import choices, launch_first
from fusetune_kernels.runtime.warnings import warn_once

_MANY = 16  # an axis with more values than this is a length, which no kernel takes as a constant


def warmup(shapes_path: str | os.PathLike[str], *, device: str | torch.device | None = None) -> int:
    """Runs each distinct kernel variant that the recorded calls need, once, and returns how many calls that took.

    Call it after `load_configs`. The device defaults to the current GPU, if there is one. Random state is left alone.
    """
    target = torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    hardware, done = describe_device(target), set()
    recording = read_recording(shapes_path)  # a library's kernels are left out: finding them would import it
    libraries = {problem.kernel for problem in (*recording.launches, *recording.reasons)}
    problems = sorted((p for p in recording.calls if p.kernel not in libraries), key=lambda problem: problem.sizes)
    lengths = _lengths(problems)
    with torch.random.fork_rng([target] if target.type == "cuda" else []), torch.no_grad():
        for problem in problems:
            if not all(size for _, size in problem.sizes):
                continue
            try:
                kernel = find_kernel(problem.kernel)
            except InputError:
                warn_once(("warmup", problem.kernel), f"warmup skips {problem.kernel!r}, which is not installed")
                continue
            calls = choices(kernel, problem, hardware)
            sizes = tuple(_class(n) if (problem.family, axis) in lengths else n for axis, n in problem.sizes)
            if (variant := (problem.family, calls[0].config, sizes)) not in done:
                launch_first(kernel, calls, kernel.make_inputs(problem, target))
                done.add(variant)
    return len(done)


def _lengths(problems: Iterable[Problem]) -> set[tuple[object, str]]:
    values = defaultdict(set)
    for problem in problems:
        for axis, size in problem.sizes:
            values[problem.family, axis].add(size)
    return {axis for axis, sizes in values.items() if len(sizes) > _MANY}


def _class(length: float) -> tuple[int, int]:
    """Triton specialises on 1, and on a length or a stride made from it being a multiple of 16."""
    whole = int(length)
    return whole.bit_length(), min(whole & -whole, 16)
