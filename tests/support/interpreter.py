"""Triton's interpreter, made to round like a GPU and to report the memory that it touches. Values only, never times."""

import contextlib

import numpy as np
import torch


def enable():
    """Call before any kernel module is imported. Child processes still compile for real."""
    import triton
    import triton.language as tl
    from triton.runtime import interpreter

    triton.knobs.propagate_env = False
    triton.knobs.runtime.interpret = True
    # These were wrapped for the compiler when Triton was imported.
    for module in (tl, tl.standard, tl.core.tensor):
        for name, function in list(vars(module).items()):
            if isinstance(function, triton.JITFunction):
                setattr(module, name, interpreter.InterpretedFunction(function.fn))
    truncate = interpreter.InterpreterBuilder.cast_impl

    def cast(builder, source, target):
        if source.dtype.scalar == tl.float32 and target.scalar == tl.bfloat16:
            bits = torch.tensor(source.data).to(torch.bfloat16).view(torch.uint16)
            return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)
        return truncate(builder, source, target)

    interpreter.InterpreterBuilder.cast_impl = cast
    _adapt_products_and_helpers()


def _adapt_products_and_helpers():
    """It would multiply the bits of bf16 values as integers, and patch all of Triton again for each helper called.

    It would also keep the low 13 bits of a TF32 product's operands, which tensor cores drop.
    """
    import triton.language as tl
    from triton._C.libtriton import ir
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

    dot, run, call, patched = (
        InterpreterBuilder.create_dot,
        InterpretedFunction.run,
        InterpretedFunction.__call__,
        set(),
    )

    def widening(builder, a, b, sums, precision, *rest):
        if a.dtype.scalar in (tl.bfloat16, tl.float16):
            a, b = (builder.cast_impl(each, tl.float32) for each in (a, b))
        elif a.dtype.scalar == tl.float32 and precision == ir.INPUT_PRECISION.TF32:
            a, b = (TensorHandle((each.data.view(np.int32) & -0x2000).view(np.float32), tl.float32) for each in (a, b))
        return dot(builder, a, b, sums, precision, *rest)

    def launch(function, *args, **named):
        patched.clear()
        return run(function, *args, **named)

    def helper(function, *args, **named):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **named)
        patched.add(function.fn.__module__)
        return call(function, *args, **named)

    InterpreterBuilder.create_dot = widening
    InterpretedFunction.run = launch
    InterpretedFunction.__call__ = helper


class Traffic:
    def __init__(self):
        self.loads, self.stores = [], []  # (addresses, bytes each)

    def stray(self, *tensors):
        """How many accesses fell outside these tensors' storages."""
        addresses = np.concatenate([at for at, _ in self.loads + self.stores])
        inside = np.zeros(len(addresses), bool)
        for tensor in tensors:
            storage = tensor.untyped_storage()
            inside |= (addresses >= storage.data_ptr()) & (addresses < storage.data_ptr() + storage.nbytes())
        return int((~inside).sum())

    def moved_bytes(self, *once):
        """Bytes loaded and stored, with each address of the tensors `once` (weights, angles) counted a single time."""
        spans = [(t.untyped_storage().data_ptr(), t.untyped_storage().nbytes()) for t in once]
        total, shared = sum(len(at) * size for at, size in self.stores), {}
        for at, size in self.loads:
            small = np.zeros(len(at), bool)
            for start, length in spans:
                small |= (at >= start) & (at < start + length)
            total += int((~small).sum()) * size
            shared.update(dict.fromkeys(at[small].tolist(), size))
        return total + sum(shared.values())


@contextlib.contextmanager
def traffic():
    from triton.runtime.interpreter import InterpreterBuilder as Builder

    seen, load, store = Traffic(), Builder.create_masked_load, Builder.create_masked_store

    def accessed(pointers, mask):
        chosen = np.asarray(mask.data, bool)  # Triton 3.6 gives a descriptor's mask as a bare array
        return pointers.data[chosen].ravel(), pointers.get_element_ty().primitive_bitwidth // 8

    def loading(builder, pointers, mask, *rest, **named):
        seen.loads.append(accessed(pointers, mask))
        return load(builder, pointers, mask, *rest, **named)

    def storing(builder, pointers, value, mask, *rest, **named):
        seen.stores.append(accessed(pointers, mask))
        return store(builder, pointers, value, mask, *rest, **named)

    Builder.create_masked_load, Builder.create_masked_store = loading, storing
    try:
        yield seen
    finally:
        Builder.create_masked_load, Builder.create_masked_store = load, store
