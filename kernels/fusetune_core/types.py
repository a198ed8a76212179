"""Problems, configs, devices and environments: small frozen values with one JSON form each.

`key` is that form as canonical text. It is equal exactly when the values are, and it is what the store indexes.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Self

from fusetune_core.fields import Limits, Name, Record

Scalar = str | int | float | bool
Params = Mapping[str, Any]

PASSES = ("forward", "backward")
STRATEGIES = ("model", "random", "exhaustive")  # of search
TORCH = "torch"  # the implementation that every speed-up "over PyTorch" is measured against
AUTOTUNE = "autotune"  # stands for the config that Triton's own timing picks, for a library's kernel


def canonical(data: object) -> str:
    """JSON with sorted keys and no spare bytes."""
    return json.dumps(data, sort_keys=True, separators=(",", ":"), allow_nan=False)


def spell(value: object) -> str:
    """A value as a user would type it."""
    return str(value).lower() if isinstance(value, bool) else f"{value:g}" if isinstance(value, float) else str(value)


def _text(data: Mapping[str, Any], name: str) -> str:
    value = data[name]
    if not isinstance(value, str):
        raise ValueError(f"{name} must be text, not {value!r:.50}")
    return value


def _scalars(values: Params) -> tuple[tuple[str, Any], ...]:
    """Sorted pairs. A whole float becomes an int, so that 1 and 1.0 have one key."""
    pairs = []
    for name, value in sorted(dict(values).items()):
        if not isinstance(value, Scalar) or (isinstance(value, float) and not math.isfinite(value)):
            raise ValueError(f"{name} must be text, a finite number or a boolean, not {value!r:.50}")
        pairs.append((name, int(value) if isinstance(value, float) and value.is_integer() else value))
    return tuple(pairs)


@dataclass(frozen=True)
class Problem:
    """One call of a kernel, without its values. Build it with `Problem.of`.

    Lookup may use the entry with the nearest `sizes`. The rest must be equal, the memory layout in `options` included.
    """

    kernel: str
    pass_: str
    dtype: str
    sizes: tuple[tuple[str, int | float], ...]
    options: tuple[tuple[str, Scalar], ...]

    @classmethod
    def of(cls, kernel: str, pass_: str, dtype: str, sizes: Params, options: Params | None = None) -> Self:
        for name, size in dict(sizes).items():
            if isinstance(size, bool) or not isinstance(size, int | float) or not 0 <= size < 2**63:
                raise ValueError(f"size {name} must be a number from 0 to 2**63, not {size!r:.50}")
        return cls(kernel, pass_, dtype, _scalars(sizes), _scalars(options or {}))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls.of(_text(data, "kernel"), _text(data, "pass"), _text(data, "dtype"), data["sizes"], data["options"])

    def to_json(self) -> dict[str, Any]:
        head = {"kernel": self.kernel, "pass": self.pass_, "dtype": self.dtype}
        return {**head, "sizes": dict(self.sizes), "options": dict(self.options)}

    @cached_property
    def key(self) -> str:
        return canonical(self.to_json())

    @cached_property
    def axes(self) -> Mapping[str, Any]:
        """Every axis by name, `pass` and `dtype` included."""
        return {"pass": self.pass_, "dtype": self.dtype, **dict(self.sizes), **dict(self.options)}

    @property
    def family(self) -> tuple[object, ...]:
        """Equal for problems that differ only in their sizes."""
        return self.kernel, self.pass_, self.dtype, tuple([name for name, _ in self.sizes]), self.options

    def __getitem__(self, axis: str) -> Any:
        return self.axes[axis]

    def __str__(self) -> str:
        rest = (f"{name}={spell(value)}" for name, value in self.sizes + self.options)
        return " ".join((self.kernel, self.pass_, self.dtype, *rest))


@dataclass(frozen=True)
class Config:
    """An implementation with values for its parameters. Build it with `Config.of`."""

    implementation: str
    values: tuple[tuple[str, Scalar], ...] = ()

    @classmethod
    def of(cls, implementation: str, params: Params | None = None) -> Self:
        return cls(implementation, _scalars(params or {}))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls.of(_text(data, "implementation"), data["params"])

    def to_json(self) -> dict[str, Any]:
        return {"implementation": self.implementation, "params": self.params}

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.values)

    @cached_property
    def key(self) -> str:
        return canonical(self.to_json())

    def __str__(self) -> str:
        return " ".join((self.implementation, *(f"{name}={spell(value)}" for name, value in self.values)))


@dataclass(frozen=True)
class Device(Record):
    """A model of hardware. `kind` is torch's device type; `units` counts SMs, or CPU threads in use."""

    kind: Name
    name: Annotated[str, Limits(max_length=200)]
    arch: Annotated[str, Limits(max_length=200)]
    units: int

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(_text(data, "kind"), _text(data, "name"), _text(data, "arch"), int(data["units"]))

    @cached_property
    def key(self) -> str:
        return canonical(self.to_json())

    def __str__(self) -> str:
        return f"{self.name} ({self.arch} ×{self.units})"


@dataclass(frozen=True)
class Environment(Record):
    """The software behind a timing: the kernel's source hash, and the torch and compiler versions."""

    source: str
    torch: str
    compiler: str

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(_text(data, "source"), _text(data, "torch"), _text(data, "compiler"))

    @cached_property
    def key(self) -> str:
        return canonical(self.to_json())

    def changes(self, newer: "Environment") -> str:
        """Why results from this environment are stale in `newer`; empty if they are not."""
        old, new = self.to_json(), newer.to_json()
        return ", ".join(f"{name} changed from {old[name]} to {new[name]}" for name in old if old[name] != new[name])

    def __str__(self) -> str:
        return ", ".join(filter(None, (f"source {self.source}", f"torch {self.torch}", self.compiler)))
