"""The checks that every output flag gets before its command does any work."""

import os
from collections.abc import Iterable
from pathlib import Path

from fusetune.cli.common import say
from fusetune_core.errors import InputError
from fusetune_core.files import SQLITE_SIDECARS, is_database

_SUFFIXES = {
    "JSON": ".json",
    "CSV": ".csv",
    "HTML": ".html .htm",
    "other": ".yaml .yml .toml .ini .xml .jsonl .ndjson .tsv .xlsx .xls .ods .parquet .pdf .doc .docx .pptx .md .tex "
    ".png .jpg .jpeg .svg .zip .tar .tgz .gz .bz2 .xz .zst .db .sqlite .sqlite3 .pkl .pickle .pt .npy .npz .py .ipynb",
}


def check_output(output: str, db: str, inputs: Iterable[str | Path] = ()) -> str:
    """Returns the path to write. It is no database, none of the command's `inputs`, and in a folder that takes it."""
    if not output.strip():
        raise InputError("-o needs a file's name")
    path = os.path.expanduser(output)
    own = os.path.realpath(os.path.expanduser(db.removeprefix("sqlite:///")))
    if _same(path, own):
        raise InputError(f"{output} is a database, and would be overwritten: it is the database itself that --db names")
    if any(_same(path, own + ending) for ending in SQLITE_SIDECARS) or is_database(path):
        raise InputError(f"{output} is a database or part of one, and would be overwritten: give -o another name")
    for source in inputs:
        if _same(path, os.path.expanduser(source)):
            raise InputError(
                f"{output} is this command's input {source}, and would be overwritten: give -o another name"
            )
    if fault := _unwritable(path):
        raise InputError(f"cannot write {output}: {fault}")
    return path


def warn_of_suffix(output: str, form: str, *, gzipped: bool = False) -> None:
    """Warns if the name promises another format than `form`, which is JSON, CSV or HTML."""
    suffix = Path(output.lower().removesuffix(".gz" if gzipped else "")).suffix
    if any(suffix in suffixes.split() for name, suffixes in _SUFFIXES.items() if name != form):
        say(f"warning: {output} is written as {form}, although its name says {suffix}", err=True)


def _same(one: str, other: str) -> bool:
    """Neither needs to exist yet."""
    try:
        return os.path.samefile(one, other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)


def _unwritable(path: str) -> str | None:
    folder = os.path.dirname(os.path.realpath(path))
    if os.path.isdir(path):
        return "it is a folder"
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device
        return None if os.access(path, os.W_OK) else "permission denied"
    if not os.path.isdir(folder):
        return "there is no such folder"
    if os.path.exists(path) and not os.access(path, os.R_OK):
        return "permission denied to read it, so it may be a database"
    return None if os.access(folder, os.W_OK) else "permission denied"
