"""`tune export`."""

import gzip
import io
import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from fusetune.cli.common import DEFAULT_DB, Db, say
from fusetune.cli.outputs import check_output, warn_of_suffix
from fusetune.cli.planning import ANY_FLAG
from fusetune.cli.results import Axes, DeviceName, EnvironmentName, KernelName, read_filter
from fusetune_core.errors import InputError
from fusetune_core.files import write_atomically

if TYPE_CHECKING:
    from fusetune.store import Filter, Store


class Format(StrEnum):
    table = "table"
    csv = "csv"
    replay = "replay"
    t4 = "t4"


def register(app: typer.Typer) -> None:
    @app.command(context_settings=ANY_FLAG)
    def export(
        context: typer.Context,
        words: Axes = None,
        output: Annotated[
            str, typer.Option("-o", "--output", metavar="FILE", help="Where to write; - prints it.")
        ] = "-",
        form: Annotated[
            Format | None,
            typer.Option(
                "--format",
                case_sensitive=False,
                help="The table for jobs; all trials as CSV (the default for a .csv file); or one problem's, for "
                "`tune replay`: as CSV (replay), or in the T4 format that other tuners read (t4).",
            ),
        ] = None,
        release: Annotated[
            str | None, typer.Option(metavar="NAME", help="A published table: its number, its name, or `latest`.")
        ] = None,
        kernel: KernelName = "",
        device: DeviceName = "",
        environment: EnvironmentName = "",
        db: Db = DEFAULT_DB,
    ) -> None:
        """Write the table of winners that jobs load, or the trials as CSV or T4."""
        form = form or (Format.csv if output.lower().removesuffix(".gz").endswith(".csv") else Format.table)
        path = None if output == "-" else check_output(output, db)

        from fusetune.store import Filter, open_store

        with open_store(db) as store:
            where = read_filter(context, store.catalog(), words, kernel, device, environment)
            if release is not None:
                if where != Filter() or form != Format.table:
                    raise InputError("a release is exported whole, as a table: leave out the filters and --format")
                published = store.releases.get(release)
                content, what = store.releases.content(published), f"release {published.number}"
            elif form == Format.table:
                content, what = _table(store, where)
            else:
                content, what = _trials(store, where, form)
        if path is None:
            sys.stdout.buffer.write(content)
        else:
            packed = form != Format.table and output.lower().endswith(".gz")
            write_atomically(path, gzip.compress(content, mtime=0) if packed else content)
            warn_of_suffix(output, "JSON" if form in (Format.table, Format.t4) else "CSV", gzipped=packed)
            say(f"Wrote {what} to {output}", err=True)


def _table(store: "Store", where: "Filter") -> tuple[bytes, str]:
    from fusetune.select import build_table

    table = build_table(store, where)
    if not table.entries:
        raise InputError("there is nothing to export: no matching problem has a winner yet. `tune run` finds them")
    held = {(entry.device.key, entry.problem.key) for entry in table.entries}
    left = {
        (r.study.device.key, r.study.problem.key): r.stale
        for r in store.catalog().find(where)
        if r.stale and r.decision
    }
    if causes := [cause for key, cause in left.items() if key not in held]:
        say(
            f"warning: {len(causes):,} problems are left out, because their results are stale ({causes[0]}). "
            "`tune run` refreshes them, and --environment exports an older environment",
            err=True,
        )
    return table.dumps().encode(), f"{len(table.entries):,} entries (sha256 {table.sha256})"


def _trials(store: "Store", where: "Filter", form: Format) -> tuple[bytes, str]:
    from fusetune.select import replay_csv, trials_csv
    from fusetune.select.naming import one_study
    from fusetune.select.t4 import t4_json

    if form in (Format.replay, Format.t4):
        row = one_study(store.catalog(), where)
        lines = replay_csv(store, row) if form == Format.replay else [t4_json(store, row)]
        what = f"the configs tried on {row.study.problem}"
    else:
        rows = store.catalog().find(where)
        if not rows:
            raise InputError("there is nothing to export: no measured problem matches")
        lines, what = trials_csv(store, rows), f"{sum(row.trials for row in rows):,} trials"
    content = io.BytesIO()
    content.writelines(line.encode() for line in lines)
    return content.getvalue(), what
