"""Names the problem of a call for a kernel with no `describe`, by finding the point whose `make_inputs` matches it.

Each number is read off the size or argument that follows it when it is varied alone. The other axes are then searched.
A point counts only if its inputs have the call's shapes and dtypes, so a wrong guess is an error and never a result.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fusetune_core.axes import Axis, dtype_name
from fusetune_core.errors import InputError
from fusetune_kernels._torch_compat import size_hint

if TYPE_CHECKING:
    from fusetune_kernels.kernel import Kernel

MAX_POINTS = 512  # combinations of options that are tried for a call

Place = tuple[int, int | None]  # an argument, and one of its axes if it is a tensor


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Reading(NamedTuple):
    """An axis's value is `(found - offset) * times / over`, for the number found at `place`."""

    place: Place
    offset: Any
    times: int
    over: int

    def value(self, found: Any, whole: bool) -> Any:
        scaled = (found - self.offset) * self.times
        return scaled if self.over == 1 else scaled // self.over if whole else scaled / self.over


def describe(kernel: Kernel, *args: Any) -> dict[str, Any]:
    point, _ = _match(kernel, _signature(args))
    traced = {
        name: reading.value(found, isinstance(kernel.axis(name).default, int))
        for name, reading in _readings(kernel).items()
        if isinstance(found := _number(args, reading.place), torch.SymInt | torch.SymFloat)
    }
    return point | traced


def layouts_to_restore(kernel: Kernel, args: tuple[Any, ...]) -> dict[int, tuple[int, ...]]:
    """The strides that `make_inputs` gives, where the call's differ. No other layout was ever checked."""
    given = _signature(args)
    pairs = enumerate(zip(given, _match(kernel, given)[1], strict=True))
    return {at: b.strides for at, (a, b) in pairs if isinstance(b, _Layout) and not _same(a, b) and 0 not in b.strides}


def _signature(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        _Layout(tuple(map(size_hint, arg.shape)), tuple(map(size_hint, arg.stride())), arg.dtype)
        if isinstance(arg, torch.Tensor)
        else _concrete(arg)
        for arg in args
    )


def _concrete(value: Any) -> Any:
    """A value with nothing symbolic inside it. A dataclass is compared by its fields."""
    if hasattr(type(value), "__dataclass_fields__"):
        value = tuple(getattr(value, name) for name in value.__dataclass_fields__)
    return tuple(map(_concrete, value)) if isinstance(value, tuple) else size_hint(value)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, _Layout):
        return 0 in a.shape or all(
            size == 1 or x == y for size, x, y in zip(a.shape, a.strides, b.strides, strict=True)
        )
    return bool(a == b)


def _fits(a: Any, b: Any) -> bool:
    if isinstance(a, _Layout) and isinstance(b, _Layout):
        return (a.shape, a.dtype) == (b.shape, b.dtype)
    return not isinstance(a, _Layout) and not isinstance(b, _Layout)


def _number(args: tuple[Any, ...], place: Place) -> Any:
    return args[place[0]] if place[1] is None else args[place[0]].shape[place[1]]


def _numbers(signature: tuple[Any, ...]) -> dict[Place, Any]:
    found: dict[Place, Any] = {}
    for at, arg in enumerate(signature):
        if isinstance(arg, _Layout):
            found |= {(at, axis): size for axis, size in enumerate(arg.shape)}
        elif type(arg) in (int, float):
            found[at, None] = arg
    return found


def _made(kernel: Kernel, point: dict[str, Any]) -> tuple[Any, ...]:
    """It runs on a thread of its own, where no tracer, transform or mode of the caller's is active."""
    with ThreadPoolExecutor(1) as pool:
        return _signature(pool.submit(kernel.make_inputs, kernel.problem_of(point), torch.device("meta")).result())


def _is_number(axis: Axis) -> bool:
    return not axis.choices and type(axis.default) in (int, float)


@lru_cache(256)
def _readings(kernel: Kernel) -> dict[str, _Reading]:
    usual = {axis.name: axis.default for axis in kernel.axes}
    before, readings = _numbers(_made(kernel, usual)), {}
    changed: dict[str, dict[Place, Any]] = {}
    steps = {axis.name: usual[axis.name] or type(axis.default)(1) for axis in filter(_is_number, kernel.axes)}
    for name, step in steps.items():
        with contextlib.suppress(Exception):  # an axis that cannot be doubled keeps its default
            after = _numbers(_made(kernel, usual | {name: usual[name] + step}))  # type: ignore[operator]
            changed[name] = {
                place: after[place] for place in before if after.get(place, before[place]) != before[place]
            }
    for name, places in changed.items():
        own = [place for place in places if sum(place in others for others in changed.values()) == 1]
        for place in sorted(own, key=lambda place: before[place] != usual[name])[:1]:
            slope = Fraction(steps[name]) / Fraction(places[place] - before[place])
            offset = type(before[place])(Fraction(before[place]) - Fraction(usual[name]) / slope)
            readings[name] = _Reading(place, offset, slope.numerator, slope.denominator)
    return readings


def _points(kernel: Kernel, given: tuple[Any, ...]) -> Iterator[dict[str, Any]]:
    """Those that the call could be, the ones nearest the defaults first."""
    numbers, readings = _numbers(given), _readings(kernel)
    dtypes = [dtype_name(arg.dtype) for arg in given if isinstance(arg, _Layout)]
    values: dict[str, Any] = {}
    for axis in kernel.axes:
        if axis.name in readings and readings[axis.name].place in numbers:
            reading = readings[axis.name]
            values[axis.name] = [reading.value(numbers[reading.place], isinstance(axis.default, int))]
        elif axis.name == "dtype":
            values[axis.name] = dict.fromkeys((*dtypes, axis.default))
        else:
            values[axis.name] = dict.fromkeys(
                (axis.default, *((False, True) * isinstance(axis.default, bool)), *axis.choices)
            )
    for combination in itertools.islice(itertools.product(*values.values()), MAX_POINTS):
        yield dict(zip(values, combination, strict=True))


@lru_cache(4096)
def _match(kernel: Kernel, given: tuple[Any, ...]) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """The point whose inputs are most like these, and those inputs."""
    best, first = None, None
    for point in _points(kernel, given):
        try:
            point = kernel.normalize(point)
            made = _made(kernel, point)
        except Exception as error:
            first = first or f"fails with {type(error).__name__}: {error}"
            continue
        first = first or f"gives {_spelled(made)}"
        if len(made) == len(given) and all(map(_fits, given, made)):
            differences = len(given) - sum(map(_same, given, made))
            if best is None or differences < best[0]:
                best = differences, point, made
            if not differences:
                break
    if best is None:
        raise InputError(
            f"no problem of {kernel.name} has the arguments {_spelled(given)}: for the closest, make_inputs {first}. "
            "To accept such calls, give the Kernel a `describe`"
        )
    return best[1:]


def _spelled(signature: tuple[Any, ...]) -> str:
    parts = (f"{dtype_name(a.dtype)}{list(a.shape)}" if isinstance(a, _Layout) else f"{a!r:.30}" for a in signature)
    return f"({', '.join(parts)})"
