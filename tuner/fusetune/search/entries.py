"""Turns the entries of another tuner's file into configs and times, spelled as a CSV's would be."""

import functools
import json
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from fusetune_core.errors import InputError
from fusetune_core.types import Config, Scalar

MAX_COLUMNS = 64
MAX_IMPLEMENTATIONS = 16
UNNAMED = "recorded"  # the implementation of a file that names none

Outcome = Literal["ok", "failed", "wrong", "forbidden"]


class Entry(NamedTuple):
    """What a file says of one config. `place` locates it in a message."""

    place: str
    params: Mapping[str, Any]
    outcome: Outcome
    seconds: float | None = None  # None for an `ok` entry too, if it holds no usable time


@functools.lru_cache(4096)
def scalar(text: str) -> Scalar:
    """A boolean, a number, or else lower-case text."""
    text = text.lower()
    if text in ("true", "false"):
        return text == "true"
    try:
        number = float(text)
    except ValueError:
        return text
    return text if not abs(number) <= 2**53 else int(number) if number.is_integer() else number


def seconds_in(value: object, per_second: float) -> float | None:
    """A time, or the mean of a list of them. None for text, NaN, zero or a placeholder such as 1e20."""
    total, items = 0.0, value if isinstance(value, list) else [value]
    for item in items:
        number = scalar(item) if isinstance(item, str) else item
        if isinstance(number, bool) or not isinstance(number, int | float) or not 0 <= number < 1e18:
            return None
        total += number
    seconds = total / max(len(items), 1) / per_second
    return seconds if 1e-15 <= seconds <= 1e9 else None


def merged(entries: Sequence[Entry]) -> dict[Config, float | None]:
    """A repeated config takes the median of its times, and fails if it has none or was ever wrong."""
    found: dict[Config, list[float]] = {}
    wrong = set()
    for config, entry in zip(_configs(entries), entries, strict=True):
        times = found.setdefault(config, [])
        if entry.seconds:
            times.append(entry.seconds)
        if entry.outcome == "wrong":
            wrong.add(config)
    return {config: statistics.median(t) if t and config not in wrong else None for config, t in found.items()}


def _configs(entries: Sequence[Entry]) -> Iterable[Config]:
    names = _spellings(name for entry in entries for name in entry.params)
    texts: dict[str, set[str]] = {name: set() for name in names}
    for entry in entries:
        if len(entry.params) > MAX_COLUMNS:
            raise InputError(f"{entry.place}: {len(entry.params):,} parameters exceed the limit of {MAX_COLUMNS}")
        for name, value in entry.params.items():
            texts[name].add(_text(value))
    values = {name: _values(column) for name, column in texts.items()}
    # Other tuners may have an ordinary parameter of this name.
    chooser = next((name for name in names if names[name] == "implementation"), None)
    if chooser and (len(texts[chooser]) > MAX_IMPLEMENTATIONS or {*map(type, values[chooser].values())} != {str}):
        chooser = None

    expected: dict[str, set[str]] = {}
    for entry in entries:
        params = {names[name]: values[name][_text(value)] for name, value in entry.params.items()}
        implementation = str(params.pop("implementation", UNNAMED)) if chooser else UNNAMED
        if not implementation.isprintable():
            raise InputError(f"{entry.place}: the implementation {implementation!r:.50} has an unprintable character")
        if odd := params.keys() ^ expected.setdefault(implementation, set(params)):
            raise InputError(f"{entry.place}: {', '.join(sorted(odd)):.200} is in some configs and not in others")
        yield Config.of(implementation, params)


def _text(value: object) -> str:
    """A list or an object is one value, like a name."""
    return str(value) if isinstance(value, Scalar) else json.dumps(value, sort_keys=True)


def _spellings(given: Iterable[str]) -> dict[str, str]:
    """Each text in lower case, unless only its case tells it from another."""
    texts = set(given)
    counts = Counter(text.lower() for text in texts)
    return {text: text.lower() if counts[text.lower()] == 1 else text for text in texts}


def _values(texts: Iterable[str]) -> dict[str, Scalar]:
    return {text: kept if isinstance(scalar(text), str) else scalar(text) for text, kept in _spellings(texts).items()}
