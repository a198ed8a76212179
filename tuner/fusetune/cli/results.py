"""Options and output that the commands which read or edit results share."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from fusetune.cli.problems import FIGURES, figures, print_problems
from fusetune.users import whoami as whoami
from fusetune_core.errors import InputError
from fusetune_dashboards.units import number

if TYPE_CHECKING:
    from fusetune.select import Interval
    from fusetune.store import Catalog, Filter, StudyRow

Axes = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[--AXIS VALUES]...", help="Any axis, as in --dtype bf16 --seq-len 2048,4096.", show_default=False
    ),
]
KernelName = Annotated[str, typer.Option("--kernel", metavar="NAME", help="Only this kernel.", show_default=False)]
DeviceName = Annotated[
    str, typer.Option("--device", metavar="NAME", help="A device's id, or part of its name.", show_default=False)
]
EnvironmentName = Annotated[
    str,
    typer.Option(
        "--environment", metavar="NAME", help="An environment's id, or part of its text.", show_default="the newest"
    ),
]


def read_words(
    context: typer.Context, catalog: "Catalog", words: list[str] | None, kernel: str, device: str, environment: str = ""
) -> tuple[str | None, "Filter"]:
    """The one plain word among the arguments, if there is one, and the filter that the rest describe."""
    from fusetune.plan.parsing import parse_words
    from fusetune.select.naming import checked
    from fusetune.store import Filter

    word, axes = parse_words(words or ())
    options = [name for param in context.command.params for name in param.opts if name.startswith("--")]
    return word, checked(catalog, Filter(kernel, device, environment, axes), options)


def read_filter(
    context: typer.Context, catalog: "Catalog", words: list[str] | None, kernel: str, device: str, environment: str = ""
) -> "Filter":
    """As `read_words`, where a plain word names the kernel."""
    word, where = read_words(context, catalog, words, kernel, device, environment)
    if word is None:
        return where
    if kernel:
        raise InputError(f"unexpected argument {word!r:.100}")
    return read_words(context, catalog, words, word, device, environment)[1]


def microseconds(seconds: float | None) -> str:
    return number(seconds and seconds * 1e6)


def speedup(ratio: "Interval | None") -> str:
    if ratio is None:
        return "–"
    return f"{ratio.value:.2f}×" + (f" ({ratio.low:.2f}–{ratio.high:.2f})" if ratio.low != ratio.high else "")


def first_line(text: str, limit: int = 100) -> str:
    line = re.split("[\r\n]", text.strip(), maxsplit=1)[0]
    return line if len(line) <= limit else f"{line[: limit - 1]}…"


def causes(stale: str) -> str:
    """Why results are stale, a line for each change."""
    return re.sub(r", (?=\w+ changed from )", "\n", stale)


def print_winners(rows: Sequence["StudyRow"]) -> None:
    """A table for each kernel, device and environment."""
    groups: dict[tuple[str, ...], list[StudyRow]] = {}
    for row in rows:
        groups.setdefault((row.kernel, row.device_id, row.environment_id), []).append(row)
    for group in groups.values():
        first = group[0]
        title = f"{first.kernel} on {first.study.device}\n{first.study.environment}"
        if first.stale:
            title += f"\nstale (--environment {first.environment_id}):\n{causes(first.stale)}"
        print_problems(title, [row.study.problem for row in group], FIGURES, list(map(_result, group)), first.defaults)


def _result(row: "StudyRow") -> list[str]:
    if row.decision is None:
        return [f"none yet: {row.trials} trials, {row.failures} failed", *[""] * (len(FIGURES) - 1)]
    return figures(row.study, row.decision)
