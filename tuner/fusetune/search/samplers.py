"""The grid and random samplers. They yield a space's configs lazily, without listing it."""

import random
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from fusetune_core.listed import Listed
from fusetune_core.space import Space
from fusetune_core.types import Config, Scalar

MAX_MISSES = 1_000_000  # draws in a row that break the constraint, before the random sampler gives up

Point = tuple[str, tuple[Scalar, ...]]  # an implementation, and values in the order of its space's parameters
T = TypeVar("T")


def config_at(spaces: Mapping[str, Space], point: Point) -> Config:
    return Config.of(point[0], dict(zip(spaces[point[0]].parameters, point[1], strict=True)))


def allowed(space: Space, values: Iterable[Scalar]) -> bool:
    return space.constraint is None or space.constraint(dict(zip(space.parameters, values, strict=True)))


def in_order(spaces: Mapping[str, Space]) -> Iterator[Point]:
    return _in_turn([_listing(name, space) for name, space in spaces.items()])


def shuffled(spaces: Mapping[str, Space], seed: int, max_draws: int | None = None) -> Iterator[Point]:
    """Every config once. `max_draws` bounds the work for each implementation, rejected draws included."""
    return _in_turn([_draws(name, space, random.Random(f"{seed} {name}"), max_draws) for name, space in spaces.items()])


def _listing(name: str, space: Space) -> Iterator[Point]:
    return ((name, tuple(params.values())) for params in space)


def _draws(name: str, space: Space, rng: random.Random, max_draws: int | None) -> Iterator[Point]:
    if isinstance(space, Listed):
        yield from ((name, space.rows[i]) for i in _permutation(len(space.rows), rng, max_draws))
        return
    misses = 0
    for code in _permutation(space.grid_size, rng, max_draws):
        values = []
        for choices in space.parameters.values():
            code, digit = divmod(code, len(choices))
            values.append(choices[digit])
        if allowed(space, values):
            misses = 0
            yield name, tuple(values)
        elif (misses := misses + 1) >= MAX_MISSES:
            return


def _permutation(size: int, rng: random.Random, limit: int | None) -> Iterator[int]:
    """A Fisher-Yates shuffle that stores only the places it has disturbed."""
    moved: dict[int, int] = {}
    for i in range(size if limit is None else min(size, limit)):
        j = rng.randrange(i, size)
        yield moved.get(j, j)
        moved[j] = moved.pop(i, i)


def _in_turn(streams: list[Iterator[T]]) -> Iterator[T]:
    """One from each in turn, so that a small implementation is not lost behind a large one."""
    while streams:
        for points in list(streams):
            if (item := next(points, None)) is None:
                streams.remove(points)
            else:
                yield item
