"""Finds the measured studies most like a problem. A sweep asks once a problem, so an answer must not read them all."""

from array import array
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, select

from fusetune.store import codec, queries
from fusetune.store.schema import studies
from fusetune_core.types import Problem

_OTHER_OPTION = 2.0  # a different pass, dtype, option or layout counts as this many doublings of a size


class History:
    """One kernel's problems as points. Refreshing appends, and starts afresh if a retraction has emptied a study."""

    def __init__(self, kernel: str) -> None:
        self._kernel, self._revision = kernel, -1
        self._known: set[str] = set()
        self._codes: dict[object, int] = {}
        self._groups: dict[tuple[object, ...], tuple[list[str], array[float]]] = defaultdict(lambda: ([], array("d")))

    def refreshed(self, connection: Connection) -> "History":
        c, revision = studies.c, queries.last_number(connection)
        news = select(c.id, c.kernel, c.problem, c.statuses != "{}").where(c.revision > self._revision)
        for id_, kernel, key, measured in connection.execute(news).all():
            if not measured and id_ in self._known:
                return History(self._kernel).refreshed(connection)
            if measured and kernel == self._kernel and id_ not in self._known:
                self._known.add(id_)
                problem = codec.problem_of(key)
                ids, points = self._groups[_names(problem)]
                ids.append(id_)
                points.extend(self._point(problem))
        self._revision = revision
        return self

    def choose(self, near: Problem | None, limit: int) -> list[str]:
        """Ids, nearest first. Problems with other axes cannot be compared, and are left out."""
        if near is None:
            return sorted(self._known)
        ids, points = self._groups[_names(near)]
        if not ids:
            return []
        gaps = np.abs(np.frombuffer(points).reshape(len(ids), -1) - self._point(near))
        apart = gaps[:, : len(near.sizes)].sum(1) + _OTHER_OPTION * np.count_nonzero(gaps[:, len(near.sizes) :], axis=1)
        last = min(limit, len(ids)) - 1
        close = np.flatnonzero(apart <= np.partition(apart, last)[last])
        return [id_ for _, id_ in sorted((apart[index], ids[index]) for index in close)[:limit]]

    def _point(self, problem: Problem) -> NDArray[np.float64]:
        sizes = np.log2([max(size, 1e-9) for _, size in problem.sizes])
        options = problem.pass_, problem.dtype, *problem.options
        return np.concatenate((sizes, [self._codes.setdefault(option, len(self._codes)) for option in options]))


def _names(problem: Problem) -> tuple[object, ...]:
    return tuple(name for name, _ in problem.sizes), tuple(name for name, _ in problem.options)
