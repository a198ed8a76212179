"""Registers the `torch.ops.fusetune` operators, which is how a compiler, a tracer or an exported graph sees a call."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import torch

from fusetune_kernels import _torch_compat as compat
from fusetune_kernels.runtime import dispatch, generic_operator, gradients
from fusetune_kernels.runtime.tensors import materialized, needs_gradient, needs_reference, tensors_among

if TYPE_CHECKING:
    from fusetune_kernels.hooks import Operator
    from fusetune_kernels.kernel import Kernel

Compute = Callable[["Kernel", tuple[Any, ...]], Any]

_library = torch.library.Library("fusetune", "FRAGMENT")
decomposing = ContextVar("decomposing", default=False)  # whether each operator is to be traced as its reference


class Codec(Protocol):
    """Goes between an operator's arguments and results, and a kernel's."""

    def decode(self, *flat: Any) -> tuple[Kernel, tuple[Any, ...]]: ...
    def compute(self, how: Compute, kernel: Kernel, args: tuple[Any, ...]) -> Any: ...
    def restore(self, results: Any, args: tuple[Any, ...]) -> Any: ...


class _Named:
    def __init__(self, kernel: Kernel, operator: Operator) -> None:
        self._kernel, self._operator = kernel, operator

    def decode(self, *flat: Any) -> tuple[Kernel, tuple[Any, ...]]:
        return self._kernel, self._operator.unflatten(*flat)

    def compute(self, how: Compute, kernel: Kernel, args: tuple[Any, ...]) -> Any:
        results = how(kernel, args)
        if self._operator.present is None:
            return results
        return tuple([args[0].new_empty(0) if each is None else each for each in results])

    def restore(self, results: Any, args: tuple[Any, ...]) -> Any:
        return self._operator.restore(results, args)


def call(kernel: Kernel, args: tuple[Any, ...]) -> Any:
    """Makes a call through its operator. Dynamo traces this function."""
    for operator in kernel.hooks.operators:
        flat = operator.flatten(*args)
        if flat is not None:
            return operator.restore(getattr(torch.ops.fusetune, operator.name).default(*flat), args)
    return generic_operator.call(kernel, args)


def register(kernel: Kernel) -> None:
    for operator in kernel.hooks.operators:
        if not hasattr(torch.ops.fusetune, operator.name):  # a copy of a kernel shares its operators
            _define(operator.name, operator.schema, _Named(kernel, operator))


def _launch(kernel: Kernel, args: tuple[Any, ...]) -> Any:
    args = tuple(map(materialized, args))
    return dispatch.run(kernel, dispatch.key_of(kernel, args), args)


def _reference(kernel: Kernel, args: tuple[Any, ...]) -> Any:
    return kernel.call_reference(*args)


def _fake(kernel: Kernel, args: tuple[Any, ...]) -> Any:
    return (kernel.outputs or kernel.call_reference)(*args)


def _define(name: str, schema: str, codec: Codec) -> None:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    operator = getattr(torch.ops.fusetune, name).default

    def by(how: Compute, *flat: Any) -> Any:
        return codec.compute(how, *codec.decode(*flat))

    def with_autograd(*flat: Any) -> Any:
        """`torch.library.register_autograd` would drop tangents without a word, and refuses torch.func."""
        tensors = tensors_among(each for arg in flat for each in (arg if isinstance(arg, list) else (arg,)))
        if needs_reference(tensors) or decomposing.get() or torch.onnx.is_in_onnx_export():
            return by(_reference, *flat)
        if not needs_gradient(tensors):
            return compat.below_autograd(operator, *flat)

        def launch(*args: Any) -> Any:
            return codec.restore(compat.below_autograd(operator, *flat), args)

        def differentiate(kernel: Kernel, args: tuple[Any, ...]) -> Any:
            if not gradients.covers(kernel, args):
                return _reference(kernel, args)
            return gradients.differentiable(kernel, args, launch)(*args)

        return by(differentiate, *flat)

    _library.impl(name, compat.untraced(lambda *flat: by(_launch, *flat)), "CompositeExplicitAutograd")
    _library.impl(name, compat.untraced(with_autograd), "Autograd")
    _library.impl(name, partial(by, _reference), "FuncTorchBatchedDecomposition")
    torch.library.register_fake(operator, lambda *flat: by(_fake, *flat), lib=_library)


_define("call", generic_operator.SCHEMA, generic_operator)
