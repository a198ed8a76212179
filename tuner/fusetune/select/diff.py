"""What differs between two tables, or between two devices or environments."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from fusetune_core.table import Ban, Entry, Table

if TYPE_CHECKING:
    from fusetune.store import StudyRow

KINDS = ("changed", "added", "removed", "retimed")


class Change(NamedTuple):
    """`changed` has another config. `retimed` has the same one, with other figures, flags or environment."""

    kind: str
    old: Entry | None
    new: Entry | None

    @property
    def entry(self) -> Entry:
        entry = self.new or self.old
        assert entry is not None
        return entry

    @property
    def speedup(self) -> float | None:
        """The old time over the new. They come from different rounds, so this has no interval."""
        old, new = (entry.time_us if entry else None for entry in (self.old, self.new))
        return old / new if old and new else None

    @property
    def noisy(self) -> bool:
        """Whether a noisy round chose the new entry. An export gives such an entry no time."""
        return self.new is not None and self.new.time_us is None

    def to_json(self) -> dict[str, Any]:
        old, new = (entry.to_json() if entry else None for entry in (self.old, self.new))
        return {"kind": self.kind, "old": old, "new": new, "speedup": self.speedup, "noisy": self.noisy}


@dataclass(frozen=True)
class TableDiff:
    """False if the tables are the same. `changes` are in the order of KINDS, and `counts` adds `unchanged` to those."""

    changes: list[Change]
    counts: dict[str, int]
    bans_added: list[Ban]
    bans_removed: list[Ban]
    noisy: int = 0  # entries of the new table, changed or not, that a noisy round chose

    def __bool__(self) -> bool:
        return bool(self.changes or self.bans_added or self.bans_removed)

    def to_json(self, offset: int = 0, limit: int | None = None) -> dict[str, Any]:
        return {
            "counts": self.counts,
            "noisy": self.noisy,
            "changes": [change.to_json() for change in self.changes[offset:][:limit]],
            "bans_added": [ban.to_json() for ban in self.bans_added],
            "bans_removed": [ban.to_json() for ban in self.bans_removed],
        }


def diff_tables(old: Table, new: Table) -> TableDiff:
    before = {entry.place: entry for entry in old.entries}
    changes, unchanged = [], 0
    for entry in new.entries:
        was = before.pop(entry.place, None)
        if was is None:
            changes.append(Change("added", None, entry))
        elif was.line == entry.line:
            unchanged += 1
        else:
            changes.append(Change("retimed" if was.config == entry.config else "changed", was, entry))
    changes += [Change("removed", entry, None) for entry in before.values()]
    changes.sort(key=lambda change: KINDS.index(change.kind))
    counts = {**dict.fromkeys(KINDS, 0), **Counter(change.kind for change in changes), "unchanged": unchanged}
    added, removed = [ban for ban in new.bans if ban not in old.bans], [ban for ban in old.bans if ban not in new.bans]
    return TableDiff(changes, counts, added, removed, sum(entry.time_us is None for entry in new.entries))


class Pair(NamedTuple):
    """One problem, decided on both sides."""

    a: StudyRow
    b: StudyRow
    speedup: float  # a's time over b's: above 1 if b is faster
    same_config: bool

    @property
    def noisy(self) -> bool:
        return bool(self.a.noise or self.b.noise)

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "a": self.a.to_json(), "b": self.b.to_json(), "noisy": self.noisy}


def compare(a: Iterable[StudyRow], b: Iterable[StudyRow]) -> list[Pair]:
    """The problems that two sets of studies share. Each set should be of one device, and one environment a kernel."""
    others = {row.study.problem.key: row for row in b}
    pairs = []
    for row in a:
        other = others.get(row.study.problem.key)
        if other and (ours := row.decision) and (theirs := other.decision):
            pairs.append(Pair(row, other, ours.time.value / theirs.time.value, ours.winner.key == theirs.winner.key))
    return pairs
