"""`tune diff`."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from fusetune.cli.common import DEFAULT_DB, Db, Json, print_json, print_table, say
from fusetune_core.table import Entry, Table
from fusetune_dashboards.units import number

if TYPE_CHECKING:
    from fusetune.select import TableDiff

MAX_ROWS = 200
_SIDE = "A table's file; `draft`, which is what an export would give now; `latest`; or release:NUMBER_OR_NAME."


def register(app: typer.Typer) -> None:
    @app.command()
    def diff(
        old: Annotated[str, typer.Argument(metavar="A", help=_SIDE)],
        new: Annotated[str, typer.Argument(metavar="B", help="The same.")],
        db: Db = DEFAULT_DB,
        as_json: Json = False,
    ) -> None:
        """Show what changes from table A to table B."""
        from fusetune.select import diff_tables

        found = diff_tables(_table(old, db), _table(new, db))
        print_json(found.to_json()) if as_json else print_diff(found)


def _table(name: str, db: str) -> Table:
    if os.path.isfile(name) or not (name in ("draft", "latest") or name.startswith("release:")):
        return Table.read(name)

    from fusetune.select import build_table
    from fusetune.store import open_store

    with open_store(db) as store:
        if name == "draft":
            return build_table(store)
        return store.releases.table(store.releases.get(name.removeprefix("release:")))


def print_diff(found: "TableDiff") -> None:
    if found.changes:
        print_table(
            ["change", "problem", "device", "from", "to", ">from (µs)", ">to (µs)"],
            (
                [c.kind, c.entry.problem, c.entry.device, _config(c.old), _config(c.new), _time(c.old), _time(c.new)]
                for c in found.changes[:MAX_ROWS]
            ),
        )
    if len(found.changes) > MAX_ROWS:
        say(f"{len(found.changes) - MAX_ROWS:,} more changes are not listed; --json has them all.")
    for verb, bans in (("added", found.bans_added), ("removed", found.bans_removed)):
        for ban in bans:
            say(f"ban {verb}: {ban.config} for {ban.problem or ban.kernel} on {ban.device or 'every device'}")
    if found.noisy:
        say(f"Noisy entries: {found.noisy:,}. Each was chosen on times that cannot be trusted, so it records none.")
    say(", ".join(f"{count:,} {kind}" for kind, count in found.counts.items()) if found else "The tables are the same.")


def _time(entry: Entry | None) -> str:
    return "–" if entry is None else "noisy" if entry.time_us is None else number(entry.time_us)


def _config(entry: Entry | None) -> str:
    return f"{entry.config}{' (pinned)' * entry.pinned}" if entry else "–"
