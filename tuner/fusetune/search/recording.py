"""A recorded space, read from CSV, a Kernel Tuner cache or T4 results, gzipped or not."""

import functools
import gzip
import json
import math
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusetune.search.recorded_csv import csv_times
from fusetune.search.recorded_json import json_times
from fusetune_core.errors import InputError
from fusetune_core.files import decode
from fusetune_core.listed import Listed
from fusetune_core.space import Space
from fusetune_core.types import Config

MAX_BYTES = 64 * 2**20  # of CSV, after decompression
MAX_JSON_BYTES = 2**30
_JSON_START = re.compile(r'\s*(\{|\[\s*[\[\]{"])')


@dataclass(frozen=True)
class Recording:
    """Seconds for each config, or None where it failed. A combination with no row breaks a constraint."""

    times: Mapping[Config, float | None]
    warnings: Sequence[str] = ()  # about the file that it was read from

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
    """The content decides the format, whatever the file's name."""
    text, is_json = _text(path)
    return Recording(*json_times(text, str(path))) if is_json else Recording(csv_times(text, str(path)))


def _text(path: str | os.PathLike[str]) -> tuple[str, bool]:
    """The file's text, and whether it is JSON."""
    try:
        with open(path, "rb") as file:
            stream = gzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file  # noqa: SIM115
            raw = stream.read(4096)
            is_json = bool(_JSON_START.match(raw.decode(json.detect_encoding(raw), "ignore")))
            limit = MAX_JSON_BYTES if is_json else MAX_BYTES
            pieces, size = [raw], os.fstat(file.fileno()).st_size
            total = len(raw)
            while max(size, total) <= limit and (piece := stream.read(2**22)):
                pieces.append(piece)
                total += len(piece)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is a truncated or damaged gzip file") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if max(size, total) > limit:
        form = "JSON" if is_json else "CSV"
        raise InputError(f"{path} is larger than the limit of {limit >> 20:,} MiB for {form}, uncompressed")
    raw = b"".join(pieces)
    pieces.clear()
    return decode(raw, str(path)), is_json
