"""`tune pin` and `tune ban`."""

from typing import TYPE_CHECKING, Annotated

import typer

from fusetune.cli.common import DEFAULT_DB, Db, Json, print_json, print_table, say
from fusetune.cli.planning import ANY_FLAG
from fusetune.cli.results import DeviceName, KernelName, read_words, whoami
from fusetune_core.errors import InputError
from fusetune_dashboards.units import moment

if TYPE_CHECKING:
    from fusetune.store import Catalog, Filter, Rule, Store

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [--AXIS VALUE]...",
        help="A config as `tune show` prints it, in quotes, and the axes of a problem. With none, list those in force.",
        show_default=False,
    ),
]
Reason = Annotated[str, typer.Option("--reason", metavar="TEXT", help="Why. It is required, and kept with your name.")]
Undo = Annotated[int | None, typer.Option("--undo", metavar="ID", help="Lift the one with this id.")]

_HELP = {
    "pin": "Make a config win one problem on one device, whatever the timings say.",
    "ban": "Keep a config out of tables and lookup: for a whole kernel, or with axes for one problem.",
}


def register(app: typer.Typer) -> None:
    for kind in _HELP:
        _register(app, kind)


def _register(app: typer.Typer, kind: str) -> None:
    @app.command(kind, help=_HELP[kind], context_settings=ANY_FLAG)
    def command(
        context: typer.Context,
        words: Words = None,
        kernel: KernelName = "",
        device: DeviceName = "",
        reason: Reason = "",
        undo: Undo = None,
        db: Db = DEFAULT_DB,
        as_json: Json = False,
    ) -> None:
        from fusetune.select.overruling import displaced
        from fusetune.store import open_store

        if undo is not None and (words or kernel or device or reason):
            raise InputError("--undo takes only an id")
        listing = undo is None and not (words or reason)
        with open_store(db, write=not listing) as store:
            catalog = store.catalog()
            config, where = read_words(context, catalog, words, kernel, device)
            if listing:
                return _list(kind, catalog, where, as_json)
            if undo is not None:
                if not any(rule.id == undo and rule.kind == kind for rule in store.rules.all(lifted=True)):
                    raise InputError(f"there is no {kind} {undo}. `tune {kind}` lists them")
                rule = store.rules.lift(undo, who=whoami())
            elif config is None:
                raise InputError(f'name the config, as in: tune {kind} "torch" --kernel rope --reason "..."')
            elif not reason.strip():
                raise InputError(f"a {kind} needs --reason, so that others know why it is there")
            else:
                rule = (_pin if kind == "pin" else _ban)(store, catalog, where, config, reason)
        for warning in [] if rule.lifted else displaced(catalog.rules, kind, rule.ban):
            say(f"warning: {warning}", err=True, verbatim=True)
        if as_json:
            return print_json(rule.to_json())
        say(f"{'Lifted' if rule.lifted else 'Added'} {kind} {rule.id}: {rule.config} for {' on '.join(_scope(rule))}")
        say("It reaches jobs with the next `tune export` or `tune publish`.")


def _pin(store: "Store", catalog: "Catalog", where: "Filter", config: str, reason: str) -> "Rule":
    from fusetune.select.naming import one_study, parse_config

    study = one_study(catalog, where).study
    return store.rules.pin(study, parse_config(config, [study]), who=whoami(), reason=reason)


def _ban(store: "Store", catalog: "Catalog", where: "Filter", text: str, reason: str) -> "Rule":
    from fusetune.select.naming import one_study, parse_config

    problem = one_study(catalog, where, any_device=True).study.problem if where.axes else None
    studies = [row.study for row in catalog.find(where) if problem in (None, row.study.problem)]
    kernels, devices = {study.problem.kernel for study in studies}, {study.device for study in studies}
    if len(kernels) > 1:
        raise InputError(f"choose a kernel with --kernel: {', '.join(sorted(kernels))}")
    if where.device and len(devices) > 1:
        raise InputError(f"--device {where.device} matches several: {', '.join(sorted(map(str, devices)))}")
    config, device = parse_config(text, studies), devices.pop() if where.device else None
    return store.rules.ban(kernels.pop(), config, problem=problem, device=device, who=whoami(), reason=reason)


def _list(kind: str, catalog: "Catalog", where: "Filter", as_json: bool) -> None:
    from fusetune.select.overruling import why_idle

    devices = {None, *catalog.facets(where).devices.values()}
    rules = [r for r in catalog.rules if r.kind == kind and where.kernel in ("", r.kernel) and r.device in devices]
    idle = {rule.id: why_idle(catalog, rule) for rule in rules}
    if as_json:
        print_json([{**rule.to_json(), "idle": idle[rule.id]} for rule in rules])
    elif not rules:
        say(f"No {kind}s are in force.")
    else:
        print_table(
            [">id", "config", "for", "on", "who", "when", "reason"],
            ([rule.id, rule.config, *_scope(rule), rule.who, moment(rule.created), rule.reason] for rule in rules),
        )
        for id_, why in idle.items():
            if why:
                say(f"Pin {id_} is {why}.")


def _scope(rule: "Rule") -> tuple[str, str]:
    return str(rule.problem or f"all of {rule.kernel}"), str(rule.device or "every device")
