"""Sweeps written in a YAML or TOML file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from fusetune.plan.documents import Document, Keys
from fusetune.plan.grids import Found, Grid, axis_named, blame, locate, parse_values
from fusetune.plan.parsing import parse_budget, parse_seed, parse_trials, split_list, whole_number
from fusetune_core.errors import InputError, unknown
from fusetune_core.types import STRATEGIES

FORMAT = 1
_SWEEP_KEYS = ("kernel", "axes", "trials")
_TOP_KEYS = (*_SWEEP_KEYS, "sweeps", "strategy", "seed", "budget", "format")

T = TypeVar("T")
_Shared = dict[
    str, dict[str, list[Any]]
]  # each kernel's reading of the top `axes`, which thousands of sweeps may share


@dataclass(frozen=True)
class Spec:
    grids: list[Grid]
    strategy: str | None = None
    seed: int | None = None
    budget: float | None = None


@dataclass(frozen=True)
class _Value:
    """A part of the document that knows its own place."""

    document: Document
    keys: Keys
    data: Any

    def place(self) -> str:
        return self.document.place(self.keys)

    def error(self, why: object) -> InputError:
        return InputError(f"{self.place()}: {why}")

    def child(self, key: str | int) -> "_Value":
        return _Value(self.document, (*self.keys, key), self.data[key])

    def fields(self, known: Sequence[str]) -> dict[str, "_Value"]:
        if not isinstance(self.data, dict):
            raise self.error("expected a sweep, with a `kernel` and its `axes`")
        fields: dict[str, _Value] = {}
        for key in self.data:
            name, value = key.strip().lower(), self.child(key)
            if name not in known:
                raise value.error(f"{unknown('key', key, known)}. A kernel's axes go under `axes`")
            if fields.setdefault(name, value) is not value:
                raise value.error(f"{name!r} is given twice")
        return fields

    def read(self, parse: Callable[[Any], T]) -> T:
        if isinstance(self.data, dict | list) or self.data is None:
            raise self.error(f"{self.keys[-1]} takes one value")
        with blame(self.place):
            return parse(self.data)


def parse_strategy(given: object) -> str:
    if (name := str(given).strip().lower()) not in STRATEGIES:
        raise unknown("strategy", given, STRATEGIES)
    return name


def read_spec(document: Document) -> Spec:
    """`kernel`, `axes` and `trials` at the top also serve each of the `sweeps` that does not give its own."""
    root = _Value(document, (), document.data)
    if isinstance(root.data, dict) and "format" in root.data:
        root.child("format").read(_check_format)
    top = root.fields(_TOP_KEYS)
    sweeps = [(root, top)]
    if listed := top.get("sweeps"):
        if not isinstance(listed.data, list) or not listed.data:
            raise listed.error("`sweeps` must be a list of one or more sweeps")
        sweeps = [(each, each.fields(_SWEEP_KEYS)) for each in map(listed.child, range(len(listed.data)))]
    shared: _Shared = {}
    return Spec(
        [_grid(sweep, top, own, shared) for sweep, own in sweeps],
        top["strategy"].read(parse_strategy) if "strategy" in top else None,
        top["seed"].read(parse_seed) if "seed" in top else None,
        top["budget"].read(parse_budget) if "budget" in top else None,
    )


def _check_format(given: object) -> None:
    if whole_number("format", given, 1, 1000) > FORMAT:
        raise InputError(f"this spec has format {given} and this fusetune reads up to {FORMAT}: upgrade fusetune")


def _grid(sweep: _Value, top: dict[str, _Value], own: dict[str, _Value], shared: _Shared) -> Grid:
    fields = top | own
    if "kernel" not in fields:
        raise sweep.error("this sweep names no `kernel`")
    found = fields["kernel"].read(lambda text: locate(str(text), sweep.document.path.parent))
    if found.reference not in shared:
        shared[found.reference] = _axes(found, top.get("axes"))
    axes = shared[found.reference] | _axes(found, own.get("axes"))
    trials = fields["trials"].read(parse_trials) if "trials" in fields else None
    return Grid(found, axes, trials, fields.get("axes", sweep).place)


def _axes(found: Found, table: _Value | None) -> dict[str, list[Any]]:
    if table is None or table.data is None:
        return {}
    if not isinstance(table.data, dict):
        raise table.error("`axes` must map each axis to its values")
    axes: dict[str, list[Any]] = {}
    for key in table.data:
        entry, name = table.child(key), axis_named(found.kernel, key) or key
        with blame(entry.place):
            found.kernel.axis(name)
        if name in axes:
            raise entry.error(f"{name!r} is given twice")
        parse = partial(parse_values, found.kernel, name)
        if isinstance(entry.data, list):
            values = [_item(entry.child(i), name, parse) for i in range(len(entry.data))]
        else:
            values = [] if entry.data is None else entry.read(lambda text: parse(split_list(str(text))))  # noqa: B023
        if not values:
            raise entry.error(f"{name} has no values")
        axes[name] = list(dict.fromkeys(values))
    return axes


def _item(item: _Value, name: str, parse: Callable[[list[Any]], list[Any]]) -> Any:
    if isinstance(item.data, dict | list):
        raise item.error(f"{name} takes a flat list of values")
    with blame(item.place):
        return parse([item.data])[0]
