"""`tune replay`: scores the search on a recorded space."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fusetune.cli.common import Json, print_json, print_table, say
from fusetune_core.errors import InputError, unknown

if TYPE_CHECKING:
    from fusetune.search.recording import Recording


def register(app: typer.Typer) -> None:
    app.command()(replay)


def replay(
    file: Annotated[
        Path,
        typer.Argument(
            help="A Kernel Tuner cache, T4 results, or CSV with a column a parameter, then status and time_ms. "
            "Any may be gzipped."
        ),
    ],
    trials: Annotated[str, typer.Option(metavar="N,N,...", help="Report the score after these many.")] = "25,50,100",
    seeds: Annotated[int, typer.Option(min=1, max=10_000, help="Searches to average over.")] = 10,
    strategy: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="model (the default), random or exhaustive. Repeatable.")
    ] = None,
    warm: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Earlier results to start from. Repeatable.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run the search against a recorded space, and report the mean fraction of the optimum that it reaches."""
    from fusetune.search import STRATEGIES, Prior
    from fusetune.search.priors import nearest
    from fusetune.search.replay import scores, search_times

    counts = _counts(trials)
    names = list(dict.fromkeys(name.strip().lower() for given in strategy or ["model"] for name in given.split(",")))
    for name in names:
        if name not in STRATEGIES:
            raise unknown("strategy", name, STRATEGIES)
    recording = _read(file)
    if not any(recording.times.values()):
        raise InputError(f"every config in {file} failed, so it has no optimum")
    priors = [Prior(_read(path).times) for path in warm or ()]
    for path, prior in zip(warm or (), priors, strict=True):
        (carried,) = nearest([prior], recording.spaces, [])
        if recording.times.keys().isdisjoint(carried.times):
            say(f"warning: {path} has no config in common with {file}", err=True)

    results = {}
    for name in names:
        searches = (search_times(recording, counts[-1], strategy=name, seed=i, priors=priors) for i in range(seeds))
        results[name] = scores(recording, searches, counts)
    if as_json:
        pairs = ((name, pair) for name, row in results.items() for pair in zip(counts, row, strict=True))
        print_json([{"strategy": name, "trials": count, "score": score} for name, (count, score) in pairs])
    else:
        say(f"Fraction of the optimum reached, among {len(recording.times):,} configs (mean of {seeds} seeds)")
        rows = ([name, *(f"{score:.3f}" for score in row)] for name, row in results.items())
        print_table(["strategy", *(f">{count} trials" for count in counts)], rows)


def _read(path: Path) -> "Recording":
    from fusetune.search.recording import read_recording

    recording = read_recording(path)
    for warning in recording.warnings:
        say(f"warning: {warning}", err=True)
    return recording


def _counts(given: str) -> list[int]:
    try:
        counts = sorted({int(part) for part in given.split(",") if part.strip()})
    except ValueError:
        counts = []
    if not counts or counts[0] < 1:
        raise InputError(f"--trials takes positive whole numbers, such as 25,50,100, not {given!r:.50}")
    return counts
