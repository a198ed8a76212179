"""A benchmark of a user's functions."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from fusetune.measure.failures import ProblemError, explain
from fusetune.measure.functions.client import Candidate, Functions, FunctionWorker
from fusetune.microbench import axes as axes_
from fusetune.microbench.axes import Point, check_name, label
from fusetune.microbench.code import code_hash
from fusetune.microbench.session import NO_INPUTS
from fusetune.microbench.shipping import Shipper
from fusetune_core.errors import InputError, unknown
from fusetune_core.records import CODE, Comparison, Trial
from fusetune_core.types import Config, Problem
from fusetune_kernels.runtime import tables

MAX_CANDIDATES = 64

Check = bool | Callable[[Any, Any], object]
Work = float | Callable[..., float] | None


class FunctionBenchmark:
    """Its arguments are those of `fusetune.bench`, and `caller` is the globals of the code that called that."""

    def __init__(
        self,
        name: str,
        candidates: Mapping[str, Callable[..., Any]],
        inputs: Callable[..., Any],
        axes: Mapping[str, Any],
        *,
        moved: Work,
        flops: Work,
        backward: bool,
        cache: str,
        compiled: bool | str | Iterable[str],
        check: Check | Mapping[str, Check],
        caller: Mapping[str, Any],
    ) -> None:
        if not isinstance(candidates, Mapping) or not 1 <= len(candidates) <= MAX_CANDIDATES:
            raise InputError(f"candidates must be a dict of 1 to {MAX_CANDIDATES} names, each with a function")
        for what, function in (*candidates.items(), ("inputs", inputs)):
            check_name("a candidate's name", what)
            if not callable(function):
                raise InputError(f"{what} must be a function, and is a {type(function).__name__}")
        if cache not in ("cold", "warm"):
            raise unknown("cache", cache, ("cold", "warm"))
        self.name, self.axes = check_name("a benchmark's name", name), axes_.checked_axes(axes)
        self.options = {"pass": "backward" if backward else "forward", "cache": cache}
        self.needs_peaks = moved is not None or flops is not None
        self.file = Path(caller["__file__"]) if caller.get("__file__") else None
        self._candidates, self._inputs, self._work = dict(candidates), inputs, {"bytes": moved, "flops": flops}
        if isinstance(compiled, bool):
            compiled = list(candidates)[:compiled]
        self._compiled = [compiled] if isinstance(compiled, str) else list(compiled)
        self._checks = dict(check) if isinstance(check, Mapping) else dict.fromkeys(candidates, check)
        for named in (*self._compiled, *self._checks):
            if named not in candidates:
                raise unknown("candidate", named, candidates)
        if not all(isinstance(each, bool) or callable(each) for each in self._checks.values()):
            raise InputError("check must be True, False or a function, or a dict of those")
        self._shipper = Shipper(caller.get("__name__", ""))

    def replace_axes(self, flags: Mapping[str, Sequence[str]]) -> None:
        known = {"dtype": [torch.float32], **self.axes}
        given = {name: axes_.parse_values(name, texts, known[name]) for name, texts in flags.items()}
        self.axes = axes_.checked_axes(self.axes | given)

    def points(self) -> list[Point]:
        """Whatever can be found wrong without a worker is found here."""
        points = axes_.points_of(self.axes)
        args, named = axes_.arguments(self._inputs, points[0], None)
        ignored = [name for name in self.axes if name not in named and not (args and name == "dtype")][len(args) :]
        try:
            if ignored:
                raise TypeError(f"it has no parameter {ignored[0]}")
            inspect.signature(self._inputs).bind(*args, **named)
        except TypeError as error:
            wanted = ", ".join(dict.fromkeys([*(name for name in self.axes if name != "dtype"), "dtype", "device"]))
            raise InputError(f"inputs must take ({wanted}): {error}") from None
        except ValueError:  # a built-in has no signature
            pass
        _ = self._functions, self._shipper.pack("inputs", self._inputs), self._amounts(points[0], None)
        return points

    @cached_property
    def _functions(self) -> Functions:
        pack, packed = self._shipper.pack, {}
        for name, function in self._candidates.items():
            packed[name] = Candidate(pack(name, function), pack("check", self._checks.get(name, True)))
        for name in self._compiled:
            if (compiled := _compiled_name(name)) in self._candidates:
                raise InputError(f"there is already a candidate named {compiled}")
            packed[compiled] = replace(packed[name], compiled=True)
        table = loaded.table.dumps() if (loaded := tables.loaded()) else None
        state = table, torch.get_float32_matmul_precision(), torch.is_grad_enabled(), self._shipper.sources
        return Functions(packed, self.options["cache"] == "warm", *state, loaded.entries_from if loaded else None)

    @cached_property
    def _hashes(self) -> dict[str, str]:
        own = {name: code_hash(function) for name, function in self._candidates.items()}
        return own | {_compiled_name(name): own[name] for name in self._compiled}

    def _amounts(self, point: Point, device: torch.device | None) -> list[int | None]:
        amounts = []
        for what, given in self._work.items():
            try:
                amount = axes_.call_at(given, point, device) if callable(given) else given
            except Exception as error:
                raise InputError(f"{what} failed: {explain(error)}") from None
            if amount is not None and not (isinstance(amount, numbers.Real) and 0 <= float(amount) < 2**63):
                raise InputError(f"{what} must be a number from 0 to 2**63, not {amount!r:.50}")
            amounts.append(None if amount is None else math.ceil(float(amount)))
        return amounts

    def measure(self, worker: FunctionWorker, point: Point, run_id: str) -> Comparison:
        labels = {name: label(value) for name, value in point.items()}
        inputs = self._shipper.pack("inputs", partial(axes_.call_at, self._inputs, point))
        problem = Problem.of(self.name, self.options["pass"], str(labels["dtype"]), {}, labels)
        try:
            trials, yardstick = worker.compare(self._functions, inputs, problem, run_id)
        except ProblemError as error:
            failed = partial(Trial, run_id, status="crash", message=str(error), notes={NO_INPUTS: True})
            trials, yardstick = [failed(Config(name)) for name in self._functions.candidates], ()
        hashes = self._hashes
        noted = tuple(replace(t, notes={**t.notes, CODE: hashes[t.config.implementation]}) for t in trials)
        moved, flops = self._amounts(point, torch.device(worker.name))
        return Comparison(run_id, self.name, labels, self.options, noted, yardstick=yardstick, bytes=moved, flops=flops)


def _compiled_name(name: str) -> str:
    return check_name("a compiled candidate's name", f"{name} (compiled)")
