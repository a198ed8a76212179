"""`tune show`."""

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from fusetune.cli.common import DEFAULT_DB, Db, Json, print_json, say
from fusetune.cli.grid import Row, print_grid, say_wrapped
from fusetune.cli.planning import ANY_FLAG
from fusetune.cli.results import Axes, DeviceName, EnvironmentName, KernelName, causes, print_winners, read_filter
from fusetune_core.errors import FusetuneWarning, InputError
from fusetune_core.shapes import read_shapes
from fusetune_core.table import Table
from fusetune_core.types import spell
from fusetune_dashboards.units import count, moment

if TYPE_CHECKING:
    from fusetune.select import LayoutCost
    from fusetune.store import Filter, Store

MAX_ROWS = 1000  # printed as a table; --json has them all
MAX_NAMED = 5  # problems under each flag


def register(app: typer.Typer) -> None:
    @app.command(context_settings=ANY_FLAG)
    def show(
        context: typer.Context,
        words: Axes = None,
        kernel: KernelName = "",
        device: DeviceName = "",
        environment: EnvironmentName = "",
        layouts: Annotated[bool, typer.Option("--layouts", help="Only what each layout costs.")] = False,
        stale: Annotated[bool, typer.Option("--stale", help="Results from older environments, and why.")] = False,
        regret: Annotated[bool, typer.Option("--regret", help="What using the nearest shape's config costs.")] = False,
        coverage: Annotated[
            str | None, typer.Option(metavar="SHAPES", help="How the table answers the calls in a recording.")
        ] = None,
        table: Annotated[
            str | None, typer.Option(metavar="FILE", help="With --coverage: this table, and not the database's.")
        ] = None,
        db: Db = DEFAULT_DB,
        as_json: Json = False,
    ) -> None:
        """Show each problem's winner and what it gains, with advice on layouts."""
        from fusetune.select import build_table, layout_costs
        from fusetune.store import open_store

        if layouts + stale + regret + (coverage is not None) > 1:
            raise InputError("choose one of --layouts, --stale, --regret and --coverage")
        if table is not None:
            if coverage is None or words or kernel or device or environment:
                raise InputError("--table goes with --coverage, and with no filter")
            return _coverage(Table.read(table), coverage, "", as_json)
        with open_store(db) as store:
            where = read_filter(context, store.catalog(), words, kernel, device, environment)
            if coverage is not None:
                _coverage(build_table(store, where), coverage, where.kernel, as_json)
            elif regret:
                _regret(store, where, as_json)
            elif layouts:
                costs = layout_costs(
                    replace(row, stale="") if environment else row for row in store.catalog().find(where)
                )
                if as_json:
                    print_json([cost.to_json() for cost in costs])
                elif not _layouts(costs):
                    say("No problem was measured in two layouts.")
            else:
                _winners(store, where, stale, as_json)


def _winners(store: "Store", where: "Filter", stale: bool, as_json: bool) -> None:
    from fusetune.select import layout_costs, summarize
    from fusetune.store.flags import MEANINGS, flagged

    found, flags = store.catalog().find(where), flagged(store)
    rows = [row for row in found if bool(row.stale) == stale or (where.environment and not stale)]
    if as_json:
        return print_json([{**row.to_json(), "flags": flags.of(row)} for row in rows])
    if not rows:
        say("No results are stale." if stale else "No results match. `tune run` measures some.")
    print_winners(rows[:MAX_ROWS])
    if len(rows) > MAX_ROWS:
        say(f"{len(rows) - MAX_ROWS:,} more problems are not listed: add a filter, or use --json.")
    _layouts(layout_costs(rows))
    for each in summarize(found):
        place = f"{each.kernel} on {each.device}"
        if each.stale:
            say_wrapped(
                f"{place}: {each.studies:,} results from {moment(each.updated)} are stale:\n{causes(each.stale)}"
            )
        elif not stale:
            gains = {"the default": each.over_default, "eager PyTorch": each.over_torch}
            means = " and ".join(f"{gain:.2f}× over {name}" for name, gain in gains.items() if gain)
            counts = f"{each.decided:,} of {each.studies:,} problems decided in {each.trials:,} trials"
            say_wrapped(f"{place}: {counts}" + (f"\ngeometric mean {means}" if means else ""))
    if noisy := [row for row in rows if row.noise]:
        say_wrapped(
            f"Noisy: {len(noisy):,} of {count(len(rows), 'result')} ({noisy[0].noise}). Do not trust those figures; "
            "the means and layout costs leave them out. `tune run` times them again."
        )
    for flag, own in flags.among(rows).items():
        lines = [f"{flag.capitalize()}: in {count(len(own), 'result')}, {MEANINGS[flag]}:"]
        lines += [f"{row.study.problem} on {row.study.device}" for row in own[:MAX_NAMED]]
        say_wrapped("\n".join(lines + [f"and {len(own) - MAX_NAMED:,} more"] * (len(own) > MAX_NAMED)))


