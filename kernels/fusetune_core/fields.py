"""Lets a record be defined once, as a dataclass. Its JSON comes from its fields, and so do a batch's checks."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any

MAX_TEXT = 8000  # characters in a `str` field that states no limit


class Limits:
    """What a field may hold when it arrives in a batch: `choices`, or the keywords of pydantic's `Field`."""

    def __init__(self, **limits: Any) -> None:
        self.limits = limits


Id = Annotated[str, Limits(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
Name = Annotated[str, Limits(min_length=1, max_length=200, pattern=r"^[^\x00]*$")]
Timestamp = Annotated[float, Limits(ge=0, le=1e11, description="seconds since 1970")]
Rate = Annotated[float, Limits(ge=0, le=1e30)]
Seconds = Annotated[float, Limits(ge=1e-12, le=1e6)]


class Record:
    """A dataclass whose JSON is an object with a key for each field."""

    def to_json(self: Any) -> dict[str, Any]:
        return {field.name: _plain(getattr(self, field.name)) for field in fields(self)}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, (float, str, int)):
        return value
    if hasattr(value, "to_json"):
        return value.to_json()
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return [each if type(each) is float else _plain(each) for each in value]
