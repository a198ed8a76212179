"""`tune audit`: do the configs of a recording's autotuned kernels agree?"""

import itertools
import os
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fusetune.cli.common import Json, print_json, say
from fusetune.cli.grid import say_wrapped
from fusetune.cli.planning import Exclude, Expand, Include, Kernels, kernel_references
from fusetune.cli.run import Force, Timeout
from fusetune_core.errors import InputError
from fusetune_core.types import Config, Problem, spell

if TYPE_CHECKING:
    from fusetune.measure import Worker
    from fusetune.plan.grids import Found

_HARMLESS = ("ok", "skipped", "unverified", "out_of_resources")  # Triton passes over a config that does not fit
_INTERPRETER = (
    "This ran in Triton's interpreter, which ignores warps and stages and runs one program at a time. It cannot find "
    "races, compiler faults, or anything else that shows only on a card."
)


def register(app: typer.Typer) -> None:
    app.command()(audit)


def audit(
    path: Annotated[str, typer.Argument(metavar="RECORDING", help="A file that `tune record` wrote.")],
    kernels: Kernels = None,
    exclude: Exclude = None,
    include: Include = None,
    expand: Expand = False,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as cuda:1, or cpu for Triton's interpreter.")
    ] = None,
    force: Force = False,
    timeout: Timeout = 60.0,
    as_json: Json = False,
) -> None:
    """Check that every config of each recorded launch gives the same result. It times nothing.

    Exits with 1 if a config is faulty. This imports the modules that the recording names.
    """
    from fusetune.plan.inputs import read_recorded

    given = read_recorded(os.path.expanduser(path))

    from fusetune.measure import Worker, audit_device
    from fusetune.plan.request import adopted_kernels
    from fusetune_kernels.external.adopted.recorded import Choices

    choices = Choices(expand, tuple(kernel_references(exclude)), tuple(kernel_references(include)))
    found = adopted_kernels(given, choices, kernel_references(kernels))
    for note in given.notes:
        say(note, err=True)
    if not found:
        raise InputError(f"{path} holds no @triton.autotune launch to repeat. `tune run` checks every other kernel")
    name, interpret = audit_device(device)
    rows: list[dict[str, Any]] = []
    with Worker(name, force=force, timeout=timeout, interpret=interpret) as worker:
        for each in found:
            problems = list(each.kernel.launches)  # type: ignore[attr-defined]
            if not as_json:
                say(each.kernel.name)
            for problem in problems:
                rows += (own := _audited(worker, each, problem))
                for _, launch in itertools.groupby(() if as_json else own, lambda row: row["launch"]):
                    _print(_label(problem, problems), list(launch))
    counts = Counter(row["status"] for row in rows)
    if as_json:
        print_json(rows)
    else:
        say_wrapped(f"In all: {_counted(counts)}.")
    if interpret:
        say(_INTERPRETER, err=True) if as_json else say_wrapped(_INTERPRETER)
    if counts.keys() - _HARMLESS:
        raise typer.Exit(1)


def _audited(worker: "Worker", found: "Found", problem: Problem) -> list[dict[str, Any]]:
    from fusetune.measure import ProblemError
    from fusetune_kernels.external.adopted.naming import EXPANDED, LISTED, as_listed

    spaces, rows = found.kernel.spaces(problem, worker.device), []

    def row(number: int, config: Config, status: str, message: str, rules: Any = (), notes: Any = ()) -> None:
        shown = Config(config.implementation, as_listed(config).values)
        place = {"kernel": problem.kernel, "problem": problem.to_json(), "launch": number, "config": shown.to_json()}
        apart = {rule.name: rule.why for rule in rules if rule.mode != "values"}
        rows.append({**place, "status": status, "message": message, "not_comparable": apart, "notes": list(notes)})

    try:
        for number, launch in enumerate(worker.audit(found.reference, problem)):
            beyond = [Config.of(EXPANDED, params) for params in spaces.get(EXPANDED, ())] * bool(launch.vote.leader)
            for config in (*launch.listed, *beyond):
                status, message = launch.fault(config) or ("ok", "")
                row(number, config, status, message, launch.vote.rules.values(), launch.vote.notes)
    except ProblemError as error:
        for params in spaces[LISTED]:
            row(0, Config.of(LISTED, params), "error", str(error))
    return rows


def _counted(statuses: Counter[str]) -> str:
    return ", ".join(f"{count:,} {status.replace('_', ' ')}" for status, count in statuses.most_common())


def _label(problem: Problem, siblings: list[Problem]) -> str:
    """Its dtype and shape, and the arguments in which it differs from the kernel's other problems."""
    shape = "×".join(str(size) for name, size in problem.sizes if name.startswith("dim"))
    axes = (
        pair for pair in (*problem.sizes, *problem.options) if not pair[0].startswith(("dim", "dtypes", "footprint"))
    )
    telling = (f"{name}={spell(value)}" for name, value in axes if any(p.axes.get(name) != value for p in siblings))
    return " ".join((problem.dtype, shape, *telling))


def _print(label: str, rows: list[dict[str, Any]]) -> None:
    first = rows[0]
    again = f" (launch {first['launch'] + 1})" * bool(first["launch"])
    say(f"  {label}{again}: {_counted(Counter(row['status'] for row in rows))}")
    for name, why in first["not_comparable"].items():
        say(f"    {name} is not comparable: {why}")
    for note in first["notes"]:
        say(f"    {note}")
    for status, message in dict.fromkeys((row["status"], row["message"]) for row in rows if row["status"] != "ok"):
        same = [row for row in rows if (row["status"], row["message"]) == (status, message)]
        for row in same if len(same) < len(rows) else ():
            say(f"    {str(Config.from_json(row['config'])).removeprefix('triton ')}")
        say(f"      {status.replace('_', ' ')}: {message}")
