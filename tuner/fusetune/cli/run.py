"""`tune run`: the sweep."""

import contextlib
import math
import os
import shlex
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from fusetune.cli.common import DEFAULT_DB, Json, notice, print_json, say
from fusetune.cli.labels import Labels, parse_labels
from fusetune.cli.outputs import check_output, warn_of_suffix
from fusetune.cli.planning import (
    ANY_FLAG,
    AXES_HELP,
    Exclude,
    Expand,
    Include,
    Kernels,
    Model,
    Trusted,
    Words,
    kernel_references,
    plan_from,
)
from fusetune.cli.program import program_name
from fusetune.cli.results import whoami
from fusetune.cli.streams import as_text
from fusetune.cli.upkeep import upkeep_plan
from fusetune.plan import parsing
from fusetune_core.errors import FusetuneError, InputError

if TYPE_CHECKING:
    from fusetune.plan import Job
    from fusetune.store import Store
    from fusetune.sweep.outcomes import Report, Settings, Watcher
    from fusetune.sweep.workers import AnyWorker

Opener = Callable[["Watcher", float], contextlib.AbstractContextManager[Sequence["AnyWorker"]]]

_CLOSING_SECONDS = 1.0  # the end of a budget is kept for the last samples, the report and Python's exit

Force = Annotated[bool, typer.Option("--force", help="Measure on a GPU that another process is using.")]
Timeout = Annotated[
    float, typer.Option(min=0.1, metavar="SECONDS", help="How long one call may take, compiling included.")
]


def register(app: typer.Typer) -> None:
    app.command(context_settings=ANY_FLAG, epilog=AXES_HELP)(run)


def run(
    context: typer.Context,
    words: Words = None,
    kernels: Kernels = None,
    model: Model = None,
    stale: Annotated[
        bool, typer.Option("--stale", help="Tune again what another torch, compiler or kernel has made stale.")
    ] = False,
    uncovered: Annotated[
        bool, typer.Option("--uncovered", help="Tune what jobs call that --server's live release does not cover.")
    ] = False,
    trials: Annotated[
        str | None, typer.Option(metavar="N", help="Configs to try for each problem.  [default: 30]")
    ] = None,
    budget: Annotated[str | None, typer.Option(metavar="TIME", help="Stop within this time: 90s, 10m, 1h30m.")] = None,
    strategy: Annotated[
        str | None, typer.Option(metavar="NAME", help="model (the default), random or exhaustive.")
    ] = None,
    seed: Annotated[str | None, typer.Option(metavar="N", help="Seeds the search.  [default: 0]")] = None,
    expand: Expand = False,
    exclude: Exclude = None,
    include: Include = None,
    trust: Trusted = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the problems, and estimate time and memory.")
    ] = False,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="FILE", help="Also export the table.")] = None,
    db: Annotated[
        str | None,
        typer.Option(envvar="FUSETUNE_DB", metavar="PATH_OR_URL", help=f"SQLite or Postgres.  [default: {DEFAULT_DB}]"),
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="NAMES", help="Such as cpu, or cuda:0,cuda:1.  [default: every free GPU]")
    ] = None,
    force: Force = False,
    timeout: Timeout = 60.0,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Do share I of N, into its own database.")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Use a Ray cluster: HOST:PORT, or auto.")] = None,
    server: Annotated[
        str | None, typer.Option(envvar="FUSETUNE_SERVER", metavar="URL", help="Also send trials to this server.")
    ] = None,
    labels: Labels = None,
    as_json: Json = False,
) -> None:
    """Find the fastest correct config for each problem of a sweep. The same command resumes it."""
    began = time.monotonic()

    with _sigterm_interrupts():
        share = None if shard is None else parsing.parse_shard(shard)
        merged = DEFAULT_DB if db is None else db
        db = (db or "fusetune-{}-of-{}.db".format(*share)) if share else merged
        if output is not None:
            check_output(output, db)  # before torch is loaded; the inputs are known only after
        devices = parsing.split_list((device or "").lower())
        if ray is not None and devices:
            raise InputError("--device names this machine's devices, so it cannot go with --ray")
        opener = partial(_workers, devices, ray, force, timeout)
        if upkeep := ["--stale"] * stale + ["--uncovered"] * uncovered:
            if len(upkeep) > 1 or model is not None or parsing.parse_words(words or ())[0] is not None:
                raise InputError("give only one of a spec, --model, --stale and --uncovered")
            if uncovered and not server:
                raise InputError("--uncovered asks a server: add --server URL, or set FUSETUNE_SERVER")
            plan = upkeep_plan(context, devices, opener, merged)
        else:
            plan = plan_from(context, words, kernels, model)
        if output is not None:
            check_output(output, db, plan.inputs)

        from fusetune.cli.sweep_view import show_forecast
        from fusetune.plan import jobs as ordering
        from fusetune.plan.specs import parse_strategy
        from fusetune.sweep.forecast import forecast
        from fusetune.sweep.outcomes import Settings

        seconds = plan.budget if budget is None else parsing.parse_budget(budget)
        settings = Settings(
            trials=None if trials is None else parsing.parse_trials(trials),
            strategy=(plan.strategy or "model") if strategy is None else parse_strategy(strategy),
            seed=(plan.seed or 0) if seed is None else parsing.parse_seed(seed),
            deadline=math.inf if seconds is None else began + seconds - min(_CLOSING_SECONDS, seconds / 10),
            command=_command([*upkeep, *(words or ())], kernels, model, shard),
            labels=parse_labels(labels),
        )
        jobs = plan.jobs
        if share:
            jobs = (ordering.hashed_shard if upkeep else ordering.shard)(jobs, *share)
        if seconds is not None and not plan.ranked:
            jobs = ordering.spread(jobs)
        if server:
            from fusetune.remote.client import Client

            Client(server).close()  # a slip in the address is found now, and not after the sweep
        if not plan.jobs and not (dry_run and as_json):
            _conclude_idle(db, None if dry_run else output, as_json=as_json)
            return
        if dry_run:
            show_forecast(forecast(jobs, settings, devices), seconds, as_json=as_json)
            return

        with _swept(jobs, settings, opener, db, server, wal=shard is None) as (report, store):
            _conclude(report.in_order_of(plan.jobs), store, output, budgeted=seconds is not None, as_json=as_json)


