"""`tune import`."""

from typing import Annotated

import typer

from fusetune.cli.common import DEFAULT_DB, Db, Json, notice, print_json, print_table


def register(app: typer.Typer) -> None:
    @app.command("import")
    def import_(
        sources: Annotated[list[str], typer.Argument(metavar="DATABASE...", help="SQLite files or Postgres URLs.")],
        db: Db = DEFAULT_DB,
        as_json: Json = False,
    ) -> None:
        """Merge other databases' results into this one. Importing twice stores once."""
        from fusetune.store.merging import merge

        merged = merge(db, sources, notice)
        if as_json:
            return print_json([{"source": name, **added._asdict()} for name, added in merged])
        print_table(
            ["source", ">new trials", ">new rounds", ">new problems", ">trials already stored"],
            ([name, *(f"{n:,}" for n in (a.trials, a.rounds, a.studies, a.duplicates))] for name, a in merged),
        )
