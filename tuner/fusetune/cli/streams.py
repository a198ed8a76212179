"""Printing and arguments in a locale that is not UTF-8."""

import codecs
import io
import os
import sys

_ASCII = {"µ": "u", "×": "x", "−": "-", "–": "-", "—": "-", "·": ".", "…": "...", "±": "+/-", "→": "->", "\ufffd": "?"}


def _nearest(error: UnicodeError) -> tuple[str | bytes, int]:
    assert isinstance(error, UnicodeEncodeError)
    char = error.object[error.start]
    if "\udc80" <= char <= "\udcff":  # a byte of a file's name
        return os.fsencode(char), error.start + 1
    return _ASCII.get(char) or ascii(char)[1:-1], error.start + 1


def print_in_any_locale() -> None:
    """What a stream's encoding lacks is printed as its nearest ASCII, such as `us` for `µs`, or else as an escape."""
    codecs.register_error("fusetune.nearest", _nearest)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="fusetune.nearest")


def as_text(argument: str) -> str:
    """An argument that is stored or compared as text. Bytes that the locale could not decode are read as UTF-8."""
    return argument.encode(errors="surrogateescape").decode(errors="replace")
