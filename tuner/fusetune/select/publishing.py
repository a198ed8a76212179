"""Compares the draft table with the latest release, and publishes it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from fusetune.select.diff import TableDiff, diff_tables
from fusetune.select.export import build_table
from fusetune_core.table import Table

if TYPE_CHECKING:
    from fusetune.store import Filter, Release, Store


class Review(NamedTuple):
    """The draft table, and how it differs from the latest release."""

    latest: Release | None
    table: Table
    diff: TableDiff

    @property
    def base(self) -> int | None:
        return self.latest.number if self.latest else None


def review(store: Store, where: Filter | None = None) -> Review:
    latest = store.releases.latest()

    def compute() -> Review:
        table = build_table(store, where)
        return Review(latest, table, diff_tables(store.releases.table(latest), table))

    return store.catalog().remember(("review", latest, where), compute, keep=where is None)


def publish(
    store: Store,
    *,
    reviewed_against: int | None,
    who: str,
    sha256: str | None = None,
    note: str = "",
    name: str | None = None,
    where: Filter | None = None,
) -> Release:
    """Publishes the draft. Raises Conflict if another release came first, or the draft's hash is no longer `sha256`."""
    table = build_table(store, where)
    return store.releases.publish(
        table, reviewed_against=reviewed_against, reviewed_sha256=sha256, who=who, note=note, name=name
    )
