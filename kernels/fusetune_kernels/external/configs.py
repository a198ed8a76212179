"""The configs that a user gives the decorator, as a space for the tuner and as keywords for a launch."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fusetune_core.errors import InputError
from fusetune_core.listed import Listed
from fusetune_core.space import Space
from fusetune_core.types import Config, Params, Scalar

UNSET = "unset"  # stands for a keyword that only other configs of the list have


class Choice(NamedTuple):
    """A config as the user wrote it. The keywords are copied, since a pruner may change a config in place."""

    given: Any
    keywords: Params

    @classmethod
    def of(cls, given: Any) -> "Choice":
        return cls(given, keywords_of(given))


class Configs:
    """A Space, or a list of `triton.Config` or dicts. A table holds only scalars, so other values go by their text."""

    def __init__(self, implementation: str, given: Space | Sequence[Any], default: Any) -> None:
        self._implementation = implementation
        self.listed: dict[Config, Choice] = {}
        self.given: list[Any] = []
        if isinstance(given, Space):
            self.space = given
            for name, values in given.parameters.items():
                if isinstance(values, str) or not all(scalar_of(value) is value for value in values):
                    raise InputError(f"the values of {name} must be a list of numbers, booleans or text")
            first = next(iter(given), None) if default is None else keywords_of(default)
            if first is None:
                raise InputError("the space of configs is empty")
            self.default = Config.of(implementation, first)
        else:
            if isinstance(given, Mapping) or not (given := list(given)):
                raise InputError("configs must be an fk.Space, or a list with at least one triton.Config or dict")
            self._names = sorted({name for each in given for name in keywords_of(each)})
            self.given, self.listed = given, self._named(given)
            self.space = Listed.of(self._names, (tuple(config.params.values()) for config in self.listed))
            self.default = self._config(given[0] if default is None else default)
        if self.default.params not in self.space:
            raise InputError(f"the default, {self.default}, is not one of the configs")

    def _config(self, given: Any) -> Config:
        values = {name: scalar_of(value) for name, value in keywords_of(given).items()}
        return Config.of(self._implementation, dict.fromkeys(self._names, UNSET) | values)

    def _named(self, configs: Iterable[Any]) -> dict[Config, Choice]:
        named: dict[Config, Choice] = {}
        for each in configs:
            named.setdefault(self._config(each), Choice.of(each))
        return named

    def from_space(self, config: Config) -> Choice:
        """With each value as the space has it: a table holds 2.0 as 2."""
        lists = self.space.parameters
        return Choice.of({name: lists[name][lists[name].index(value)] for name, value in config.values})

    def open_to(self, prune: Callable[..., Any] | None, named: Params, keywords: Params) -> dict[Config, Choice]:
        """The configs that a call may try, the default first. Triton's `early_config_prune` may return new ones."""
        kept = self.listed or {self.default: self.from_space(self.default)}
        if prune is not None and len(self.given) > 1:
            kept = self._named(prune(list(self.given), named, **keywords))
        return dict(sorted(kept.items(), key=lambda pair: pair[0] != self.default))


def keywords_of(given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    if not hasattr(given, "all_kwargs"):
        raise InputError(f"a config must be a triton.Config or a dict, not {given!r:.50}")
    return {name: value for name, value in given.all_kwargs().items() if (name, value) != ("num_ctas", 1)}


def scalar_of(value: Any) -> Scalar:
    if isinstance(value, Scalar) and (not isinstance(value, float) or math.isfinite(value)):
        return value
    return getattr(value, "__name__", None) or str(value)
