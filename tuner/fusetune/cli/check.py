"""`tune check`: is a table still right on this machine?"""

from collections import Counter
from typing import Annotated

import typer

from fusetune.cli.common import Json, print_json, say
from fusetune.cli.planning import Kernels, kernel_references
from fusetune.cli.run import Force, Timeout
from fusetune_core.errors import InputError
from fusetune_core.table import Table


def register(app: typer.Typer) -> None:
    app.command()(check)


def check(
    path: Annotated[str, typer.Argument(metavar="TABLE", help="A table that `tune export` wrote.")],
    kernels: Kernels = None,
    tolerance: Annotated[
        float, typer.Option(min=0, metavar="PERCENT", help="How much longer than its recorded time an entry may take.")
    ] = 25.0,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Such as cpu or cuda:1.")] = None,
    force: Force = False,
    timeout: Timeout = 60.0,
    as_json: Json = False,
) -> None:
    """Time a table's entries again. Exits with 1 only for a regression beyond the noise. It stores nothing."""
    table = Table.read(path)

    from fusetune.cli.problems import print_problems
    from fusetune.measure import Worker, visible_devices
    from fusetune.plan.grids import Found, locate
    from fusetune.plan.inputs import Recorded, read_input
    from fusetune.plan.request import adopted_kernels, installed
    from fusetune.sweep.recheck import Finding, recheck
    from fusetune_dashboards import units
    from fusetune_kernels.external.adopted.recorded import Choices

    chosen: list[Found] = []
    for reference in kernel_references(kernels):
        given = read_input(reference, None)
        chosen += adopted_kernels(given, Choices(expand=True)) if isinstance(given, Recorded) else [locate(reference)]
    known = {found.kernel.name: found for found in chosen or installed([])}
    with Worker(device or visible_devices()[0], force=force, timeout=timeout) as worker:
        entries = [e for e in table.entries if e.device == worker.device and (not chosen or e.problem.kernel in known)]
        if not entries:
            held = ", ".join(sorted({f"{e.problem.kernel} on {e.device}" for e in table.entries})) or "no entries"
            raise InputError(f"{path} has nothing to check on {worker.device}. It holds: {held}")
        for name, environment in dict.fromkeys((entry.problem.kernel, entry.environment) for entry in entries):
            if name in known and (cause := known[name].kernel.changes_since(environment, worker.device)):
                say(f"The entries for {name} are stale: {cause}.", err=True)
        findings = [
            recheck(worker, found.reference, found.kernel, table, entry, tolerance / 100)
            if (found := known.get(entry.problem.kernel))
            else Finding(entry, "skipped", "not an installed kernel: give its FILE.py:NAME or recording with --kernel")
            for entry in entries
        ]
    verdicts = Counter(finding.verdict for finding in findings)
    if verdicts["skipped"] == len(findings):
        raise InputError(f"no entry of {path} could be checked. {findings[0].entry.problem}: {findings[0].why}")
    if as_json:
        print_json([finding.to_json() for finding in findings])
    else:
        for name in dict.fromkeys(entry.problem.kernel for entry in entries):
            own = [finding for finding in findings if finding.entry.problem.kernel == name]
            rows = [
                (
                    *(units.duration(us and us / 1e6) for us in (finding.entry.time_us, finding.time_us)),
                    units.ratio(finding.speedup),
                    ": ".join(filter(None, (finding.verdict, finding.why))),
                )
                for finding in own
            ]
            columns = (">in the table", ">now", ">vs default", "verdict")
            print_problems(f"{name} on {worker.device}", [finding.entry.problem for finding in own], columns, rows)
        say(", ".join(f"{count:,} {verdict}" for verdict, count in sorted(verdicts.items())) + ".")
    if verdicts["noisy"]:
        say(f"The machine is busy, so this cannot tell for {verdicts['noisy']:,} of {len(findings):,}.", err=True)
    if verdicts["regressed"]:
        raise typer.Exit(1)
