"""A benchmark's axes: their values, the labels that are stored for them, and how a user's function is given a point."""

import ast
import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from fusetune.select.benchmarks import FIELDS
from fusetune_core.axes import dtype_name
from fusetune_core.errors import InputError, unknown
from fusetune_core.types import Scalar, spell
from fusetune_kernels.runtime.devices import DTYPES

MAX_AXES, MAX_POINTS, MAX_NAME = 16, 10_000, 190

Point = dict[str, Any]


def check_name(what: str, name: object) -> str:
    if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= MAX_NAME):
        raise InputError(f"{what} must be printable text of 1 to {MAX_NAME} characters, not {name!r:.60}")
    return name


def label(value: Any) -> Scalar:
    """What is stored and shown for an axis's value."""
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, tuple | list):
        return "x".join(spell(label(each)) for each in value)[:MAX_NAME]
    if type(value) in (bool, int, float) and abs(value) < 2**63:
        return value
    return str(getattr(value, "__name__", value))[:MAX_NAME]


def _dtype(given: Any) -> torch.dtype:
    name = dtype_name(given)
    if not isinstance(found := DTYPES.get(name) or getattr(torch, name, None), torch.dtype):
        raise unknown("dtype", given, DTYPES)
    return found


def checked_axes(axes: Mapping[str, Any]) -> dict[str, list[Any]]:
    if not isinstance(axes, Mapping) or len(axes) > MAX_AXES:
        raise InputError(f"axes must be a dict of up to {MAX_AXES} names, each with a list of values")
    result = {}
    for name, given in axes.items():
        if check_name("an axis's name", name) in (
            "benchmark",
            "candidate",
            "device",
            "change",
            "slowdown",
            "basis",
            *FIELDS,
        ):
            raise InputError(f"an axis cannot be named {name}, which has another meaning here")
        many = isinstance(given, Iterable) and not isinstance(given, str)
        values = list(itertools.islice(given, MAX_POINTS + 1)) if many else [given]
        values = [_dtype(each) for each in values] if name == "dtype" else values
        by_label = {repr(label(each)): each for each in values}
        if not values or len(by_label) < len({repr(each) for each in values}):
            raise InputError(f"the axis {name} has {'values that read alike' if values else 'no values'}")
        result[name] = list(by_label.values())
    if math.prod(map(len, result.values())) > MAX_POINTS:
        raise InputError(f"the axes make more points than the limit of {MAX_POINTS:,}")
    return result


def points_of(axes: Mapping[str, Sequence[Any]]) -> list[Point]:
    axes = {**axes, "dtype": axes.get("dtype", [torch.float32])}
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def parse_values(name: str, texts: Sequence[str], known: Sequence[Any]) -> list[Any]:
    """What a flag means: a value that the axis has, or a new one of the same kind."""
    spelled = {spell(label(each)).lower(): each for each in known}

    def parse(text: str) -> Any:
        if text.lower() in spelled or name == "dtype" or isinstance(known[0], str):
            return spelled.get(text.lower(), text)
        with contextlib.suppress(ValueError, SyntaxError):
            if isinstance(known[0], tuple | list):
                return tuple(map(int, text.lower().split("x")))
            value = ast.literal_eval(text[:MAX_NAME].capitalize())
            if isinstance(value, float) and value.is_integer() and isinstance(known[0], int):
                return int(value)
            if type(value) in {*map(type, map(label, known)), *[int] * isinstance(known[0], float)}:
                return type(known[0])(value) if isinstance(known[0], float) else value
        raise InputError(f"--{name} takes values like {spell(label(known[0]))}, not {text!r:.50}")

    return [parse(text) for text in texts]


def arguments(function: Callable[..., Any], point: Point, device: Any) -> tuple[tuple[Any, ...], Point]:
    """By name if the function's names are the axes', and otherwise the axes in order, then dtype, then device."""
    known = {**{name: point[name] for name in point if name != "dtype"}, "dtype": point["dtype"], "device": device}
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in
        return tuple(known.values())[:-2], {"dtype": known["dtype"], "device": device}
    kinds = {each.kind for each in parameters}
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    by_position = kinds & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.POSITIONAL_ONLY}
    if not by_position and all(each.name in known or each.default is not each.empty for each in named):
        everything = inspect.Parameter.VAR_KEYWORD in kinds
        return (), known if everything else {each.name: known[each.name] for each in named if each.name in known}
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return tuple(known.values()), {}
    first = [each.name for each in named if each.name not in ("dtype", "device") or each.kind == each.POSITIONAL_ONLY]
    rest = {each.name: known[each.name] for each in named if each.name not in first}
    return tuple(value for name, value in known.items() if name not in rest)[: len(first)], rest


def call_at(function: Callable[..., Any], point: Point, device: Any) -> Any:
    args, named = arguments(function, point, device)
    return function(*args, **named)
