"""`tune token`."""

from datetime import datetime
from typing import Annotated

import typer

from fusetune.cli.common import DEFAULT_DB, Db, Json, notice, print_json, print_table, say

Name = Annotated[str, typer.Argument(help="Whose it is. Pins, bans and releases are recorded under this name.")]


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Make, list and revoke the server's access tokens.", no_args_is_help=True)
    app.add_typer(group, name="token")

    @group.command()
    def create(
        name: Name,
        role: Annotated[str, typer.Option(help="read; submit (trials too); or publish (everything).")] = "read",
        db: Db = DEFAULT_DB,
    ) -> None:
        """Print a new token. From then on this database's server asks every caller for one."""
        from fusetune.remote import tokens
        from fusetune.store.creating import open_or_create

        role = tokens.check(name, role)
        with open_or_create(db, notice) as store:
            say(tokens.create(store, name, role))
        say(f"This is {name}'s token, with the role {role}. Only its hash is stored, so copy it now.", err=True)

    @group.command("list")
    def list_(db: Db = DEFAULT_DB, as_json: Json = False) -> None:
        """List the tokens, revoked ones included."""
        from fusetune.store import open_store

        with open_store(db) as store:
            held = store.tokens.all()
        if as_json:
            print_json([{"name": t.name, "role": t.role, "created": t.created, "revoked": t.revoked} for t in held])
        else:
            rows = [(t.name, t.role, _when(t.created), _when(t.revoked)) for t in held]
            print_table(("name", "role", "created", "revoked"), rows)

    @group.command()
    def revoke(name: Name, db: Db = DEFAULT_DB) -> None:
        """Stop a token from working, at once, in browsers too."""
        from fusetune.store import open_store

        with open_store(db, write=True) as store:
            say(f"Revoked the token of {store.tokens.revoke(name).name}.")


def _when(moment: float | None) -> str:
    return "" if moment is None else datetime.fromtimestamp(moment).strftime("%Y-%m-%d %H:%M")
