"""A recording as a job hands it to a server, and its JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, create_model

from fusetune.store import wire
from fusetune_core.errors import InputError
from fusetune_core.jsonstream import MAX_VALUE
from fusetune_core.shapes import MAX_LAUNCHES, untrusted_line
from fusetune_core.types import Device, Problem

FORMAT = 1
MAX_BYTES = wire.MAX_BYTES
MAX_PROBLEMS = 50_000  # one that was called on two devices counts twice
MAX_DEVICES = 64
MAX_COUNT = 2**63 - 1
MAX_NAME = 200
MAX_REASON = 1000

Launches = Mapping[Problem, Sequence[Mapping[str, Any]]]


class Called(NamedTuple):
    """One problem's calls on one device. An older recording names no device."""

    problem: Problem
    device: Device | None
    calls: int
    work: tuple[int, int] | None = None  # a call's bytes and FLOPs, if the kernel was at hand to say
    unrepeatable: str = ""  # why no launch of a library's kernel could be recorded


@dataclass(frozen=True)
class Pushed:
    """`marks` are hashes of ever more of the file's first lines. By them a file is known again after it has grown."""

    name: str
    called: Sequence[Called]
    marks: Sequence[str] = ()
    launches: Launches = field(default_factory=dict)


class Receipt(NamedTuple):
    """`new_calls` leaves out those that the server had, and `dropped` counts the old recordings that made room."""

    id: str
    problems: int
    calls: int
    new_calls: int
    dropped: int = 0


_STRICT = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
_Whole = Annotated[int, Field(ge=0, le=MAX_COUNT)]
_Text = Annotated[str, Field(max_length=200, pattern=r"^[^\x00]*$")]
_Device: Any = create_model("Device", __config__=_STRICT, kind=_Text, name=_Text, arch=_Text, units=_Whole)


class _Called(BaseModel):
    model_config = _STRICT
    problem: wire.ProblemModel
    device: _Whole | None  # a place in `devices`
    calls: Annotated[int, Field(ge=1, le=MAX_COUNT)]
    work: tuple[_Whole, _Whole] | None = None
    unrepeatable: Annotated[str, Field(max_length=MAX_REASON)] = ""
    launches: Annotated[list[dict[str, JsonValue]], Field(max_length=MAX_LAUNCHES)] = []


class _Pushed(BaseModel):
    model_config = _STRICT
    format: Literal[1]
    name: Annotated[str, Field(max_length=MAX_NAME, pattern=r"\S")]
    marks: Annotated[list[Annotated[str, Field(pattern="^[0-9a-f]{16}$")]], Field(max_length=500)] = []
    devices: Annotated[list[_Device], Field(max_length=MAX_DEVICES)] = []
    called: Annotated[list[_Called], Field(min_length=1, max_length=MAX_PROBLEMS, fail_fast=True)]

    def build(self) -> Pushed:
        devices = [Device(**vars(each)) for each in self.devices]
        called, launches = {}, {}
        for each in self.called:
            if each.device is not None and each.device >= len(devices):
                raise ValueError(f"it lists no device {each.device}")
            place = problem, _ = each.problem.build(), None if each.device is None else devices[each.device]
            if place in called:
                raise ValueError(f"it lists {problem!s:.200} twice")
            called[place] = Called(*place, each.calls, each.work, each.unrepeatable)
            if any(len(untrusted_line(problem, launch)) > MAX_VALUE for launch in each.launches):
                raise ValueError(f"a launch is longer than the limit of {MAX_VALUE:,} characters")
            if each.launches:
                launches[problem] = each.launches
        return Pushed(self.name.strip(), list(called.values()), self.marks, launches)


def load_pushed(raw: bytes) -> Pushed:
    try:
        return _Pushed.model_validate_json(raw).build()
    except ValidationError as error:
        fault = error.errors(include_url=False)[0]
        why = ": ".join(filter(None, (".".join(map(str, fault["loc"]))[:200], fault["msg"])))
    except ValueError as error:
        why = str(error)
    raise InputError(f"the recording is not valid: {why}")


def dump_pushed(pushed: Pushed) -> bytes:
    devices = list(dict.fromkeys(each.device for each in pushed.called if each.device))
    places, launches = {device: at for at, device in enumerate(devices)}, dict(pushed.launches)
    called = []
    for each in pushed.called:
        details = {"work": each.work, "unrepeatable": each.unrepeatable, "launches": launches.pop(each.problem, None)}
        head = {"problem": each.problem.to_json(), "device": each.device and places[each.device], "calls": each.calls}
        called.append(head | {name: value for name, value in details.items() if value})
    data = {"format": FORMAT, "name": pushed.name, "marks": pushed.marks}
    data |= {"devices": [device.to_json() for device in devices], "called": called}
    raw = json.dumps(data, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")
    if len(raw) > MAX_BYTES:
        raise InputError(
            f"the problems and launches of {pushed.name} take {len(raw):,} bytes, and a server's limit is "
            f"{MAX_BYTES >> 20} MiB. Record fewer steps"
        )
    return raw
