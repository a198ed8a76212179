"""Recorded shapes: JSON lines that each add calls to one problem's count, so that many processes can append."""

import json
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from fusetune_core.axes import PASS, dtype_name
from fusetune_core.errors import FusetuneWarning, InputError
from fusetune_core.jsonstream import MAX_VALUE, json_text
from fusetune_core.types import Problem

FORMAT = 1
MAX_BYTES = 512 * 2**20
_START = '{"format":'


def shape_line(problem: Problem, count: int) -> str:
    return f'{_START}{FORMAT},"count":{count},"problem":{problem.key}}}\n'


def read_shapes(path: str | os.PathLike[str]) -> dict[Problem, int]:
    """Each problem's number of calls, the most frequent first. A line that a killed job left torn only warns."""
    counts: Counter[Problem] = Counter()
    torn, first_torn, foreign = 0, 0, 0
    for number, line in _lines(path):
        if foreign:  # only the last line may be torn in any way
            break
        try:
            data = json.loads(line)
        except (ValueError, RecursionError):
            if not (_START.startswith(line[: len(_START)]) and line.count("{") > line.count("}")):
                foreign = number
                if not counts:
                    break
            torn, first_torn = torn + 1, first_torn or number
            continue
        problem, count = _parse(data, f"{path}, line {number}")
        counts[problem] += count
    else:
        if torn:
            more = f" and {torn - 1} more" if torn > 1 else ""
            message = f"{path}: skipped the torn line {first_torn}{more}, left by a job that was stopped while writing"
            warnings.warn(message, FusetuneWarning, stacklevel=2)
        return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0].key)))
    raise InputError(f"{path}, line {foreign}: not a recorded shape; FUSETUNE_RECORD writes these")


def _lines(path: str | os.PathLike[str]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. The file is never held whole."""
    too_large = InputError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes")
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                raise too_large
            text, number, size = json_text(file), 1, 0
            while block := text.read(MAX_VALUE) + text.readline(MAX_VALUE + 1):
                if (size := size + len(block)) > MAX_BYTES:
                    raise too_large
                for at, line in enumerate(() if block.isspace() else block.split("\n"), number):
                    if len(line) > MAX_VALUE:
                        raise InputError(f"{path}, line {at}: a recorded line is at most {MAX_VALUE:,} characters")
                    if line := line.strip("\ufeff \t"):
                        yield at, line
                number += block.count("\n")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _parse(data: object, where: str) -> tuple[Problem, int]:
    if not isinstance(data, dict) or not isinstance(data.get("format"), int):
        raise InputError(f"{where}: not a recorded shape; FUSETUNE_RECORD writes these")
    if data["format"] > FORMAT:
        raise InputError(
            f"{where} has format {data['format']} and this fusetune reads up to {FORMAT}: upgrade fusetune"
        )
    try:
        count = data["count"]
        if isinstance(count, bool) or not 1 <= count < 2**63 or count != int(count):
            raise ValueError(f"count must be a whole number from 1, not {count!r:.50}")
        problem = Problem.from_json(data["problem"])
        return replace(problem, pass_=str(PASS.parse(problem.pass_)), dtype=dtype_name(problem.dtype)), int(count)
    except KeyError as error:
        raise InputError(f"{where}: the field {error} is missing") from None
    except (TypeError, ValueError) as error:
        raise InputError(f"{where}: {error}") from None
