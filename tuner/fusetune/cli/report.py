"""`tune report`"""

from pathlib import Path
from typing import Annotated

import typer

from fusetune.cli.common import DEFAULT_DB, Db, say
from fusetune.cli.outputs import check_output, warn_of_suffix
from fusetune_core.errors import InputError
from fusetune_core.files import write_atomically


def register(app: typer.Typer) -> None:
    app.command()(report)


def report(
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("report.html"),
    kernel: Annotated[str, typer.Option(help="Only this kernel.")] = "",
    device: Annotated[str, typer.Option(help="Only devices whose name contains this.")] = "",
    db: Db = DEFAULT_DB,
) -> None:
    """Write the dashboard's findings as one HTML file, which opens with no server and no network."""
    path = check_output(str(output), db)

    from fusetune.store import open_store

    try:
        from fusetune_server.pages.report import build
    except ModuleNotFoundError as error:
        raise InputError(f"a report needs Plotly and Jinja ({error}): pip install plotly jinja2") from None

    with open_store(db) as store:
        html = build(store, kernel=kernel, device=device)
    write_atomically(path, html.encode(errors="replace"))
    warn_of_suffix(str(output), "HTML")
    say(f"Wrote {output}", err=True)
