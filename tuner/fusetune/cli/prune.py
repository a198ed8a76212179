"""`tune prune`."""

from typing import Annotated

import typer

from fusetune.cli.common import DEFAULT_DB, Db, Json, print_json, say
from fusetune_dashboards.units import count, number


def register(app: typer.Typer) -> None:
    @app.command()
    def prune(
        dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be dropped.")] = False,
        db: Db = DEFAULT_DB,
        as_json: Json = False,
    ) -> None:
        """Drop the samples of stale and superseded trials. Exports, releases and warm starts stay as they are."""
        from fusetune.store import open_store, pruning

        with open_store(db, write=not dry_run) as store:
            found = pruning.prune(store, dry_run=dry_run)
        if as_json:
            return print_json({"dry_run": dry_run, "trials": found.trials, **found._asdict(), "bytes": found.bytes})
        if found.trials:
            say(
                f"{'Would drop' if dry_run else 'Dropped'} {count(found.samples, 'sample')} "
                f"({number(found.bytes / 1e6)} MB) of {found.stale:,} stale and {found.superseded:,} superseded "
                "trials. Each keeps its median."
            )
        else:
            say("There is nothing to prune.")
        if found.unsent:
            say(f"Kept whole, as a server has not been sent them yet: {count(found.unsent, 'trial')}. See `tune push`.")
