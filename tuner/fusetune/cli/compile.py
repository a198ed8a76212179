"""`tune compile`."""

import itertools
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from fusetune.cli.common import DEFAULT_DB, Db, Json, notice, print_json, print_table, say
from fusetune.cli.planning import ANY_FLAG, AXES_HELP, Expand, Kernels, Model, Words, plan_from
from fusetune_core.errors import InputError
from fusetune_core.shapes import RECORDED

if TYPE_CHECKING:
    from fusetune.measure.worker.messages import Compiled, CompileRequest

_TIMEOUT = 600.0  # seconds for one config: no device is waiting
_COLUMNS = ("target", "config", "status", ">registers", ">spill, B", ">shared, B", ">load, bits", ">store, bits")


def compile_(
    context: typer.Context,
    target: Annotated[
        list[str],
        typer.Option(metavar="ARCHS", help="sm_80, sm_86, sm_89, sm_90, sm_100, sm_120 or gfx942, or a list of them."),
    ],
    words: Words = None,
    kernels: Kernels = None,
    model: Model = None,
    trials: Annotated[
        int | None, typer.Option(min=1, max=1_000_000, help="Configs a problem. By default, as many as the sweep has.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Compile each problem's whole space.")] = False,
    expand: Expand = False,
    jobs: Annotated[int | None, typer.Option(min=1, max=256, help="Processes. By default, one a core.")] = None,
    db: Db = DEFAULT_DB,
    as_json: Json = False,
) -> None:
    """Compile a sweep's Triton configs for a GPU, without one.

    It fills Triton's cache, and stores which configs cannot launch so that `tune run` skips them. Exits 1 if a default
    config is one of those. For a library's kernel in a recording, it compiles every config.
    """
    plan = plan_from(context, words, kernels, model)

    from fusetune.aot.targets import find_target

    archs = list(dict.fromkeys(find_target(name).device.arch for listed in target for name in listed.split(",")))
    if everything and trials is not None:
        raise InputError("give --all or --trials, not both")

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from fusetune.aot.ahead import compile_requests, is_default, requests_for
    from fusetune.store.creating import open_or_create
    from fusetune.sweep.outcomes import DEFAULT_TRIALS

    requests = (
        request
        for arch, job in itertools.product(archs, plan.jobs)
        for whole in [everything or (trials is None and job.reference.startswith(RECORDED))]
        for count in [None if whole else trials or job.trials or DEFAULT_TRIALS]
        for request in requests_for(job.reference, job.problem, arch, count, plan.strategy or "model", plan.seed or 0)
    )
    if (first := next(requests, None)) is None:
        raise InputError("nothing to compile: no problem here has a Triton implementation, or Triton is not installed")
    results = []
    console = Console(stderr=True)
    bar = Progress("compiling problems", MofNCompleteColumn(), console=console, transient=True)
    bar.disable = not console.is_terminal
    places = {job.problem: place for place, job in enumerate(plan.jobs)}
    with open_or_create(db, notice) as store, bar:
        task = bar.add_task("", total=len(places))
        for request, compiled in compile_requests(itertools.chain([first], requests), store, jobs, _TIMEOUT):
            results.append((request, compiled, is_default(request)))
            bar.update(task, completed=places[request.problem])
    results.sort(key=lambda r: (places[r[0].problem], archs.index(r[0].arch), not r[2], r[0].config.key))
    if as_json:
        print_json([_as_json(*result) for result in results])
    else:
        _print(results)
    if any(default and compiled.status in ("compile_error", "out_of_resources") for _, compiled, default in results):
        say("a default config cannot launch", err=True)
        raise typer.Exit(1)


def _as_json(request: "CompileRequest", compiled: "Compiled", default: bool) -> dict[str, object]:
    head = {"problem": request.problem.to_json(), "target": request.arch, "config": request.config.to_json()}
    return {**head, "default": default, **asdict(compiled)}


def _print(results: list[tuple["CompileRequest", "Compiled", bool]]) -> None:
    import triton

    for problem, group in itertools.groupby(results, key=lambda result: result[0].problem):
        rows = []
        reasons: dict[str, str] = {}
        for request, c, default in group:
            figures = (c.registers, c.spill_bytes, c.shared_bytes, c.load_bits, c.store_bits)
            name = f"{request.config}{' (default)' * default}"
            rows.append((request.arch, name, c.status, *("" if n is None else f"{n:,}" for n in figures)))
            if c.status != "ok":
                reasons.setdefault(c.status, f"the first {c.status}, {request.config} for {request.arch}: {c.message}")
        say(problem)
        print_table(_COLUMNS, rows)
        for reason in reasons.values():
            say(f"{reason}\n")
    counts = Counter(compiled.status for _, compiled, _ in results)
    say(f"{', '.join(f'{count:,} {status}' for status, count in counts.items())}. Cache: {triton.knobs.cache.dir}")


def register(app: typer.Typer) -> None:
    app.command("compile", context_settings=ANY_FLAG, epilog=AXES_HELP)(compile_)
