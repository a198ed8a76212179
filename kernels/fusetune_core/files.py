"""Reads text files in any common encoding, and writes files atomically."""

import codecs
import contextlib
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from fusetune_core.errors import InputError

SQLITE_SIDECARS = ("-wal", "-shm", "-journal")
# How a database, a write-ahead log of either byte order, and a journal begin.
_SQLITE_STARTS = (b"SQLite format 3\0", b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83", b"\xd9\xd5\x05\xf9\x20\xa1\x63\xd7")


def read_text(path: str | os.PathLike[str], max_bytes: int) -> str:
    """A text file with any byte-order mark dropped and every line ending made a newline."""
    try:
        with open(path, "rb") as file:
            raw = None if os.fstat(file.fileno()).st_size > max_bytes else file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if raw is None or len(raw) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes:,} bytes")
    return decode(raw, str(path)).replace("\r\n", "\n").replace("\r", "\n")


def _as_windows_1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("fusetune.cp1252", _as_windows_1252)


def decode(raw: bytes, name: str) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32. A byte that is not valid there is read as Windows-1252, which Excel writes."""
    text = raw.decode(json.detect_encoding(raw), "fusetune.cp1252")
    if "\0" in text:
        raise InputError(f"{name} is not a text file: save it as UTF-8")
    return text


def is_database(path: str | os.PathLike[str]) -> bool:
    """Whether the path is an SQLite file, or the name of the log, index or journal beside one."""
    real = os.path.realpath(path)
    names = (real, os.path.abspath(path))
    owners = [name.removesuffix(end) for name in names for end in SQLITE_SIDECARS if name.endswith(end)]
    return any(map(_is_sqlite, (real, *owners)))


def _is_sqlite(path: str) -> bool:
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if start := file.read(16):
                return start.startswith(_SQLITE_STARTS)
            # A database is an empty file until its first commit.
            beside = any(os.path.exists(path + end) for end in SQLITE_SIDECARS)
            return beside or path.lower().endswith((".db", ".sqlite", ".sqlite3"))
    return False


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Readers see the old file or the new one, whatever happens in between. Links and permissions are kept."""
    if is_database(path):
        raise InputError(f"cannot write {path}: it is a database or part of one")
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device must not be replaced
            Path(path).write_bytes(content)
        else:
            _replace(Path(os.path.realpath(path)), content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _replace(target: Path, content: bytes) -> None:
    draft = target.with_name(f".fusetune-{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
