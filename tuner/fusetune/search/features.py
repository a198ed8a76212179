"""Turns configs into vectors, so that configs that are likely to run alike lie close together."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fusetune.search.samplers import Point
from fusetune_core.space import Space
from fusetune_core.types import Scalar

MAX_CATEGORIES = 32  # a longer list of numbers is only ordered

# What each kind of difference is expected to add to a squared distance, before any trial says otherwise.
ORDER, IDENTITY, ALIGNMENT, SWITCH, VOLUME, IMPLEMENTATION = 1.5, 0.2, 0.2, 0.5, 1.0, 4.0


class Features:
    """Columns come in groups, and the surrogate learns one weight for each group, starting from `weights`.

    A number is described by its place in its list, by its identity, and by whether it is a power of two. Each
    implementation also gets the product of its numbers, which is what fills a cache, a register file or a block. So
    does each family of sizes whose names differ only in the last word: one may be a block's threads, another a tile.
    """

    def __init__(self, spaces: Mapping[str, Space]) -> None:
        self._groups: list[int] = []
        self._weights: list[float] = []
        self._names = {name: i for i, name in enumerate(spaces)}
        self._tables: dict[str, list[tuple[dict[Scalar, int], list[int], np.ndarray]]] = {}
        self._add(len(spaces), IMPLEMENTATION)
        self.aligned: list[int] = []  # the columns that are 0 for a size that is a power of two, and -1 otherwise
        self.volumes: list[list[int]] = []  # for each implementation, the columns of its products
        for name, space in spaces.items():
            lists = {key: values for key, values in space.parameters.items() if len(values)}
            spans = {key: float(np.ptp(_logs(values))) for key, values in lists.items()}
            products = {self._add(1, VOLUME)[0]: keys for keys in _products([key for key in lists if spans[key]])}
            self.volumes.append(list(products))
            spreads = {column: math.hypot(*map(spans.__getitem__, keys)) for column, keys in products.items()}
            self._tables[name] = [
                self._table(values, {column: spreads[column] for column, keys in products.items() if key in keys})
                for key, values in lists.items()
            ]
        self.groups, self.weights = np.array(self._groups, int), np.array(self._weights)

    def __call__(self, points: Sequence[Point]) -> np.ndarray:
        vectors = np.zeros((len(points), len(self.groups)))
        for name, tables in self._tables.items():
            rows = np.array([i for i, point in enumerate(points) if point[0] == name], int)
            vectors[rows, self._names[name]] = math.sqrt(0.5)
            columns_of_values = zip(*(points[i][1] for i in rows), strict=True)
            for (places, columns, table), values in zip(tables, columns_of_values, strict=False):
                vectors[rows[:, None], columns] += table[[places[value] for value in values]]
        return vectors

    def implementations(self, vectors: np.ndarray) -> np.ndarray:
        """The number of each row's implementation."""
        return vectors[:, : len(self._names)].argmax(1) if len(vectors) else np.zeros(0, int)

    def _add(self, columns: int, weight: float) -> list[int]:
        self._groups += [len(self._weights)] * columns
        self._weights.append(weight)
        return list(range(len(self._groups) - columns, len(self._groups)))

    def _table(
        self, values: Sequence[Scalar], spreads: Mapping[int, float]
    ) -> tuple[dict[Scalar, int], list[int], np.ndarray]:
        count, logs = len(values), _logs(values)
        columns, parts = list(spreads), [(logs - logs.mean())[:, None] / np.array([*spreads.values()])]

        def add(part: np.ndarray, weight: float) -> None:
            columns.extend(self._add(part.shape[1], weight))
            parts.append(part)

        numbers = not any(isinstance(value, str | bool) for value in values)
        if count == 2:
            add(np.array([[-0.5], [0.5]]), SWITCH)
        elif count > 2:
            if numbers or count > MAX_CATEGORIES:
                ranks = np.argsort(np.argsort(values)) if numbers else np.arange(count)
                add(ranks[:, None] / (count - 1) - 0.5, ORDER)
            if count <= MAX_CATEGORIES:
                add(np.eye(count) * math.sqrt(0.5), IDENTITY if numbers else SWITCH)
            powers = np.array([isinstance(v, int) and v >= 0 and v & (v - 1) == 0 for v in values], float)
            if numbers and 0 < powers.sum() < count:
                add(powers[:, None] - 1, ALIGNMENT)
                if np.ptp(np.array(values)) != count - 1:  # consecutive numbers are counts, such as stages
                    self.aligned.append(columns[-1])
        return {value: i for i, value in enumerate(values)}, columns, np.hstack(parts)


def _products(sizes: list[str]) -> list[list[str]]:
    """All the sizes, then each family among them."""
    families: dict[str, list[str]] = {}
    for name in sizes:
        families.setdefault(name.rpartition("_")[0], []).append(name)
    return [sizes, *(names for stem, names in families.items() if stem and 1 < len(names) < len(sizes))]


def _logs(values: Sequence[Scalar]) -> np.ndarray:
    """Zeros unless every value could be a size."""
    sizes = all(not isinstance(value, str | bool) and value > 0 for value in values)
    return np.log2(np.array(values, float)) if sizes else np.zeros(len(values))
