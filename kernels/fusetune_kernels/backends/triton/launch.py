"""Launches a Triton kernel with less host time than `kernel[grid](...)`, on the tensors' device and current stream."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fusetune_kernels._torch_compat import current_gpu

MAX_PROGRAMS = 2**31 - 1


class TritonLaunch:
    """One kernel with its grid, sizes, strides and constants fixed: `launch(*tensors, floats=(eps,))`.

    The kernel takes its pointers first (None for an unused one), then any floats that change between calls, then
    `fixed` by name. Triton specialises on dtypes, integer values and pointer alignment. Only the last can change here,
    so the compiled kernel is kept for calls whose pointers are all aligned, and the rest go through Triton's binder.
    `descriptors.DescriptorLaunch` adds tensor descriptors to the arguments.
    """

    def __init__(
        self, kernel: Any, programs: int, device: torch.device, fixed: Mapping[str, Any], **options: Any
    ) -> None:
        if programs > MAX_PROGRAMS:
            raise ValueError(f"{programs:,} programs do not fit a grid, which holds {MAX_PROGRAMS:,}")
        self._kernel, self._grid = kernel, (programs, 1, 1)
        self._index = device.index if device.type == "cuda" else None
        self._fixed = tuple(fixed[name] for name in kernel.arg_names[len(kernel.arg_names) - len(fixed) :])
        self._options = {"enable_fp_fusion": True, **options}
        self._kept: Callable[..., None] | None = None

    def __call__(self, *tensors: torch.Tensor | None, floats: tuple[float, ...] = ()) -> None:
        if self._index is not None and self._index != current_gpu():
            with torch.cuda.device(self._index):
                return self(*tensors, floats=floats)
        addresses = 0
        for tensor in tensors:
            if tensor is not None:
                addresses |= tensor.data_ptr()
        if self._kept is not None and not addresses & 15:
            self._kept(*tensors, *floats, *self._fixed)
        elif self._grid[0]:
            compiled = self._kernel[self._grid](*tensors, *floats, *self._fixed, **self._options)
            # The interpreter compiles nothing. AMD's backend also specialises on the size of each storage.
            if compiled is not None and not addresses & 15 and compiled.metadata.target.backend == "cuda":
                self._kept = compiled[self._grid]
        return None
