"""What kind of thing an argument is. A raw pointer may be taken only from a plain tensor that holds its own values."""

from collections.abc import Iterable, Sequence
from numbers import Complex, Real
from typing import Any

import torch
from torch.autograd import forward_ad

from fusetune_core.errors import InputError
from fusetune_kernels import _torch_compat as compat

Tensor = torch.Tensor

PLAIN = (Tensor, torch.nn.Parameter)


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if isinstance(value, torch.fx.Proxy):
            raise TypeError(f"{name} is a torch.fx proxy: mark the function that makes this call with @torch.fx.wrap")
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def real_number(name: str, value: Any, kind: str = "a finite number") -> float:
    """A float from any real number of Python or NumPy. One that torch.compile has made symbolic stays so."""
    if isinstance(value, torch.SymFloat | torch.SymInt):
        return torch.sym_float(value)
    if isinstance(value, Tensor):
        raise InputError(f"{name} must be {kind}, not a tensor")
    if not isinstance(value, str | bytes) and (isinstance(value, Real) or not isinstance(value, Complex)):
        try:
            return float(value)
        except TypeError:
            pass
    raise InputError(f"{name} must be {kind}, not {value!r:.50}")


def tensors_among(args: Iterable[Any]) -> list[Tensor]:
    return [arg for arg in args if isinstance(arg, Tensor)]


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(t.requires_grad for t in tensors)


def is_traced() -> bool:
    """Whether something wants to see each operator that runs: a compiler, a tracer or a dispatch mode."""
    return torch.compiler.is_compiling() or bool(compat.dispatch_modes()) or compat.jit_tracing()


def is_plain(t: Tensor) -> bool:
    return type(t) in PLAIN and compat.has_storage(t) and not compat.is_functional(t)


def is_readable(*tensors: Tensor | None) -> bool:
    """Whether the host may read these tensors' values: with no wait, and without fixing them in a graph."""
    if torch.compiler.is_compiling() or compat.jit_tracing():
        return False
    plain = all(t is None or (t.is_cpu and is_plain(t)) for t in tensors)
    return plain and not compat.recording_a_graph()


def needs_reference(tensors: Sequence[Tensor]) -> bool:
    """Whether only PyTorch's own operators can compute with these: torch.func, tangents, and most wrapper classes."""
    if compat.transforming():
        return True
    for t in tensors:
        if type(t) not in PLAIN and type(t).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            if type(t).__name__ not in compat.STAND_INS:
                return True
        elif not compat.has_storage(t):
            return True
    return compat.dual_level() >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def is_lazy(t: Tensor) -> bool:
    """Whether its memory differs from its values: it is sparse, all zeros, or negated or conjugated by a flag."""
    if t.is_nested:
        raise InputError("nested tensors are not supported: pass their `values()`, or pad them")
    return t.layout is not torch.strided or t.is_neg() or t.is_conj() or compat.is_zero_tensor(t)


def materialized(value: Any) -> Any:
    """A lazy tensor's values in dense memory, and anything else as it is. Gradients flow through it."""
    if not isinstance(value, Tensor) or not is_lazy(value):
        return value
    return value.clone() if value.layout is torch.strided else value.to_dense()


def span(t: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
    return (last + 1) * t.element_size() if t.numel() and not t.is_meta else 0
