"""`tune bench`."""

import os
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from fusetune.cli.common import DEFAULT_DB, Db, Json, notice, say
from fusetune.cli.outputs import check_output
from fusetune.cli.planning import ANY_FLAG, Kernels, plan_from
from fusetune.cli.run import Force
from fusetune.plan.parsing import parse_words
from fusetune_core.errors import FusetuneError, InputError
from fusetune_core.files import write_atomically
from fusetune_core.sources import split_sources

if TYPE_CHECKING:
    from fusetune.cli.bench.session import CommandSession


class Format(StrEnum):
    table = "table"
    markdown = "markdown"
    csv = "csv"
    json = "json"


_BY_SUFFIX = {".md": Format.markdown, ".csv": Format.csv, ".json": Format.json}
_EPILOG = "Every axis of a benchmark is a flag that takes a list, such as --n 256,1024 --dtype bf16."


def register(app: typer.Typer) -> None:
    app.command(context_settings=ANY_FLAG, epilog=_EPILOG)(bench)


def bench(
    context: typer.Context,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE.py[:NAME]", help="A file that calls fusetune.bench.", show_default=False),
    ] = None,
    kernels: Kernels = None,
    configs: Annotated[
        str | None,
        typer.Option(
            envvar="FUSETUNE_CONFIGS", metavar="TABLE", help="For --kernel.  [default: the database's winners]"
        ),
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="REF", help="Exit with 1 if anything is slower than at this git commit.")
    ] = None,
    form: Annotated[Format | None, typer.Option("--format", case_sensitive=False, show_default=False)] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Write a .md, .csv or .json file.")
    ] = None,
    db: Db = DEFAULT_DB,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Such as cpu or cuda:1.")] = None,
    force: Force = False,
    timeout: Annotated[
        float | None, typer.Option(min=0.1, metavar="SECONDS", help="How long one call may take.  [default: 60]")
    ] = None,
    server: Annotated[
        str | None, typer.Option(envvar="FUSETUNE_SERVER", metavar="URL", help="Also send the results to this server.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare functions across sizes, or a kernel's PyTorch, default and tuned versions. The results are stored."""
    target, flags = parse_words(words or ())
    if target is None and not kernels:
        raise InputError("name a file that calls fusetune.bench, or a kernel with --kernel")
    inputs = [(target or "").partition(":")[0], *split_sources(configs or "")]
    path = None if output is None else check_output(output, db, inputs)
    form = Format.json if as_json else form or _BY_SUFFIX.get(os.path.splitext(path or "")[1].lower(), Format.table)
    if server:
        from fusetune.remote import Client

        Client(server).close()  # a slip in the address is found now

    from fusetune.cli.bench.session import CommandSession
    from fusetune.cli.bench.view import render

    session = CommandSession(db, device, timeout, force)
    try:
        if kernels:
            _kernels(session, context, words, kernels, configs, against)
        else:
            session.run_target(str(target), flags, against)
    except FusetuneError as error:  # 1 is kept for a regression
        raise InputError(str(error)) from None
    finally:  # what was measured is shown, whatever stopped the rest
        if session.reports:
            if path is not None:
                write_atomically(path, render(session.reports, form).encode(errors="replace"))
            say(render(session.reports, form if path is None or as_json else Format.table).rstrip(), verbatim=True)
    if server:
        _send(db, server)
    if verdict := session.verdict():
        say(verdict, err=True)
    if session.count("regressed"):
        raise typer.Exit(1)


def _kernels(
    session: "CommandSession",
    context: typer.Context,
    words: list[str] | None,
    kernels: list[str],
    configs: str | None,
    against: str | None,
) -> None:
    from fusetune.microbench.kernels import KernelBenchmark
    from fusetune.select import build_table
    from fusetune.store.creating import open_or_create
    from fusetune_core.layers import Layers
    from fusetune_kernels.runtime.reading import read_layers

    jobs = plan_from(context, words, kernels, None).jobs
    session.compare_with(against, None)
    if configs:
        table = Layers(read_layers(split_sources(configs))).table
    else:
        with open_or_create(session.db, notice) as store:
            table = build_table(store)
    for key in dict.fromkeys((job.reference, job.problem.pass_) for job in jobs):
        own = [job for job in jobs if (job.reference, job.problem.pass_) == key]
        session.run(KernelBenchmark(own, table), device=None, timeout=None, db=None)


def _send(db: str, server: str) -> None:
    from fusetune import remote
    from fusetune.store import open_store

    with remote.Client(server) as client, open_store(db, write=True) as store:
        try:
            say(f"Sent {sum(added.trials for added in remote.push(store, client)):,} trials to {client.url}.", err=True)
        except FusetuneError as error:
            say(f"warning: {error}. The results are stored here, and `tune push` sends them", err=True)
