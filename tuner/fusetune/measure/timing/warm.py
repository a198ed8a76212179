"""Times a call as a model makes it: on inputs that were just written, with its outputs used straight after.

A sweep's own samples find the caches cold. A config that wins only there, such as one that writes around the cache,
would make a job slower.
"""

from dataclasses import replace
from typing import Any

import torch

from fusetune.measure.check.tensors import raw, storages, total_bytes
from fusetune.measure.check.workload import Checked, Workload


def fits_in_cache(workload: Workload, cache_bytes: int) -> bool:
    """Whether a job could find the inputs or the outputs warm at all."""
    return any(
        0 < size <= cache_bytes for size in (total_bytes(workload.copies[0].args), workload.expected.total_bytes)
    )


def between_producer_and_consumer(workload: Workload, checked: Checked) -> Checked:
    """The same call with both around it. They cost every config alike, but for what the config left in the cache."""
    launch, mutates = checked.launch, workload.kernel.mutates
    first = workload.copies[0].args

    def chain(*args: Any) -> Any:
        args = args if mutates else first  # an update must go to the copy whose turn it is
        for t in storages(args).values():
            _words(t).bitwise_or_(0)
        result = launch(*args)
        for t in storages((result, [args[at] for at in mutates])).values():
            _words(t).bitwise_or_(0)
        return result

    return replace(checked, launch=chain, seconds=3 * checked.seconds)


def _words(t: torch.Tensor) -> torch.Tensor:
    """Its whole storage as integers, which pass through at the speed of memory."""
    memory = raw(t)
    return memory if len(memory) % 4 or not len(memory) else memory.view(torch.int32)
