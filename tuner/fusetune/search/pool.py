"""The configs that a search has looked at so far, numbered, with their features and the priors' predictions."""

import random
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fusetune.search.features import Features
from fusetune.search.priors import Key, Prior, nearest, prior_models
from fusetune.search.samplers import Point, allowed, config_at
from fusetune_core.space import Space
from fusetune_core.types import Config, Scalar

MAX_MOVES = 32  # other values of one parameter that count as a step away
MAX_NEIGHBOURS = 64
_BROKEN = -1


class Pool:
    """Row i of `features`, `speeds` (a column a prior) and `open` describes the config numbered i."""

    def __init__(self, spaces: Mapping[str, Space], priors: Sequence[Prior], first: Sequence[Config]) -> None:
        self._spaces = spaces
        self._places = {
            name: {key: {value: i for i, value in enumerate(values)} for key, values in space.parameters.items()}
            for name, space in spaces.items()
        }
        self.encode = Features(spaces)
        self.prior_models = prior_models(nearest(priors, spaces, first), self.locate, self.encode)
        self._numbers: dict[Point, int] = {}
        self._points: list[Point] = []
        self._neighbours: dict[int, np.ndarray] = {}
        self.features = np.zeros((0, len(self.encode.groups)))
        self.speeds = np.zeros((0, len(self.prior_models)))
        self.open = np.zeros(0, bool)

    def locate(self, config: Config) -> Point | None:
        """Where a config lies on its implementation's grid, whatever the constraint says. None if it is off it."""
        places, params = self._places.get(config.implementation), config.params
        if places is None or places.keys() != params.keys() or any(params[key] not in places[key] for key in places):
            return None
        return config.implementation, tuple(params[key] for key in places)

    def config(self, number: int) -> Config:
        return config_at(self._spaces, self._points[number])

    def add(self, points: Iterable[Point], *, check: bool = True) -> np.ndarray:
        """The numbers of those points that meet the constraint."""
        start, numbers = len(self._points), []
        for point in points:
            number = self._numbers.get(point)
            if number is None:
                valid = not check or allowed(self._spaces[point[0]], point[1])
                number = self._numbers[point] = len(self._points) if valid else _BROKEN
                if valid:
                    self._points.append(point)
            if number != _BROKEN:
                numbers.append(number)
        if len(self._points) > start:
            self._describe(start, len(self._points))
        return np.array(numbers, int)

    def _describe(self, start: int, stop: int) -> None:
        if stop > len(self.open):
            # In place, since copying them all would stall one choice. No view of these is ever kept.
            for rows in (self.features, self.speeds, self.open):
                rows.resize((stop + 512, *rows.shape[1:]), refcheck=False)
        self.features[start:stop] = self.encode(self._points[start:stop])
        self.open[start:stop] = True
        keys = [self._key(*point) for point in self._points[start:stop]] if self.prior_models else []
        for column, model in enumerate(self.prior_models):
            self.speeds[start:stop, column] = model.speeds(keys, self.features[start:stop])

    def _key(self, name: str, values: tuple[Scalar, ...]) -> Key:
        return name, tuple(sorted(zip(self._places[name], values, strict=True)))

    def neighbours(self, numbers: Iterable[int]) -> np.ndarray:
        """The valid configs that differ from any of these in one parameter."""
        found = [np.zeros(0, int)]
        for number in numbers:
            if number not in self._neighbours:
                steps = list(self._steps(*self._points[number]))
                if len(steps) > MAX_NEIGHBOURS:
                    steps = random.Random(repr(self._points[number])).sample(steps, MAX_NEIGHBOURS)
                self._neighbours[number] = self.add(steps)
            found.append(self._neighbours[number])
        return np.concatenate(found)

    def _steps(self, name: str, values: tuple[Scalar, ...]) -> Iterable[Point]:
        for i, (key, choices) in enumerate(self._spaces[name].parameters.items()):
            if len(choices) > MAX_MOVES:
                here = self._places[name][key][values[i]]
                places = (here + sign * 2**power for power in range(len(choices).bit_length()) for sign in (-1, 1))
                choices = [choices[place] for place in places if 0 <= place < len(choices)]
            before, after = values[:i], values[i + 1 :]
            yield from ((name, (*before, choice, *after)) for choice in choices if choice != values[i])
