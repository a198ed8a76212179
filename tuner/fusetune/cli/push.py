"""`tune push`."""

from typing import Annotated

import typer

from fusetune.cli.common import DEFAULT_DB, Db, Json, print_json, say
from fusetune_core.errors import FusetuneError, InputError


def register(app: typer.Typer) -> None:
    @app.command()
    def push(
        url: Annotated[str | None, typer.Argument(help="The server's address; the same as --server.")] = None,
        server: Annotated[str | None, typer.Option(envvar="FUSETUNE_SERVER", metavar="URL", help="The server.")] = None,
        everything: Annotated[bool, typer.Option("--all", help="Also send what was sent before.")] = False,
        db: Db = DEFAULT_DB,
        as_json: Json = False,
    ) -> None:
        """Send a server the results that it does not have yet. The token is FUSETUNE_TOKEN."""
        from fusetune import remote
        from fusetune.store import open_store

        if not (address := url or server):
            raise InputError("name the server: `tune push http://HOST:PORT`, or set FUSETUNE_SERVER")
        stored = duplicates = 0
        with remote.Client(address) as client, open_store(db, write=True) as store:
            if everything:
                store.outbox.mark_sent(client.url, 0)
            try:
                for added in remote.push(store, client):
                    stored, duplicates = stored + added.trials, duplicates + added.duplicates
            except FusetuneError as error:
                raise type(error)(f"{error}. {store.outbox.unsent_trials(client.url):,} trials are left") from None
        if as_json:
            print_json({"server": client.url, "stored": stored, "duplicates": duplicates})
        elif stored or duplicates:
            say(
                f"{client.url} stored {stored:,} trials" + (f", and had {duplicates:,} already." if duplicates else ".")
            )
        else:
            say(f"No trials are left to send to {client.url}.")
