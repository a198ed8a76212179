"""Reads a table in memory that its entries bound, and quickly if it is laid out as fusetune writes it."""

import hashlib
import io
import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from fusetune_core.errors import TableError
from fusetune_core.jsonstream import MAX_VALUE, JsonStream, TooLong, json_text
from fusetune_core.table import FORMAT, Ban, Entry, Table, measured
from fusetune_core.types import Config, Device, Environment, Problem

_MAX_FIELDS = 64
_FIGURE = r"(null|\d[-+.e\d]*)"
_LINE = re.compile(
    r'\{"config":(\{[^}]*\}\}),"device":(\{[^}]*\}),"environment":(\{[^}]*\}),"pinned":(true|false),'
    r'"problem":((\{[^}]*\},"pass":"\w+","sizes":\{)([^}]*)\}\}),'
    rf'"repeatable":(true|false),"speedup":{_FIGURE},"time_us":{_FIGURE}\}}'
)


def read_table(file: io.BufferedReader, name: str) -> Table:
    stream = JsonStream(json_text(file))
    try:
        return _Reader(stream, name).table()
    except TableError:
        raise
    except json.JSONDecodeError as error:
        line = stream.lines_before + error.lineno
        raise TableError(f"{name} is truncated or is not JSON (line {line}: {error.msg})") from None
    except TooLong:
        raise TableError(f"{name} is not a fusetune table: an entry is at most {MAX_VALUE:,} characters") from None
    except RecursionError:
        raise TableError(f"{name} is not a fusetune table: it is nested too deeply") from None
    except KeyError as error:
        raise TableError(f"{name} is damaged: the field {error} is missing") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise TableError(f"{name} is damaged: {error}") from None


class _Reader:
    """Entries share their devices, environments, configs and options, so each distinct text is parsed once."""

    def __init__(self, stream: JsonStream, name: str) -> None:
        self._stream, self._name = stream, name
        self._config, self._device, self._environment = (_once(kind) for kind in (Config, Device, Environment))
        self._family = cache(lambda text: Problem.from_json(json.loads(text + "}}")))
        self._size = cache(lambda text: Problem.of("", "", "", json.loads(f"{{{text}}}")).sizes[0])
        self._written_hash: str | None = None  # known if every entry was a line of ours, in its place

    def table(self) -> Table:
        fields = self._fields()
        self._require_format(fields.get("format"))
        table = Table((), fields["bans"])
        if self._written_hash is not None and self._written_hash == fields.get("sha256"):
            table.entries, table.sha256 = tuple(fields["entries"]), self._written_hash
            return table
        table = Table(fields["entries"], table.bans)
        if table.sha256 != fields.get("sha256"):
            raise TableError(
                f"{self._name} does not match its own hash, so it was edited or damaged. "
                "Export it again; `tune pin` changes a choice"
            )
        return table

    def _fields(self) -> dict[str, Any]:
        stream, fields = self._stream, dict[str, Any]()
        if stream.peek() != "{":
            if stream.peek() in ("[", ""):
                stream.value()
            return fields
        for count, key in enumerate(stream.keys()):
            if count == _MAX_FIELDS:
                raise ValueError(f"it has more than {_MAX_FIELDS} fields")
            if key == "entries":
                fields[key] = self._entries(Table((), fields.get("bans", ())).opening)
            elif key == "bans":
                fields[key], self._written_hash = {Ban.from_json(self._object()) for _ in stream.items()}, None
            else:
                fields[key] = stream.value()
            if key == "format":
                self._require_format(fields[key])
        stream.expect("")
        return fields

    def _require_format(self, number: object) -> None:
        if not isinstance(number, int) or number < 1:
            raise TableError(f"{self._name} is not a fusetune table: it has no format number. `tune export` writes one")
        if number > FORMAT:
            raise TableError(
                f"{self._name} has format {number} and this fusetune reads up to {FORMAT}: upgrade fusetune"
            )

    def _object(self) -> dict[str, Any]:
        if not isinstance(found := self._stream.value(), dict):
            raise ValueError(f"each entry and ban must be an object, not {found!r:.50}")
        return found

    def _entries(self, opening: str) -> list[Entry]:
        entries, digest, separator = [], hashlib.sha256(opening.encode()), "\n"
        as_written, before = True, ("", "")
        for _ in self._stream.items():
            if line := self._stream.match(_LINE):
                entries.append(self._entry(line))
                digest.update((separator + line[0]).encode())
                place = line[2], line[5]
                as_written, before, separator = as_written and before < place, place, ",\n"
            else:
                entries.append(Entry.from_json(self._object()))
                as_written = False
        digest.update(b"\n]")
        self._written_hash = digest.hexdigest() if as_written else None
        return entries

    def _entry(self, line: re.Match[str]) -> Entry:
        config, device, environment, pinned, _, family, sizes, repeatable, speedup, time_us = line.groups()
        try:
            like, pairs = self._family(family), tuple(sorted(map(self._size, sizes.split(","))))
            return Entry(
                Problem(like.kernel, like.pass_, like.dtype, pairs, like.options),
                self._device(device),
                self._environment(environment),
                self._config(config),
                repeatable == "true",
                _figure(time_us),
                _figure(speedup),
                pinned == "true",
            )
        except (json.JSONDecodeError, IndexError):  # no sizes, or a name with a comma in it
            return Entry.from_json(json.loads(line[0]))


def _once(kind: Any) -> Callable[[str], Any]:
    return cache(lambda text: kind.from_json(json.loads(text)))


def _figure(text: str) -> float | None:
    return None if text == "null" else measured(int(text) if text.isdigit() else float(text))