def _layouts(costs: list["LayoutCost"]) -> bool:
    sections: dict[str, list[Row]] = {}
    for c in costs:
        row = c.pass_, f"{c.axis}={spell(c.value)}", _percent(c.cost - 1), _percent(c.worst - 1), f"{c.problems:,}"
        sections.setdefault(f"{c.kernel} on {c.device}", []).append(row)
    if costs:
        say("What each layout costs against the best one, both tuned\n")
        print_grid(["pass", "layout", ">mean", ">worst", ">problems"], sections)
        say()
    return bool(costs)


def _regret(store: "Store", where: "Filter", as_json: bool) -> None:
    from fusetune.select import regret

    found = regret(store, where)
    if as_json:
        return print_json([each.to_json() for each in found])
    say("Each problem was left out in turn, and given the config of its nearest shape")
    sections: dict[str, list[Row]] = {}
    for each in found:
        row = each.kernel, _percent(each.median), _percent(each.worst), *map(str, each.outcomes.values())
        sections.setdefault(str(each.device), []).append(row)
    columns = ["kernel", ">median regret", ">worst", ">measured", ">config untried", ">config fails", ">none near"]
    print_grid(columns, sections)
    if any(each.outcomes["untried"] or each.outcomes["failed"] for each in found):
        say_wrapped("The figures cover only the cases measured quietly. More trials leave fewer untried.")


def _coverage(table: Table, path: str, kernel: str, as_json: bool) -> None:
    from fusetune.select import coverage

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FusetuneWarning)
        shapes = {problem: count for problem, count in read_shapes(path).items() if kernel in ("", problem.kernel)}
    for warning in caught:
        say(f"warning: {warning.message}", err=True)
    if not shapes:
        raise InputError(f"{path} records no calls{f' of {kernel}' * bool(kernel)}")
    if not table.entries:
        raise InputError("no problem has a winner yet, so every call would run the default")
    found = list(coverage(table, shapes, list(dict.fromkeys(entry.device for entry in table.entries))))
    if as_json:
        return print_json([each.to_json() for each in found])
    sections: dict[str, list[Row]] = {}
    for each in found:
        row = each.kernel, f"{sum(each.calls.values()):,}", *(f"{share:.1%}" for share in each.shares.values())
        sections.setdefault(str(each.device), []).append(row)
    print_grid(["kernel", ">calls", ">exact", ">nearest", ">default"], sections)
    missed = sorted(
        ((count, problem, each.device) for each in found for problem, count in each.missed), key=lambda m: -m[0]
    )
    if missed:
        say()
        say_wrapped(f"The most called of those left to the default; `tune run {path}` tunes them")
        print_grid([">calls", "problem", "device"], {"": [(f"{n:,}", str(p), str(on)) for n, p, on in missed[:10]]})


def _percent(share: float | None) -> str:
    return "–" if share is None else f"{share:+.1%}"
