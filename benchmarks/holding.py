"""Do a table's gains hold in a job? Times each winner against the default, on cold inputs and as a model would call it.

python benchmarks/holding.py TABLE

It shares no timing code with the tuner. When warm, a producer writes each input and a consumer reads the output.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from device import DEVICE
from printing import heading, row

from fusetune_core.table import Table
from fusetune_kernels.registry import find_kernel
from fusetune_kernels.runtime.devices import describe_device

FLOOR = 0.95
_EVICT = torch.zeros(32 << 20, device=DEVICE)


def seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    wait = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    result = work()
    wait()
    return time.perf_counter() - started, result


def cold(launch: Callable[..., Any], args: tuple[Any, ...]) -> tuple[float, float]:
    _EVICT.add_(1)
    return seconds(lambda: launch(*args))[0], 0.0


def warm(launch: Callable[..., Any], args: tuple[Any, ...]) -> tuple[float, float]:
    """The call's seconds and the consumer's, which pays for an output that is not in the cache."""
    for t in args:
        if isinstance(t, torch.Tensor) and t.is_floating_point() and 0 not in t.stride():
            t.neg_()
    took, result = seconds(lambda: launch(*args))
    first = result[0] if isinstance(result, tuple) else args[0] if result is None else result
    return took, seconds(first.neg_)[0]


def speedup(state: Any, launches: list[Any], args: tuple[Any, ...], turns: int) -> float:
    """The default's time over the winner's, which is charged with whatever it adds to the consumer."""
    ratios, shuffler = [], random.Random(0)
    for _ in range(turns):
        times = {side: [state(launches[side], args) for _ in range(2)][1] for side in shuffler.sample(range(2), 2)}
        (default, after_default), (winner, after_winner) = times[0], times[1]
        ratios.append((winner + after_winner - after_default) / default)
    return 1 / statistics.median(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--turns", type=int, default=60)
    options, device, found = parser.parse_args(), describe_device(DEVICE), []
    heading("problem", "the table says", "cold", "warm")
    for entry in Table.read(options.table).entries:
        kernel, problem = find_kernel(entry.problem.kernel), entry.problem
        if entry.device == device and entry.config != (default := kernel.default(problem, device)):
            args = kernel.make_inputs(problem, DEVICE)
            launches = [kernel.prepare(problem, config, *args) for config in (default, entry.config)]
            found.append([speedup(state, launches, args, options.turns) for state in (cold, warm)])
            row(str(problem), *(f"{each or float('nan'):.2f}×" for each in (entry.speedup, *found[-1])))
    for name, gains in zip(("Cold", "Warm"), zip(*found, strict=True), strict=False):
        below = sum(gain < FLOOR for gain in gains)
        print(
            f"\n{name}: a mean of {statistics.geometric_mean(gains):.2f}×; {below} of {len(gains)} are below {FLOOR}×."
        )


if __name__ == "__main__":
    main()
