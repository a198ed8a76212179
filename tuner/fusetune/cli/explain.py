"""`tune explain`."""

from typing import TYPE_CHECKING

import typer

from fusetune.cli.common import DEFAULT_DB, Db, Json, print_json, print_table, say
from fusetune.cli.planning import ANY_FLAG
from fusetune.cli.results import (
    Axes,
    DeviceName,
    EnvironmentName,
    KernelName,
    first_line,
    microseconds,
    read_filter,
    speedup,
)
from fusetune_core.lookup import MAX_DISTANCE
from fusetune_core.records import IMPLAUSIBLE
from fusetune_dashboards.units import moment

if TYPE_CHECKING:
    from fusetune.select import Answer, Explanation

MAX_SEARCHED = 10  # rows of configs that were not finalists, and again of failures; --json has them all


def register(app: typer.Typer) -> None:
    @app.command(context_settings=ANY_FLAG)
    def explain(
        context: typer.Context,
        words: Axes = None,
        kernel: KernelName = "",
        device: DeviceName = "",
        environment: EnvironmentName = "",
        db: Db = DEFAULT_DB,
        as_json: Json = False,
    ) -> None:
        """Say why a problem gets its config: the rivals, intervals, rules, fallback and staleness."""
        from fusetune.select import explain, look_up
        from fusetune.select.naming import one_study, unmeasured_study
        from fusetune.store import open_store

        with open_store(db) as store:
            catalog = store.catalog()
            where = read_filter(context, catalog, words, kernel, device, environment)
            if catalog.find(where):
                found = explain(store, one_study(catalog, where))
                return print_json(found.to_json()) if as_json else _print(found)
            study = unmeasured_study(catalog, where)
            answer = look_up(catalog, study)
        if as_json:
            place = {"problem": study.problem.to_json(), "device": study.device.to_json()}
            return print_json({**place, "decision": None, "candidates": [], "lookup": answer.to_json()})
        say(f"{study.problem}\non {study.device}\n\nThis shape was not measured.\n{_lookup(answer)}")


def _print(found: "Explanation") -> None:
    row, study, decision = found.row, found.row.study, found.row.decision
    say(f"{study.problem}\non {study.device}; {study.environment}\n")
    if row.stale:
        say(f"Stale: {row.stale}. An export leaves this result out.")
    if row.noise:
        say(f"Noisy: {row.noise}. Do not trust these figures. `tune run` times the problem again.")
    for flag, meaning in found.flags.items():
        say(f"{flag.capitalize()}: {meaning}.")
    if found.overruled:
        say(f"A newer round was noisy ({found.overruled}), so it does not decide.")
    if decision is None:
        say("No winner: no finished round has a config that may be used. `tune run` goes on from here.")
    else:
        say(f"Winner: {decision.winner}\nWhy: {decision.why}")
        over_default, over_torch = speedup(decision.over_default), speedup(decision.over_torch)
        say(f"Speed-up: {over_default} over the default, {over_torch} over eager PyTorch")
        if not decision.repeatable:
            say("Its runs differ bit for bit, so lookup skips it under torch.use_deterministic_algorithms.")
    for rule in found.rules:
        when, idle = moment(rule.created), f" ({why})" if (why := found.idle[rule.id]) else ""
        say(
            f"{rule.kind.capitalize()} {rule.id}{idle}: {rule.config}, by {rule.who} on {when}: {rule.reason}",
            verbatim=True,
        )
    searched = [each for each in found.candidates if each.verdict == "searched"]
    failed = [each for each in found.candidates if each.time is None]
    hidden = {each.config for each in searched[MAX_SEARCHED:] + failed[MAX_SEARCHED:]}
    print_table(
        [
            "config",
            "verdict",
            ">time (µs)",
            ">interval",
            ">time / winner's" if found.over_winner else ">time / best's",
            "note",
        ],
        (
            [
                f"{each.config}{' (default)' * (each.config == study.default)}",
                each.verdict + " (noisy)" * (each.noisy and each.verdict != IMPLAUSIBLE),
                microseconds(each.time.value if each.time else None),
                f"{microseconds(each.time.low)}–{microseconds(each.time.high)}" if each.time else "",
                speedup(each.ratio),
                first_line(each.message) or " ".join(flag for flag in each.flags if flag != each.verdict),
            ]
            for each in found.candidates
            if each.config not in hidden
        ),
    )
    if hidden:
        say(f"{len(hidden):,} more configs were tried; --json lists them.")
    if searched:
        say("A `searched` config was timed outside the deciding round, so its time is only a guide.")
    say(_lookup(found.answer))
    own = found.answer.entry if found.answer.source == "exact" and not row.stale else None
    if own and decision and own.config != decision.winner:
        say("That config ties with the winner, and other entries use it, so jobs compile one variant fewer.")
    if found.answer.entry and (fallback := found.answer.fallback):
        say(f"If that cannot compile or launch, the job falls back to {fallback}.")
    for other in found.others:
        if other.decision:
            place = f"{other.study.device}{f' (stale: {other.stale})' * bool(other.stale)}"
            time = f"{microseconds(other.decision.time.value)} µs{' (noisy)' * bool(other.noise)}"
            say(f"On {place}: {other.decision.winner}, {time}")


def _lookup(answer: "Answer") -> str:
    if answer.entry is None:
        return f"A job runs {answer.fallback}. No usable entry is within {MAX_DISTANCE:g} doublings of this shape."
    if answer.source == "exact":
        return f"A job gets this problem's own entry: {answer.entry.config}"
    if not answer.distance:
        return f"A job uses {answer.entry.config}, if it is valid here, from {answer.entry.problem}"
    return (
        f"A job uses {answer.entry.config}, if it is valid at this size, from the nearest shape "
        f"({answer.distance:.2f} doublings away): {answer.entry.problem}"
    )
