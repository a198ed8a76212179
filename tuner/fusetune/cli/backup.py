"""`tune backup` and `tune restore`."""

from collections.abc import Mapping
from typing import Annotated

import typer

from fusetune.cli.common import DEFAULT_DB, Db, Json, print_json, say
from fusetune_dashboards.units import count

_NOUNS = {"runs": "run", "trials": "trial", "rules": "rule", "releases": "release", "tokens": "token"}


def register(app: typer.Typer) -> None:
    @app.command()
    def backup(
        file: Annotated[str, typer.Argument(metavar="FILE", help="The SQLite file to write.")],
        force: Annotated[bool, typer.Option("--force", help="Replace an earlier backup of that name.")] = False,
        db: Db = DEFAULT_DB,
        as_json: Json = False,
    ) -> None:
        """Write everything in the database to one SQLite file. The server may go on running."""
        from fusetune.store.backup import back_up

        _report(f"Wrote {file}", back_up(db, file, replace=force), as_json)

    @app.command()
    def restore(
        file: Annotated[str, typer.Argument(metavar="FILE", help="A file that `tune backup` wrote.")],
        db: Db = DEFAULT_DB,
        as_json: Json = False,
    ) -> None:
        """Load a backup into a new or empty database, SQLite or Postgres."""
        from fusetune.store import backup

        _report(f"Restored {file}", backup.restore(file, db), as_json)


def _report(done: str, counts: Mapping[str, int], as_json: bool) -> None:
    if as_json:
        return print_json(counts)
    say(f"{done}: {', '.join(count(counts[table], noun) for table, noun in _NOUNS.items())}.", verbatim=True)
