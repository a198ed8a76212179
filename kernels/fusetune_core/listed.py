"""A space that is given as a list of configs rather than as a grid."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from fusetune_core.space import Space
from fusetune_core.types import Params, Scalar


@dataclass(frozen=True)
class Listed(Space):
    """Its members are known, so going through them is quick however little of their grid they fill."""

    rows: Sequence[tuple[Scalar, ...]] = ()

    @classmethod
    def of(cls, names: Sequence[str], rows: Iterable[tuple[Scalar, ...]]) -> Self:
        """The same space whatever the order of the rows, each of which has a value for every name."""
        members = set(rows)
        parameters = {name: sorted({row[i] for row in members}, key=_order) for i, name in enumerate(names)}

        def listed(params: Params) -> bool:
            return tuple(map(params.__getitem__, names)) in members

        return cls(parameters, listed, sorted(members, key=lambda row: [_order(value) for value in row]))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (dict(zip(self.parameters, row, strict=True)) for row in self.rows)


def _order(value: Scalar) -> tuple[bool, Scalar]:
    return isinstance(value, str), value
