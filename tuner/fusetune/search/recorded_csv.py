"""Reads a recorded space from CSV: a column a parameter, then `status` and `time_ms`."""

import csv
import re
from collections.abc import Iterator

from fusetune.search.entries import MAX_COLUMNS, MAX_IMPLEMENTATIONS, UNNAMED, scalar
from fusetune_core.errors import InputError, unknown
from fusetune_core.records import STATUSES
from fusetune_core.types import Config

MAX_ROWS = 1_000_000  # blank ones too
MAX_CELLS = 8_000_000


def csv_times(text: str, path: str) -> dict[Config, float | None]:
    times: dict[Config, float | None] = {}
    names: dict[str, list[str]] = {}
    for line, row in _rows(text, path):
        try:
            seconds = _seconds(row.pop("status").lower(), row.pop("time_ms"))
            implementation = row.pop("implementation", "").lower() or UNNAMED
            config = Config.of(implementation, {name: scalar(cell) for name, cell in row.items() if cell})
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
    return times


def _rows(text: str, path: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not blank, with its line number, by lower-case column name."""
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
            raise InputError(
                f"no {needed} column. A recording is CSV with a column a parameter, then status and time_ms, "
                "or a Kernel Tuner cache or T4 file, which starts with {"
            )
    if "" in names or len(set(names)) < len(names):
        raise InputError("each column needs a name of its own")
    return names


def _seconds(status: str, time_ms: str) -> float | None:
    if status != "ok":
        if status != "failed" and status not in STATUSES:
            raise unknown("status", status, ("ok", "failed"))
        return None
    value = scalar(time_ms)
    if isinstance(value, str | bool) or not 1e-12 <= value <= 1e12:
        raise InputError(f"an ok row's time_ms must be a number from 1e-12 to 1e12, not {time_ms!r:.50}")
    return value / 1000
