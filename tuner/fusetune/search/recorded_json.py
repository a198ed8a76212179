"""Reads a recorded space from another tuner's JSON, within limits, and says what is doubtful in it."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

from fusetune.search.entries import merged
from fusetune.search.kernel_tuner_cache import cache_entries, closings
from fusetune.search.t4_results import t4_entries
from fusetune_core.errors import InputError
from fusetune_core.types import Config

MAX_ENTRIES = 1_000_000
MAX_VALUES = 50_000_000
MAX_CONTAINERS = 10_000_000
MAX_DEPTH = 32


def json_times(text: str, path: str) -> tuple[dict[Config, float | None], tuple[str, ...]]:
    """Each config's seconds, and warnings."""
    try:
        times, warnings = _times(text)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return times, tuple(f"{path}: {warning}" for warning in warnings)


def _times(text: str) -> tuple[dict[Config, float | None], list[str]]:
    document, cut = _parse(text)
    warnings = ["its last line is half written, and is left out"] if cut else []
    if not isinstance(document, dict) or not {"cache", "results"} & document.keys():
        raise InputError('this JSON is neither a Kernel Tuner cache, which has "cache", nor T4, which has "results"')
    is_cache = "cache" in document
    held = document["cache" if is_cache else "results"]
    if isinstance(held, dict | list) and len(held) > MAX_ENTRIES:
        raise InputError(f"{len(held):,} entries exceed the limit of {MAX_ENTRIES:,}")
    entries = [each for each in (cache_entries if is_cache else t4_entries)(document) if each.outcome != "forbidden"]
    if not entries:
        raise InputError("it holds no configs" + " that meet its constraints" * bool(held))

    aims = _other_objectives([document.get("objective")] if is_cache else [each.get("objectives") for each in held])
    untimed = [entry.place for entry in entries if entry.outcome == "ok" and not entry.seconds]
    if untimed and not any(entry.seconds for entry in entries):
        cause = f"It was tuned for {aims}" if aims else f"{untimed[0]} is the first without one"
        raise InputError(f"no config has a positive time, and only times can be replayed. {cause}")
    if untimed:
        warnings.append(f"entries with no usable time count as failed: {len(untimed):,}, first {untimed[0]}")
    if aims:
        warnings.append(f"it was tuned for {aims}, but is replayed by time")
    return merged(entries), warnings


def _other_objectives(given: Iterable[Any]) -> str:
    """Each of `given` is a name or a list of names."""
    names = (name for each in given for name in (each if isinstance(each, list) else [each]))
    return ", ".join(sorted({name for name in names if isinstance(name, str) and name.lower() != "time"}))[:200]


def _parse(text: str) -> tuple[Any, bool]:
    """The document, and whether a half-written line was dropped from it."""
    if text.count(",") > MAX_VALUES or text.count("{") + text.count("[") > MAX_CONTAINERS:
        raise InputError(f"it exceeds the limit of {MAX_VALUES:,} values or {MAX_CONTAINERS:,} lists and objects")
    too_deep = InputError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
    try:
        document, cut = _load(text.rstrip())
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        fault = "the file ends too soon" if error.pos >= len(error.doc) else error.msg.removesuffix(" at")
        raise InputError(f"not valid JSON at line {error.lineno}, column {error.colno}: {fault}") from None
    except ValueError:
        raise InputError("it holds a number with too many digits") from None
    level = [document]
    for _ in range(MAX_DEPTH):
        level = [
            v for each in level for v in (each.values() if type(each) is dict else each) if type(v) in (dict, list)
        ]
    if level:
        raise too_deep
    return document, cut


def _load(text: str) -> tuple[Any, bool]:
    try:
        return json.loads(text), False
    except json.JSONDecodeError as error:
        if error.pos > text.rfind("\n") and '"cache"' in text:
            for closed, cut in closings(text):
                with contextlib.suppress(json.JSONDecodeError):
                    return json.loads(closed), cut
        raise
