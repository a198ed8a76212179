"""The plans of `tune run --stale` and `--uncovered`, which come from a database or a server and not from a spec."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Collection, Sequence
from functools import cache
from typing import TYPE_CHECKING

import typer

from fusetune.cli.common import say
from fusetune.cli.planning import choices_of, kernel_references, options_of, plan_from, scratch_folder, trust_of
from fusetune.cli.results import whoami
from fusetune.plan.jobs import Plan, Tuned
from fusetune.plan.parsing import parse_words
from fusetune_core.errors import FusetuneError, InputError
from fusetune_core.origins import Origin
from fusetune_core.types import Device

if TYPE_CHECKING:
    from fusetune.cli.run import Opener
    from fusetune.plan.stale import EnvironmentOf


def upkeep_plan(context: typer.Context, names: Sequence[str], opener: Opener, db: str) -> Plan:
    """The plan for the devices that `names` gives, or for a cluster's. Its notes are printed, and it may be empty."""
    from fusetune.sweep.outcomes import Silent

    asked = context.params
    with contextlib.ExitStack() as stack:
        workers = cache(lambda: stack.enter_context(opener(Silent(), math.inf)))  # they start only if they are needed
        found = _devices_here(names) if asked["ray"] is None else [worker.device for worker in workers()]
        devices = list(dict.fromkeys(found))
        if asked["stale"]:
            plan = _stale(context, devices, db, lambda *where: workers()[0].study(*where).environment)
        else:
            plan = _uncovered(context, devices)
    if not plan.jobs:
        which = "Nothing that matches the flags" if asked["words"] or asked["kernels"] else "Nothing"
        state = "stale" if asked["stale"] else "uncovered"
        say(f"{which} is {state} on {' or '.join(map(str, devices))}.", err=asked["as_json"])
    return plan


def _devices_here(names: Sequence[str]) -> list[Device]:
    import torch

    from fusetune.measure import Worker, has_device, visible_devices
    from fusetune_kernels.runtime.devices import describe_device

    names = [Worker(name).name for name in names] or visible_devices()
    if missing := [name for name in names if not has_device(name)]:
        raise InputError(f"this machine has no {missing[0]}")
    return [describe_device(torch.device(name)) for name in names]


def _stale(context: typer.Context, devices: Collection[Device], db: str, environment_of: EnvironmentOf) -> Plan:
    """What is stale for these devices, in the database or on the server. With a server, the database may be new."""
    from fusetune.plan.origins import Finder
    from fusetune.plan.stale import plan_stale
    from fusetune.remote import Client, Unreachable
    from fusetune.store import open_store

    asked, databases, origins = context.params, [], list[Origin]()
    if not asked["server"] or "://" in db or os.path.exists(os.path.expanduser(db)):
        with open_store(db) as store:
            rows = [row for row in store.catalog().rows if row.decision]
            origins = store.recordings.origins.all()
        own = (row for row in rows if row.study.device in devices)
        databases.append([Tuned(r.study.problem, r.study.device, r.study.environment, bool(r.stale)) for r in own])
        if rows and not databases[0]:
            others = sorted({str(row.study.device) for row in rows})
            say(f"{store.name} has winners only for {', '.join(others):.500}.", err=True)
    if asked["server"]:
        try:
            with Client(asked["server"]) as client:
                databases.append([each for device in devices for each in client.winners(device)])
        except Unreachable as error:
            if not databases:
                raise
            say(f"warning: {error}. Only what is stale in the local database is tuned", err=True)
    finder = Finder(origins, whoami(), trust_of(context), choices_of(context), scratch_folder(context))
    kernels, flags = kernel_references(asked["kernels"]), parse_words(asked["words"] or ())[1]
    plan = plan_stale(databases, finder, environment_of, kernels, flags, options_of(context))
    for note in plan.notes:
        say(note, err=True)
    if plan.left_out and not plan.jobs:
        raise FusetuneError("none of the stale problems can be tuned again")
    return plan


def _uncovered(context: typer.Context, devices: Collection[Device]) -> Plan:
    """What jobs called on these devices that the server's live release has no entry for."""
    from fusetune.remote import Client

    asked, path = context.params, scratch_folder(context) / "uncovered.jsonl"
    with Client(asked["server"]) as client:
        if not path.write_bytes(b"".join(map(client.uncovered, devices))):
            if elsewhere := client.count_uncovered():
                say(f"Uncovered problems of other devices: {elsewhere:,}. See {client.url}/uncovered", err=True)
            return Plan([])
    return plan_from(context, [str(path), *(asked["words"] or ())], asked["kernels"], None)
