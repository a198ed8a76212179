"""`tune runs`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from fusetune.cli.common import DEFAULT_DB, Db, Json, print_json, say
from fusetune.cli.labels import parse_labels
from fusetune.cli.results import DeviceName, first_line
from fusetune.users import whoami
from fusetune_core.errors import InputError
from fusetune_dashboards.units import count, moment

if TYPE_CHECKING:
    from fusetune.store import RunRow, Store

SHOWN = 20
_ID_LENGTH = 8


def register(app: typer.Typer) -> None:
    @app.command()
    def runs(
        retract: Annotated[
            str | None, typer.Option(metavar="ID", help="Decide everything again as if this run had never happened.")
        ] = None,
        reason: Annotated[
            str, typer.Option(metavar="TEXT", help="Why. It is required, and kept with your name.", show_default=False)
        ] = "",
        undo: Annotated[str | None, typer.Option(metavar="ID", help="Undo this run's retraction.")] = None,
        labels: Annotated[
            list[str] | None, typer.Option("--label", metavar="KEY=VALUE", help="Only runs with this label.")
        ] = None,
        device: DeviceName = "",
        everything: Annotated[bool, typer.Option("--all", help=f"List more than the newest {SHOWN}.")] = False,
        db: Db = DEFAULT_DB,
        as_json: Json = False,
    ) -> None:
        """List runs, newest first, or retract one. The start of an id will do."""
        from fusetune.store import open_store

        changing = retract is not None or undo is not None
        if retract is not None and undo is not None:
            raise InputError("give --retract or --undo, not both")
        if retract is not None and not reason.strip():
            raise InputError("--retract needs --reason, so that others know why the run does not count")
        if reason and retract is None:
            raise InputError("--reason goes with --retract")
        if changing and (labels or device):
            raise InputError("--label and --device narrow the list; --retract and --undo take one run's id")
        wanted = parse_labels(labels).items()
        with open_store(db, write=changing) as store:
            if changing:
                return _change(store, (retract or undo or "").strip(), reason, as_json)
            found = [row for row in _every_run(store, device) if wanted <= row.run.labels.items()]
        if as_json:
            print_json([row.to_json() | {"state": row.status} for row in found])
        elif not found:
            say("No run matches." if labels or device else "There are no runs yet.")
        else:
            _list(found if everything else found[:SHOWN], len(found))


def _every_run(store: "Store", device: str) -> Iterator["RunRow"]:
    from fusetune.store import MAX_PAGE

    for offset in itertools.count(0, MAX_PAGE):
        yield from (page := store.runs(device=device, offset=offset, limit=MAX_PAGE)).items
        if offset + MAX_PAGE >= page.total:
            return


def _change(store: "Store", run: str, reason: str, as_json: bool) -> None:
    before = store.run(run).retraction
    if reason:
        effect = store.retractions.retract(run, who=whoami(), reason=reason)
    else:
        effect = store.retractions.undo(run, who=whoami())
    name = effect.run.run.id[:_ID_LENGTH]
    if as_json:
        print_json(effect.to_json() | {"state": effect.run.status})
    elif before and reason:
        say(f"{before.who} has already retracted run {name}: {before.reason}", verbatim=True)
    elif not before and not reason:
        say(f"Run {name} is not retracted.")
    else:
        done = f"Retracted run {name}" if reason else f"Run {name} counts again"
        say(f"{done}: {count(effect.studies, 'problem')} decided again, {count(effect.winners, 'winner')} changed.")
        back = f" To undo it: `tune runs --undo {name}`." * bool(reason)
        say(f"It reaches jobs with the next `tune export` or `tune publish`.{back}")


def _list(rows: Sequence["RunRow"], total: int) -> None:
    """A few lines for each run, since no terminal is wide enough for a table of them."""
    for row in rows:
        run, (_, planned, done, _) = row.run, row.progress
        size = f"{done:,} of {count(planned, 'problem')}, " * bool(planned) + count(row.trials, "trial")
        started = moment(run.started) + " (its clock was ahead)" * row.misdated
        lines = [
            f"{run.id[:_ID_LENGTH]}  {started}  {row.status}: {size}",
            f"{run.user or 'an unknown user'} on {run.host}, {run.device}",
            first_line(run.command, 200),
            " ".join(f"{key}={value}" for key, value in run.labels.items()),
        ]
        if taken := row.retraction:
            lines.append(f"retracted by {taken.who} on {moment(taken.created)}: {taken.reason}")
        say("\n  ".join(" ".join(line.splitlines()) for line in lines if line) + "\n", verbatim=True)
    if total > len(rows):
        say(f"These are the newest {len(rows)} of {total:,} runs. --all lists them all.")
