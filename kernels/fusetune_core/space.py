"""The parameter space of one implementation."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusetune_core.types import Params, Scalar


@dataclass(frozen=True)
class Space:
    """Every combination of `parameters` that `constraint` accepts. With no parameters it holds one empty config.

    List numbers in rising order: the search takes neighbours in a list to behave alike.
    `added` names the parameters that the space gained after configs were stored, each with the value that such a config
    implies. The space holds those configs still, so `prepare` must read its parameters as `added | params`.
    """

    parameters: Mapping[str, Sequence[Scalar]] = field(default_factory=dict)
    constraint: Callable[[Params], bool] | None = None
    added: Params = field(default_factory=dict, kw_only=True)

    @property
    def grid_size(self) -> int:
        """The number of combinations before the constraint is applied."""
        return math.prod(len(values) for values in self.parameters.values())

    def __contains__(self, params: Params) -> bool:
        if self.added:
            params = {name: value for name, value in self.added.items() if name in self.parameters} | dict(params)
        return (
            params.keys() == self.parameters.keys()
            and all(value in self.parameters[name] for name, value in params.items())
            and (self.constraint is None or self.constraint(params))
        )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for values in itertools.product(*self.parameters.values()):
            params = dict(zip(self.parameters, values, strict=True))
            if self.constraint is None or self.constraint(params):
                yield params
