"""Reads a recorded space: CSV, gzipped or not, with a column a parameter, then `status` and `time_ms`."""

import csv
import functools
import gzip
import math
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fusetune_core.errors import InputError, unknown
from fusetune_core.files import decode
from fusetune_core.listed import Listed
from fusetune_core.records import STATUSES
from fusetune_core.space import Space
from fusetune_core.types import Config, Scalar

MAX_BYTES = 64 * 2**20  # after decompression
MAX_ROWS = 1_000_000  # blank ones too
MAX_CELLS = 8_000_000
MAX_COLUMNS = 64
MAX_IMPLEMENTATIONS = 16
UNNAMED = "recorded"  # the implementation of a file without that column


@dataclass(frozen=True)
class Recording:
    """Seconds for each config, or None where it failed. A combination with no row breaks a constraint."""

    times: Mapping[Config, float | None]

    @functools.cached_property
    def best(self) -> float:
        return min(filter(None, self.times.values()), default=math.inf)

    @functools.cached_property
    def spaces(self) -> dict[str, Space]:
        members: dict[str, list[Config]] = {}
        for config in self.times:
            members.setdefault(config.implementation, []).append(config)
        return {
            name: Listed.of(list(configs[0].params), (tuple(config.params.values()) for config in configs))
            for name, configs in sorted(members.items())
        }


def read_recording(path: str | os.PathLike[str]) -> Recording:
    times: dict[Config, float | None] = {}
    names: dict[str, list[str]] = {}
    for line, row in _rows(path):
        try:
            seconds = _seconds(row.pop("status").lower(), row.pop("time_ms"))
            implementation = row.pop("implementation", "").lower() or UNNAMED
            config = Config.of(implementation, {name: _value(text) for name, text in row.items() if text})
            if list(config.params) != names.setdefault(implementation, list(config.params)):
                odd = ", ".join(sorted(config.params.keys() ^ set(names[implementation])))
                raise InputError(f"{odd} is empty in some rows and not in others")
            if config in times:
                raise InputError("this config has a row already")
            if len(names) > MAX_IMPLEMENTATIONS:
                raise InputError(f"the limit is {MAX_IMPLEMENTATIONS} implementations")
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
        times[config] = seconds
    if not times:
        raise InputError(f"{path} holds no configs")
    return Recording(times)


def _text(path: str | os.PathLike[str]) -> str:
    try:
        with open(path, "rb") as file:
            raw = (gzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file).read(MAX_BYTES + 1)  # noqa: SIM115
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is a truncated or damaged gzip file") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB, uncompressed")
    return decode(raw, str(path))


def _rows(path: str | os.PathLike[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not blank, with its line number, by lower-case column name."""
    text = _text(path)
    # csv.Sniffer gives up on rows of unequal length, and from the header alone takes the comma of `tile (m,n)`.
    first = re.search(r"\S[^\r\n]{0,65536}", text)
    delimiter = max(",;\t", key=(first[0] if first else "").count)
    rows = max(text.count("\n"), text.count("\r"))
    if rows > MAX_ROWS + 1 or rows + text.count(delimiter) > MAX_CELLS:
        raise InputError(f"{path} is larger than the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} cells")
    lines = (line[1] + "\n" for line in re.finditer(r"(?=.)([^\r\n]*)(?:\r\n?|\n)?", text, re.DOTALL))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    header: list[str] = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not header:
                header = _header([cell.lower() for cell in cells])
            elif len(cells) > len(header):
                raise InputError(f"the row has {len(cells)} cells, and the header {len(header)}")
            elif cells:
                yield reader.line_num, dict(zip(header, cells + [""] * (len(header) - len(cells)), strict=True))
    except (csv.Error, InputError) as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None


def _header(names: list[str]) -> list[str]:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{len(names):,} columns are more than the limit of {MAX_COLUMNS}")
    for needed in ("status", "time_ms"):
        if needed not in names:
            raise InputError(f"no {needed} column. A recording has a column a parameter, then status and time_ms")
    if "" in names or len(set(names)) < len(names):
        raise InputError("each column needs a name of its own")
    return names


def _seconds(status: str, time_ms: str) -> float | None:
    if status != "ok":
        if status != "failed" and status not in STATUSES:
            raise unknown("status", status, ("ok", "failed"))
        return None
    value = _value(time_ms)
    if isinstance(value, str | bool) or not 1e-12 <= value <= 1e12:
        raise InputError(f"an ok row's time_ms must be a number from 1e-12 to 1e12, not {time_ms!r:.50}")
    return value / 1000


@functools.lru_cache(4096)
def _value(text: str) -> Scalar:
    """A boolean, a number, or else lower-case text."""
    text = text.lower()
    if text in ("true", "false"):
        return text == "true"
    try:
        number = float(text)
    except ValueError:
        return text
    return text if not abs(number) <= 2**53 else int(number) if number.is_integer() else number
