"""Launches a Triton kernel that loads or stores through tensor descriptors. A space may import this without Triton."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fusetune_kernels.backends.triton.launch import TritonLaunch

DESCRIPTOR_ARCHS = ("sm_90", "sm_100")  # where a space offers descriptors

_thread = threading.local()


class Blocks(NamedTuple):
    """A view of the memory behind one of a kernel's pointers, and the block of it that one access moves."""

    pointer: str  # the name of the kernel's argument
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]  # in elements
    block: Sequence[int]  # powers of two, the last of at least 16 bytes


def describable_strides(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> list[int] | None:
    """The strides for a descriptor of this view, or None if the GPU's copy engine cannot walk it."""
    if not 1 <= len(shape) <= 5 or not all(0 < size < 2**31 for size in shape):
        return None
    if shape[-1] > 1 and strides[-1] != 1:
        return None
    unit = 16 // dtype.itemsize
    walked, span = [1], shape[-1]
    for size, stride in zip(shape[-2::-1], strides[-2::-1], strict=True):
        if size == 1:  # its stride is never used, and may be anything
            stride = -(-span // unit) * unit
        if stride % unit or not 0 < stride * dtype.itemsize < 2**40:
            return None
        walked.insert(0, stride)
        span = max(span, size * stride)
    return walked


def _bind_context(device: torch.device) -> None:
    """Triton encodes a descriptor before it makes a CUDA context current, and a new thread (autograd's) has none."""
    if device.type == "cuda" and device.index == torch.cuda.current_device():  # a switch of device binds one itself
        torch.cuda.set_device(device)
        _thread.bound = True


class DescriptorLaunch:
    """A `TritonLaunch`, called in the same way, that also passes a tensor descriptor for each entry of `descriptors`.

    The kernel takes its pointers, then the descriptors in that order, then its floats and `fixed`:

        def kernel(x, out, x_blocks, eps, rows, ...):
            if x_blocks is None:
                tile = tl.load(x + ..., mask, other=0.0)
            else:
                tile = x_blocks.load([row, column])

        blocks = Blocks("x", x.dtype, x.shape, x.stride(), (64, 128))
        launch = DescriptorLaunch(kernel, programs, x.device, fixed, [blocks if wanted else None], num_warps=4)
        launch(x, out, floats=(eps,))

    A load gives zeros outside the view, and a store skips that part. Offsets are 32-bit, and the last must be a
    multiple of 16 bytes.

    The kernel needs its path through pointers, chosen as it compiles: every descriptor is None if any view cannot be
    described, and in a call with any pointer that is not a multiple of 16 bytes. An entry of None is always None.
    A kernel with no descriptor to pass can keep to `TritonLaunch`, with None for each after its pointers.
    """

    def __init__(
        self,
        kernel: Any,
        programs: int,
        device: torch.device,
        fixed: Mapping[str, Any],
        descriptors: Sequence[Blocks | None],
        **options: Any,
    ) -> None:
        from triton.tools.tensor_descriptor import TensorDescriptor

        self._launch = TritonLaunch(kernel, programs, device, fixed, **options)
        self._device, self._describe, self._absent = device, TensorDescriptor, (None,) * len(descriptors)
        self._views: list[tuple[int, list[int], list[int], list[int]] | None] = []
        for each in descriptors:
            if each is None:
                self._views.append(None)
            elif strides := describable_strides(each.shape, each.strides, each.dtype):
                self._views.append((kernel.arg_names.index(each.pointer), list(each.shape), strides, list(each.block)))
            else:
                self._views = list(self._absent)
                break

    def __call__(self, *tensors: torch.Tensor | None, floats: tuple[float, ...] = ()) -> None:
        if not hasattr(_thread, "bound"):
            _bind_context(self._device)
        passed: Sequence[Any] = self._absent
        # `TritonLaunch` keeps a binary for just these calls, so the one that it keeps always takes descriptors.
        if not any(tensor is not None and tensor.data_ptr() & 15 for tensor in tensors):
            passed = [view and self._describe(tensors[view[0]], *view[1:]) for view in self._views]
        self._launch(*tensors, floats=(*passed, *floats))
