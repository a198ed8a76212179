"""`tune push`."""

import os
from typing import Annotated

import typer

from fusetune.cli.common import DEFAULT_DB, Db, Json, print_json, say
from fusetune.cli.planning import kernel_references
from fusetune.cli.streams import as_text
from fusetune_core.errors import FusetuneError, InputError
from fusetune_dashboards.units import count


def register(app: typer.Typer) -> None:
    @app.command()
    def push(
        words: Annotated[
            list[str] | None,
            typer.Argument(
                metavar="[URL] [RECORDING]...",
                help="The server's address, the same as --server. Recordings are sent in place of the results.",
                show_default=False,
            ),
        ] = None,
        server: Annotated[str | None, typer.Option(envvar="FUSETUNE_SERVER", metavar="URL", help="The server.")] = None,
        everything: Annotated[bool, typer.Option("--all", help="Also send what was sent before.")] = False,
        name: Annotated[
            str | None,
            typer.Option(metavar="TEXT", help="What the dashboard calls a recording.  [default: its file's]"),
        ] = None,
        kernels: Annotated[
            list[str] | None,
            typer.Option("--kernel", metavar="FILE.py:NAME", help="Kernels of your own that a recording has calls of."),
        ] = None,
        db: Db = DEFAULT_DB,
        as_json: Json = False,
    ) -> None:
        """Send a server the results that it does not have yet, or a job's recording. The token is FUSETUNE_TOKEN."""
        from fusetune.plan.inputs import names_recording

        paths = [word for word in words or () if "://" not in word and (names_recording(word) or os.path.exists(word))]
        urls = [word for word in words or () if word and word not in paths]
        if len(urls) > 1:
            raise InputError("give one server's address, and recordings that exist")
        if not (address := urls[0] if urls else server):
            raise InputError("name the server: `tune push http://HOST:PORT`, or set FUSETUNE_SERVER")
        if paths:
            _push_recordings(address, paths, name, kernel_references(kernels), as_json)
        elif name is not None or kernels:
            raise InputError("--name and --kernel are for a recording: `tune push shapes.jsonl`")
        else:
            _push_results(address, db, everything, as_json)


def _push_results(address: str, db: str, everything: bool, as_json: bool) -> None:
    from fusetune import remote
    from fusetune.store import open_store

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
        say(f"{client.url} stored {stored:,} trials" + (f", and had {duplicates:,} already." if duplicates else "."))
    else:
        say(f"No trials are left to send to {client.url}.")


def _push_recordings(address: str, paths: list[str], name: str | None, kernels: list[str], as_json: bool) -> None:
    from fusetune.remote import Client
    from fusetune.remote.recordings import read_pushed
    from fusetune.store.pushed import MAX_NAME
    from fusetune.store.types import check_text

    name = name if name is None else check_text("--name", name, MAX_NAME)
    receipts = []
    with Client(address) as client:
        for path in map(os.path.expanduser, paths):
            pushed, notes = read_pushed(path, name or as_text(os.path.basename(path))[:MAX_NAME], kernels)
            for note in notes:
                say(note, err=True)
            receipt = client.send_recording(pushed)
            receipts.append({"file": as_text(path), **receipt._asdict()})
            if as_json:
                continue
            had = receipt.calls - receipt.new_calls
            stored = f"stored {count(receipt.new_calls, 'call')} of {count(receipt.problems, 'problem')} from {path}"
            stored += f", and had {had:,} already" * bool(had)
            say(f"{client.url} {stored if receipt.new_calls else f'already had {path}'}.")
            if receipt.dropped:
                say(f"To make room, it dropped its {count(receipt.dropped, 'oldest recording')}.")
    if as_json:
        print_json({"server": client.url, "recordings": receipts})
    else:
        say(f"What the live release does not cover: {client.url}/uncovered")
