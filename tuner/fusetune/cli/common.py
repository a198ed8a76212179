"""Options and output that every command shares."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fusetune.cli.program import as_typed

DEFAULT_DB = "fusetune.db"

Db = Annotated[
    str, typer.Option("--db", envvar="FUSETUNE_DB", metavar="PATH_OR_URL", help="SQLite file or Postgres URL.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """Text that cannot drive the terminal: names and messages come from other people's nodes."""
    return _CONTROL.sub("\ufffd", str(text))


def say(text: object = "", *, err: bool = False, verbatim: bool = False) -> None:
    """Prints a line, with `tune COMMAND` under the name that was typed unless the line is `verbatim`."""
    line = printable(text if verbatim else as_typed(str(text)))
    print(line, file=sys.stderr if err else sys.stdout, flush=True)


def notice(text: str) -> None:
    """A remark beside the command's output, such as a path, which is printed as it stands."""
    say(text, err=True, verbatim=True)


def print_json(data: object) -> None:
    typer.echo(json.dumps(data, indent=2, allow_nan=False))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    """A column whose name starts with ">" is aligned right. Piped output is never wrapped."""
    table = Table(box=box.SIMPLE_HEAD, title=title and Text(printable(title)), title_justify="left", pad_edge=False)
    for name in columns:
        right = name.startswith(">")
        heading = Text(printable(name.removeprefix(">")))
        table.add_column(heading, justify="right" if right else "left", no_wrap=right, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)
