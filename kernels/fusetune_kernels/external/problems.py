"""Goes from the arguments of a user's call to its problem, and from a problem back to the user's names."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fusetune_core.axes import DTYPE, Axis, dtype_name
from fusetune_core.errors import InputError, unknown
from fusetune_core.types import Params, Problem, Scalar
from fusetune_kernels.runtime.devices import DTYPES

Key = Sequence[str] | Callable[..., Params]

_TENSOR = "tensor"


class Problems:
    """A kernel's axes: `dtype`, and one for each entry of the key. Axes are named in lower case, as flags are."""

    def __init__(
        self, signature: inspect.Signature, key: Key, axes: Mapping[str, Scalar] | Sequence[Axis], derived: set[str]
    ) -> None:
        given = [_axis(*pair) for pair in axes.items()] if isinstance(axes, Mapping) else list(axes)
        own = [axis for axis in given if axis.name != "dtype"]
        dtype = next((axis for axis in given if axis.name == "dtype"), _axis("dtype", "fp32"))
        self._names = [axis.name for axis in own]
        self.axes = (dtype, *(replace(axis, name=axis.name.lower()) for axis in own))
        if len({"pass", *(axis.name for axis in self.axes)}) <= len(self.axes):
            raise InputError("the names of axes must differ in more than their case, and from `pass` and `dtype`")
        self._read = key if callable(key) else None
        if not callable(key):
            for name in key:
                if name not in signature.parameters:
                    raise unknown("argument in key", name, signature.parameters)
            self._require(key)
            places, parameters = list(signature.parameters), signature.parameters
            # Triton leaves an argument out of the key if a heuristic gives it later, and so it keeps its default here.
            usual = {axis.name: axis.default if axis.name in derived else parameters[axis.name].default for axis in own}
            self._places = [(name, places.index(name), usual[name]) for name in self._names]

    def _require(self, names: Sequence[str] | Params) -> None:
        if set(names) != set(self._names):
            raise InputError(f"key gives {sorted(names)} and axes {sorted(self._names)}: they need the same names")

    def key(self, args: tuple[Any, ...], keywords: Params) -> tuple[Any, ...]:
        """The call's value on each axis but `dtype`."""
        if self._read is None:
            found = [args[i] if i < len(args) else keywords.get(name, usual) for name, i, usual in self._places]
        else:
            values = self._read(*args, **keywords)
            if len(values) != len(self._names) or not all(name in values for name in self._names):
                self._require(values)
            found = [values[name] for name in self._names]
        return tuple([value if type(value) is int else _scalar(value) for value in found])

    def problem(self, kernel: str, key: tuple[Any, ...], dtype: torch.dtype) -> Problem:
        """A value that is no size, such as None on an axis of sizes, must match exactly, like an option."""
        sizes, options = {}, {}
        for axis, name, value in zip(self.axes[1:], self._names, key, strict=True):
            if value is _TENSOR and axis.role == "size":
                raise TypeError(f"{name} is in the key as a size, so it must be a number, not a tensor")
            if value is inspect.Parameter.empty:
                raise TypeError(f"the argument {name} is missing")
            if isinstance(axis.default, bool):
                value = bool(value)
            if axis.role == "size" and type(value) in (int, float) and 0 <= value < 2**63:
                sizes[axis.name] = value
            else:
                finite = isinstance(value, Scalar) and (not isinstance(value, float) or math.isfinite(value))
                options[axis.name] = value if finite else str(value).lower()
        return Problem.of(kernel, "forward", dtype_name(dtype), sizes, options)

    def named(self, problem: Problem) -> dict[str, Any]:
        """The problem's axes but `dtype`, as the user spells them."""
        return {name: problem[name.lower()] for name in self._names}


def _scalar(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _TENSOR  # a key that held the tensor would keep it alive, and never match again
    value = getattr(value, "value", value)  # tl.constexpr and enums
    return value.item() if hasattr(value, "item") else value  # NumPy's scalars


def torch_dtype(name: str) -> torch.dtype:
    dtype = DTYPES.get(name) or getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise unknown("dtype", name, DTYPES)
    return dtype


def _axis(name: str, default: Any) -> Axis:
    if name == "dtype":
        default = dtype_name(default)
        torch_dtype(default)
        return replace(DTYPE, default=default, choices=tuple(dict.fromkeys((*DTYPE.choices, default))))
    if not isinstance(default, Scalar):
        raise InputError(f"axes gives each name one default value, and {name} has {default!r:.50}")
    return Axis(name, default, "option" if isinstance(default, bool | str) or default <= 0 else "size")
