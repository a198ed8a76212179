"""Pins and bans. A rule is lifted, never deleted, so the record of who did what stays whole."""

import time

from sqlalchemy import Connection, func, insert, select, update

from fusetune.stats.verdict import REJECTED
from fusetune.store import codec, queries
from fusetune.store.database import Database
from fusetune.store.decisions import newest_ok_trial, redecide
from fusetune.store.errors import NotFound
from fusetune.store.schema import rules, studies, trials
from fusetune.store.types import Rule, check_text, study_id
from fusetune_core.errors import InputError
from fusetune_core.records import Study
from fusetune_core.table import Ban
from fusetune_core.types import Config, Device, Problem

MAX_REASON = 1000
MAX_NAME = 200


class Rules:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self, *, lifted: bool = False) -> list[Rule]:
        """The rules in force, newest first; with `lifted`, all that there ever were."""
        query = select(rules).order_by(rules.c.id.desc())
        with self._database.read() as connection:
            return [codec.rule_of(row) for row in connection.execute(query) if lifted or row.lifted is None]

    def pin(self, study: Study, config: Config, *, who: str, reason: str) -> Rule:
        """Makes `config` win this problem on this device, in each environment where it has an ok trial."""
        id_, problem, device = study_id(study), study.problem, study.device
        mine = trials.c.study_id == id_, trials.c.config == config.key
        with self._database.write() as connection:
            faulty = trials.c.status.in_(REJECTED), queries.live(connection, trials.c.run_id)
            if fault := connection.scalar(select(trials.c.status).where(*mine, *faulty)):
                raise InputError(f"cannot pin {config}: it was {fault} on {problem}")
            if newest_ok_trial(connection, id_, config) is None:
                raise InputError(f"cannot pin {config}: it has no ok trial on {problem}")
            for rule in queries.active_rules(connection, [problem.kernel]):
                if rule.covers(problem, device) and rule.kind == "pin":
                    _lift(connection, rule.id, who)
                elif rule.covers(problem, device) and rule.config == config:
                    raise InputError(f"cannot pin {config}: {rule.who} banned it ({rule.reason}). Undo ban {rule.id}")
            return _add(connection, "pin", Ban(problem.kernel, config, problem, device), who, reason)

    def ban(
        self,
        kernel: str,
        config: Config,
        *,
        problem: Problem | None = None,
        device: Device | None = None,
        who: str,
        reason: str,
    ) -> Rule:
        """Keeps `config` out of decisions and lookup, pinned or not. Banning it again returns the ban in force."""
        if problem is not None and problem.kernel != kernel:
            raise InputError(f"{problem} is not a problem of {kernel!r:.80}")
        scope = Ban(kernel, config, problem, device)
        with self._database.write() as connection:
            if connection.scalar(select(studies.c.id).where(studies.c.kernel == kernel).limit(1)) is None:
                raise NotFound(f"there are no results for the kernel {kernel!r:.80}")
            same = [r for r in queries.active_rules(connection, [kernel]) if r.kind == "ban" and r.ban == scope]
            return same[0] if same else _add(connection, "ban", scope, who, reason)

    def lift(self, id_: int, *, who: str) -> Rule:
        """Undoes a pin or a ban. Lifting it again changes nothing."""
        with self._database.write() as connection:
            if (rule := _get(connection, id_)).lifted is None:
                _lift(connection, id_, who)
                _apply(connection, rule)
            return _get(connection, id_)


def _get(connection: Connection, id_: int) -> Rule:
    row = connection.execute(select(rules).where(rules.c.id == id_)).first() if 0 < id_ < 2**31 else None
    if row is None:
        raise NotFound(f"there is no pin or ban {id_}")
    return codec.rule_of(row)


def _add(connection: Connection, kind: str, scope: Ban, who: str, reason: str) -> Rule:
    id_ = (connection.scalar(select(func.max(rules.c.id))) or 0) + 1
    connection.execute(
        insert(rules).values(
            id=id_,
            kind=kind,
            kernel=scope.kernel,
            config=scope.config.key,
            problem=scope.problem.key if scope.problem else None,
            device=scope.device.key if scope.device else None,
            reason=check_text("the reason", reason, MAX_REASON),
            who=check_text("the person's name", who, MAX_NAME),
            created=time.time(),
        )
    )
    rule = _get(connection, id_)
    _apply(connection, rule)
    return rule


def _lift(connection: Connection, id_: int, who: str) -> None:
    who = check_text("the person's name", who, MAX_NAME)
    connection.execute(update(rules).where(rules.c.id == id_).values(lifted=time.time(), lifted_by=who))


def _apply(connection: Connection, rule: Rule) -> None:
    """Decides again each study that the rule can have changed."""
    active = queries.active_rules(connection, [rule.kernel])
    scope = select(studies.c.id).where(studies.c.kernel == rule.kernel)
    if rule.device is not None:
        scope = scope.where(studies.c.device == rule.device.key)
    if rule.problem is not None:
        scope = scope.where(studies.c.problem == rule.problem.key)
    else:
        in_round = trials.c.study_id == studies.c.id, trials.c.round_id.is_not(None)
        finalist = select(trials.c.seq).where(*in_round, trials.c.config == rule.config.key).exists()
        pinned = [pin.problem.key for pin in active if pin.kind == "pin" and pin.problem and pin.config == rule.config]
        scope = scope.where(finalist | studies.c.problem.in_(pinned))
    redecide(connection, connection.scalars(scope).all(), active, queries.take_numbers(connection, 1)[0])
