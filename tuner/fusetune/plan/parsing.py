"""Counts, durations, shards and axis flags, as people type them."""

import re
from collections.abc import Sequence

from fusetune_core.errors import InputError

MAX_TRIALS = 1_000_000
_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_PART = r"(\d{1,9}(?:\.\d{1,9})?)\s*([a-z]+)\s*"


def whole_number(name: str, given: object, least: int, most: int) -> int:
    found = re.fullmatch(r"\+?(\d{1,18})(\.0*)?", str(given).strip().replace("_", ""))
    if not found or not least <= int(found[1]) <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {given!r:.50}")
    return int(found[1])


def parse_trials(given: object) -> int:
    return whole_number("trials", given, 1, MAX_TRIALS)


def parse_seed(given: object) -> int:
    return whole_number("seed", given, 0, 2**32 - 1)


def parse_budget(given: object) -> float:
    """Seconds, from `90`, `90s`, `10m`, `1h30m` or `1:30:00`."""
    text, seconds = str(given).strip().lower(), 0.0
    if clock := re.fullmatch(r"(\d{1,4}):([0-5]\d):([0-5]\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    elif re.fullmatch(r"[\d.]+", text):
        text += "s"
    if re.fullmatch(f"(?:{_PART}){{1,4}}", text):
        parts = re.findall(_PART, text)
        if all(unit in _UNITS for _, unit in parts):
            seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
    if not 0 < seconds <= 30 * 86400:
        raise InputError(f"budget must be a time of up to 30 days, such as 90s, 10m or 1h30m, not {given!r:.50}")
    return seconds


def parse_shard(given: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", given)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise InputError(f"shard must be I/N with I from 1 to N, such as 3/8, not {given!r:.50}")
    return int(found[1]), int(found[2])


def split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def parse_words(words: Sequence[str]) -> tuple[str | None, dict[str, list[str]]]:
    """The spec and the axis flags among the words that the command's own options left. A bare flag means true."""
    spec: str | None = None
    axes: dict[str, list[str]] = {}
    rest = list(reversed(words))
    while rest:
        word = rest.pop()
        if word.startswith("--"):
            name, equals, text = word[2:].partition("=")
            if not equals:
                text = rest.pop() if rest and not rest[-1].startswith("--") else "true"
            while text.endswith(",") and rest and not rest[-1].startswith("--"):  # --dtype bf16, fp16
                text += rest.pop()
            if not split_list(text):
                raise InputError(f"--{name} needs a value")
            axes.setdefault(name.replace("-", "_"), []).extend(split_list(text))
        elif word.startswith("-"):
            raise InputError(f"unknown option {word!r:.50}. --help lists the options")
        elif spec is None:
            spec = word
        else:
            raise InputError(
                f"expected one argument, but got {spec!r:.100} and {word!r:.100}. Join an axis's values with commas"
            )
    return spec, axes
