"""A recording: JSON lines that many processes can append.

A line of format 1 adds calls to one problem's count, and may name their device. One of format 2 says how to repeat a
launch of a library's autotuned kernel, or why it cannot be repeated.
"""

import json
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fusetune_core.axes import PASS, dtype_name
from fusetune_core.errors import FusetuneWarning, InputError
from fusetune_core.jsonstream import MAX_VALUE, json_text
from fusetune_core.types import Device, Problem, canonical

FORMAT = 2
MAX_LAUNCHES = 4  # distinct ones that are kept for a problem
RECORDED = "recorded:"  # how the text begins by which a process finds a library's kernel in a recording
MAX_BYTES = 512 * 2**20
UNTRUSTED = "it came from a server, and names code that only `tune run --trust` may import"
_START = '{"format":'


def shape_line(problem: Problem, count: int, device: Device | None = None) -> str:
    where = "" if device is None else f',"device":{device.key}'
    return f'{_START}1,"count":{count},"problem":{problem.key}{where}}}\n'


def launch_line(problem: Problem, launch: Mapping[str, Any] | str) -> str:
    """Text in place of a launch is the reason why there is none."""
    line = f'{_START}2,"problem":{problem.key},"launch":{_compact(launch)}}}\n'
    if len(line) > MAX_VALUE:
        raise ValueError(f"it takes {len(line):,} characters to describe, and the limit is {MAX_VALUE:,}")
    return line


def untrusted_line(problem: Problem, launch: Mapping[str, Any]) -> str:
    """A launch from elsewhere. To a reader that does not look for it, this is one that cannot be repeated."""
    return f'{_START}2,"problem":{problem.key},"launch":"{UNTRUSTED}","untrusted":{_compact(launch)}}}\n'


def _compact(launch: Mapping[str, Any] | str) -> str:
    """The keys are not sorted: arguments stay in the order of the call."""
    return json.dumps(launch, separators=(",", ":"), allow_nan=False)


@dataclass
class Recording:
    calls: dict[Problem, int] = field(default_factory=dict)  # the most frequent first
    launches: dict[Problem, list[dict[str, Any]]] = field(default_factory=dict)
    reasons: dict[Problem, str] = field(default_factory=dict)  # why a launch cannot be repeated
    by_device: Counter[tuple[Problem, Device | None]] = field(default_factory=Counter)  # the same calls
    untrusted: dict[Problem, list[dict[str, Any]]] = field(default_factory=dict)  # launches that nothing may import

    def unrepeatable(self) -> list[str]:
        pairs = dict.fromkeys((problem.kernel, reason) for problem, reason in self.reasons.items())
        return [f"A launch of {kernel} cannot be repeated: {reason}." for kernel, reason in pairs]

    def _add(self, problem: Problem, launch: dict[str, Any] | str) -> None:
        if isinstance(launch, str):
            self.reasons[problem] = launch
        elif len(held := self.launches.setdefault(problem, [])) < MAX_LAUNCHES:
            held += [launch] * (_identity(launch) not in map(_identity, held))


def _identity(launch: Mapping[str, Any]) -> str:
    """Ranks make the same launch from other folders, and on other data."""
    tensors = [[each.get(name) for name in ("storage", "shape", "strides")] for each in launch["tensors"]]
    return canonical([tensors, [value for value in launch["arguments"].values() if isinstance(value, int)]])


def read_shapes(path: str | os.PathLike[str]) -> dict[Problem, int]:
    """Each problem's number of calls, the most frequent first."""
    return read_recording(path).calls


def read_recording(
    path: str | os.PathLike[str], after_line: Callable[[str, Recording], None] = lambda line, so_far: None
) -> Recording:
    """A line that a killed job left torn only warns. `after_line` is called for each of the others."""
    counts, recording = Counter[Problem](), Recording()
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
        _add(data, counts, recording, f"{path}, line {number}")
        after_line(line, recording)
    else:
        if torn:
            more = f" and {torn - 1} more" if torn > 1 else ""
            message = f"{path}: skipped the torn line {first_torn}{more}, left by a job that was stopped while writing"
            warnings.warn(message, FusetuneWarning, stacklevel=2)
        recording.calls = dict(sorted(counts.items(), key=lambda item: (-item[1], item[0].key)))
        return recording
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


def _add(data: object, counts: Counter[Problem], recording: Recording, where: str) -> None:
    if not isinstance(data, dict) or not isinstance(data.get("format"), int):
        raise InputError(f"{where}: not a recorded shape; FUSETUNE_RECORD writes these")
    if data["format"] > FORMAT:
        raise InputError(
            f"{where} has format {data['format']} and this fusetune reads up to {FORMAT}: upgrade fusetune"
        )
    try:
        if data["format"] == 2:
            problem = Problem.from_json(data["problem"])
            recording._add(problem, data["launch"])
            if "untrusted" in data:
                recording.untrusted.setdefault(problem, []).append(dict(data["untrusted"]))
            counts[problem] += 0  # a killed job may not have counted it
            return
        count = data["count"]
        if isinstance(count, bool) or not 1 <= count < 2**63 or count != int(count):
            raise ValueError(f"count must be a whole number from 1, not {count!r:.50}")
        problem = Problem.from_json(data["problem"])
        problem = replace(problem, pass_=str(PASS.parse(problem.pass_)), dtype=dtype_name(problem.dtype))
        device = None if data.get("device") is None else Device.from_json(data["device"])
        counts[problem] += int(count)
        recording.by_device[problem, device] += int(count)
    except KeyError as error:
        raise InputError(f"{where}: the field {error} is missing") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{where}: {error}") from None
