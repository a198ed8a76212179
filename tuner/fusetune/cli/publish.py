"""`tune publish`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from fusetune.cli.common import DEFAULT_DB, Db, Json, print_json, print_table, say
from fusetune.cli.diff import print_diff
from fusetune.cli.results import whoami
from fusetune_core.errors import FusetuneError, InputError
from fusetune_dashboards.units import moment

if TYPE_CHECKING:
    from fusetune.store import Store


def register(app: typer.Typer) -> None:
    @app.command()
    def publish(
        name: Annotated[str | None, typer.Option(help="A name that jobs can ask for, besides its number.")] = None,
        note: Annotated[str, typer.Option(help="What changed, for the list of releases.")] = "",
        rollback: Annotated[
            str | None, typer.Option(metavar="RELEASE", help="Publish this earlier release's table again.")
        ] = None,
        against: Annotated[
            int | None,
            typer.Option(min=0, metavar="NUMBER", help="Fail unless this is still the latest release (0 for none)."),
        ] = None,
        dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would change.")] = False,
        yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask, even on a terminal.")] = False,
        listing: Annotated[bool, typer.Option("--list", help="List the releases.")] = False,
        db: Db = DEFAULT_DB,
        as_json: Json = False,
    ) -> None:
        """Show how the winners differ from the latest release, and publish them as the next one."""
        from fusetune.select import Review, diff_tables, review
        from fusetune.store import Conflict, open_store

        if rollback is not None and name:
            raise InputError("a rollback takes no --name")
        with open_store(db, write=not (listing or dry_run)) as store:
            if listing:
                return _list(store, as_json)
            releases = store.releases
            older = None if rollback is None else releases.get(rollback)

            def reviewed() -> Review:
                if older is None:
                    return review(store)
                latest, table = releases.latest(), releases.table(older)
                return Review(latest, table, diff_tables(releases.table(latest), table))

            found = reviewed()
            base = found.base if against is None else against
            if not as_json:
                print_diff(found.diff)
            release = None
            if not dry_run and (found.diff or not found.latest or name or base != found.base):
                if found.diff and not (yes or as_json) and sys.stdin.isatty():
                    typer.confirm("Publish this?", abort=True)
                try:
                    if older is None:
                        release = releases.publish(
                            found.table, reviewed_against=base, who=whoami(), note=note, name=name
                        )
                    else:
                        release = releases.rollback(older.number, reviewed_against=base, who=whoami(), note=note)
                except Conflict as conflict:
                    if not as_json and (now := reviewed()).base != found.base and now.diff:
                        print_diff(now.diff)
                    raise FusetuneError(str(conflict)) from None
        if as_json:
            draft = {"against": found.base, "sha256": found.table.sha256, "diff": found.diff.to_json()}
            print_json({"release": release.to_json() if release else None, **draft})
        elif release:
            say(f"Published release {release.number}: {release.entries:,} entries, sha256 {release.sha256}")
        else:
            say(f"Nothing was published. The latest release is {found.base or 'none'}.")


def _list(store: "Store", as_json: bool) -> None:
    from fusetune.store import MAX_PAGE

    starts = range(0, store.releases.page().total, MAX_PAGE)
    releases = [release for start in starts for release in store.releases.page(start, MAX_PAGE).items]
    if as_json:
        print_json([release.to_json() for release in releases])
    elif not releases:
        say("Nothing has been published yet.")
    else:
        print_table(
            [">release", "name", ">entries", "sha256", ">restores", "who", "when", "note"],
            (
                [r.number, r.name or "", r.entries, r.sha256[:12], r.restores or "", r.who, moment(r.created), r.note]
                for r in releases
            ),
        )
