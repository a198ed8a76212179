"""Reads T4, the Open Autotuning Results Schema."""

from collections.abc import Iterator, Mapping
from typing import Any

from fusetune.search.entries import Entry, Outcome, seconds_in
from fusetune_core.errors import InputError, unknown

_OUTCOMES: dict[str, Outcome] = {
    "correct": "ok",
    "compile": "failed",
    "runtime": "failed",
    "timeout": "failed",
    "correctness": "wrong",
    "constraints": "forbidden",
}
_PER_SECOND = {
    spelling: count
    for count, spellings in {
        1.0: "s sec second seconds",
        1e3: "ms msec millisecond milliseconds milisecond miliseconds",  # published files have the last
        1e6: "us \u00b5s \u03bcs usec microsecond microseconds",
        1e9: "ns nsec nanosecond nanoseconds",
    }.items()
    for spelling in spellings.split()
}
_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "text"}


def t4_entries(document: Mapping[str, Any]) -> Iterator[Entry]:
    """The schema fixes no unit. Its writers give one in `metadata.timeunit`, or mean milliseconds."""
    unit = _field(_field(document, "metadata", dict), "timeunit", str).strip() or "ms"
    _per_second(unit)
    for index, result in enumerate(_field(document, "results", list)):
        place = f"results[{index}]"
        try:
            if not isinstance(result, dict) or result.get("configuration") is None:
                raise InputError("a T4 result is an object with a configuration")
            outcome = _outcome(result)
            seconds = _seconds(result, unit) if outcome == "ok" else None
            yield Entry(place, _field(result, "configuration", dict), outcome, seconds)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None


def _outcome(result: Mapping[str, Any]) -> Outcome:
    invalidity = _word(_field(result, "invalidity", str)) or "correct"
    if invalidity not in _OUTCOMES:
        raise unknown("invalidity", invalidity, _OUTCOMES)
    return "wrong" if invalidity == "correct" and result.get("correctness") in (0, "0") else _OUTCOMES[invalidity]


def _seconds(result: Mapping[str, Any], unit: str) -> float | None:
    """The measurement named `time`, else an objective that is measured in time, else the mean of the runtimes."""
    measurements = _field(result, "measurements", list)
    if not all(isinstance(each, dict) for each in measurements):
        raise InputError("each measurement must be an object")
    by_name = {_word(each.get("name")): each for each in measurements}
    objectives = (by_name.get(_word(name), {}) for name in _field(result, "objectives", list))
    time = by_name.get("time") or next((each for each in objectives if _word(each.get("unit")) in _PER_SECOND), None)
    if time:
        return seconds_in(time.get("value"), _per_second(_field(time, "unit", str).strip() or unit))
    return seconds_in(_field(_field(result, "times", dict), "runtimes", list), _per_second(unit))


def _per_second(unit: str) -> float:
    if _word(unit) not in _PER_SECOND:
        raise unknown("unit of time", unit, ("seconds", "milliseconds", "microseconds", "nanoseconds"))
    return _PER_SECOND[_word(unit)]


def _word(value: object) -> str:
    return value.strip().lower() if isinstance(value, str) else ""


def _field(data: Mapping[str, Any], name: str, kind: type) -> Any:
    """Empty if it is absent or null."""
    value = data.get(name)
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{name} must be {_KINDS[kind]}, not {value!r:.50}")
    return kind() if value is None else value
