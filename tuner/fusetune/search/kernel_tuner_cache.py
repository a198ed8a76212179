"""Reads Kernel Tuner's cache files, whose times are in milliseconds."""

from collections.abc import Iterator, Mapping
from typing import Any

from fusetune.search.entries import Entry, Outcome, seconds_in
from fusetune_core.errors import InputError

# One of these stands in place of the objective's value, or under `__error__`.
_ERRORS: dict[str, Outcome] = {
    "InvalidConfig": "forbidden",
    "CompilationFailedConfig": "failed",
    "RuntimeFailedConfig": "failed",
    "ErrorConfig": "failed",
}


def closings(text: str) -> Iterator[tuple[str, bool]]:
    """The ways to finish a cache that was left open, each with whether it drops a half-written last line."""
    yield text.removesuffix(",") + "}}", False
    yield text + "}", False
    yield text.rpartition("\n")[0].rstrip().removesuffix(",") + "}}", True


def cache_entries(document: Mapping[str, Any]) -> Iterator[Entry]:
    names = document.get("tune_params_keys", document.get("tune_params"))
    if not isinstance(names, list | dict) or not all(isinstance(name, str) for name in names):
        raise InputError("a Kernel Tuner cache needs tune_params_keys, a list of its parameters' names")
    if not isinstance(document["cache"], dict):
        raise InputError("cache must be an object, with an entry for each config")
    names = dict.fromkeys(names)
    for key, entry in document["cache"].items():
        place = f"cache[{key!r:.80}]"
        if not isinstance(entry, dict):
            raise InputError(f"{place} must be an object")
        if missing := [name for name in names if name not in entry]:
            raise InputError(f"{place} lacks the parameter {missing[0]!r:.80}")
        params = {name: entry[name] for name in names}
        results = {name: value for name, value in entry.items() if name not in names}
        errors = [_ERRORS[value] for value in results.values() if isinstance(value, str) and value in _ERRORS]
        if errors or "__error__" in results:
            yield Entry(place, params, errors[0] if errors else "failed")
        else:
            yield Entry(place, params, "ok", seconds_in(results.get("time", results.get("times")), 1e3))