def _workers(
    devices: Sequence[str], ray: str | None, force: bool, timeout: float, watcher: "Watcher", deadline: float
) -> contextlib.AbstractContextManager[Sequence["AnyWorker"]]:
    from fusetune.sweep.cluster import ray_workers
    from fusetune.sweep.local import local_workers

    if ray is None:
        return local_workers(devices, force, timeout, watcher, deadline)
    return ray_workers(ray, force, timeout, watcher, deadline)


@contextlib.contextmanager
def _swept(
    jobs: Sequence["Job"], settings: "Settings", opener: Opener, db: str, server: str | None, *, wal: bool
) -> Iterator[tuple["Report", "Store"]]:
    """Runs the sweep and frees the devices. The database is opened only after them, and stays open."""
    from fusetune.cli.sweep_view import Display
    from fusetune.measure import OutOfTime
    from fusetune.plan.origins import origins_of
    from fusetune.store.creating import open_or_create
    from fusetune.sweep.outcomes import Outcome, Report
    from fusetune.sweep.sweep import Sweep

    with contextlib.ExitStack() as storing:
        with Display() as display, contextlib.ExitStack() as measuring:
            try:
                workers = measuring.enter_context(opener(display, settings.deadline))
            except OutOfTime:
                workers = []
            store = storing.enter_context(open_or_create(db, notice, wal=wal))
            store.recordings.origins.add(origins_of(jobs, whoami()))
            if server:
                from fusetune.remote import Sender

                sender = Sender(store, server)
                storing.callback(lambda: say(sender.summary(program_name()), err=True))
                storing.enter_context(sender)
            if workers:
                report = Sweep(jobs, workers, store, settings, display).run()
            else:
                report = Report([Outcome(job.problem, None) for job in jobs])
        yield report, store


def _conclude(report: "Report", store: "Store", output: str | None, *, budgeted: bool, as_json: bool) -> None:
    from fusetune.cli.sweep_view import show_report

    failed = report.having("failed")
    if failed and len(failed) == len(report.outcomes) and not any(each.measured or each.failures for each in failed):
        raise InputError(failed[0].reason)  # no config ever ran, so the fault is in the kernel's description
    if as_json:
        print_json(report.to_json())
    else:
        show_report(report, out_of_time=budgeted and not report.interrupted and report.error is None)
    if report.error is not None:
        raise report.error
    if report.interrupted:
        say("Interrupted. Every finished trial is stored.", err=True)
        raise KeyboardInterrupt
    if output is not None:
        _export(store, output, as_json=as_json)
    if failed:
        raise typer.Exit(1)


def _conclude_idle(db: str, output: str | None, *, as_json: bool) -> None:
    """With nothing to tune, --json and --output still give what a script expects."""
    from fusetune.store import open_store
    from fusetune.sweep.outcomes import Report

    if as_json:
        print_json(Report([]).to_json())
    if output is not None:
        with open_store(db) as store:
            _export(store, output, as_json=as_json)


def _export(store: "Store", output: str, *, as_json: bool) -> None:
    from fusetune.select import build_table

    if not (table := build_table(store)).entries:
        raise FusetuneError(f"no problem has a winner, so {output} was not written")
    table.write(os.path.expanduser(output))
    warn_of_suffix(output, "JSON")
    say(f"Wrote {output}, with the winners of {len(table.entries):,} problems.", err=as_json)


def _command(words: list[str] | None, kernels: list[str] | None, model: str | None, shard: str | None) -> str:
    """What was tuned, for the run's record. Addresses are left out: they may hold passwords."""
    options = {"--kernel": ",".join(kernel_references(kernels)), "--model": model, "--shard": shard}
    given = [part for name, value in options.items() if value for part in (name, value)]
    return as_text(shlex.join([program_name(), "run", *(words or ()), *given]))[:1000]


@contextlib.contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    """Schedulers end a job with SIGTERM, which gets the same orderly stop as Ctrl-C."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
