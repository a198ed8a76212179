"""Pruning, backups and restoring."""

import stat

import pytest
from sqlalchemy import select

from fusetune.remote import tokens
from fusetune.select import build_table
from fusetune.store import Batch, Filter, Findings, StoreError, backup, open_store, schema
from fusetune.store.database import is_current
from fusetune.store.flags import flagged
from fusetune.store.merging import merge
from fusetune.store.pruning import prune
from fusetune_core.errors import InputError
from support import history
from support.history import EPOCH, NEWER_ENVIRONMENT
from support.released import write_released

WHO = {"who": "ops", "reason": "a reason"}
OLD = Filter(environment="aaaaaaaaaaaa")


@pytest.fixture
def months(store):
    """Three problems, tuned twice in an old environment and three times in the current one."""
    for week in range(5):
        environment = history.ENVIRONMENT if week < 2 else NEWER_ENVIRONMENT
        studies = history.fill(store, 3, environment=environment, started=EPOCH + 1000 * week, seed=week)
    store.releases.publish(build_table(store), reviewed_against=None, who="ops")
    return studies


def contents(store):
    with store._database.read() as connection:
        tables = schema.metadata.sorted_tables
        return {t.name: sorted(map(tuple, connection.execute(select(t))), key=repr) for t in tables}


def answers(store):
    return build_table(store).dumps(), build_table(store, OLD).dumps(), store.history("rope")


def test_pruning_drops_samples_and_changes_no_answer(store, database_url, months, other):
    before, whole = answers(store), contents(store)
    planned = prune(store, dry_run=True)
    assert contents(store) == whole
    assert prune(store) == planned and prune(store).trials == 0

    def samples(tables):
        return sum(len(row[-1]) // 8 for row in tables["trials"])

    assert samples(whole) - samples(contents(store)) == planned.samples > samples(whole) / 2
    assert planned.stale > 0 and planned.superseded > 0
    assert {name for name, rows in contents(store).items() if rows != whole[name]} == {"trials", "verdicts"}
    merge(other.name, [database_url])  # which decides everything again from what is left
    assert answers(store) == answers(other) == before


def test_rules_and_retracting_the_newest_run_decide_as_they_would_have(store, database_url, months, other):
    searched = next(trial.config for trial in store.trials(months[0]) if trial.samples)
    merge(other.name, [database_url])
    for each in (store, other):
        each.rules.pin(months[0], searched, **WHO)
    prune(store)
    for each in (store, other):
        each.rules.ban("rope", each.decision(months[1]).winner, **WHO)
        each.retractions.retract(each.runs().items[0].run.id, **WHO)
    assert answers(store) == answers(other)


def test_a_pruned_round_that_comes_to_decide_says_so_and_exports_no_figure(other):
    run = history.make_run()
    times = {history.DEFAULT: 2e-5, history.TORCH: 1e-5}
    other.ingest(Batch([run], [Findings(history.make_study(), rounds=[history.make_round(run, times, created=1)])]))
    later = [history.make_run(started=EPOCH + place) for place in (1, 2)]
    for each in later:
        round_ = history.make_round(each, times, created=each.started)
        other.ingest(Batch([each], [Findings(history.make_study(), rounds=[round_])]))
    assert prune(other).trials == 2
    for each in later:
        other.retractions.retract(each.id, **WHO)
    [entry] = build_table(other).entries
    assert (entry.config, entry.time_us) == (history.TORCH, None)
    assert list(flagged(other).of(other.catalog().rows[0])) == ["pruned"]


def test_what_is_unsent_retracted_or_still_being_searched_stays_whole(other):
    [study] = history.fill(other, 1)
    other.outbox.mark_sent("server", 0)
    assert prune(other).trials == 0 < prune(other).unsent
    other.outbox.mark_sent("server", 10**6)
    history.fill(other, 1, seed=1, started=EPOCH + 100)
    other.retractions.retract(bad := other.runs().items[0].run.id, **WHO)
    other.add_trial(study, searching := history.make_trial(other.runs().items[1].run, history.DEFAULT))
    assert prune(other).trials > 0
    other.retractions.undo(bad, who="ops")
    ok = [trial for trial in other.trials(study) if trial.samples]
    assert {len(trial.samples) for trial in ok if trial.run_id == bad or trial == searching} == {12}
    assert searching in ok


def test_a_backup_holds_everything_and_restores_into_either_database(store, database_url, months, postgres, tmp_path):
    store.rules.ban("rope", history.TORCH, **WHO)
    store.retractions.retract(store.runs().items[0].run.id, **WHO)
    tokens.create(store, "node", "submit")
    (file := tmp_path / "kept" / "backup.db").parent.mkdir()
    counts = backup.back_up(database_url, str(file))
    assert counts["trials"] == 180 and stat.S_IMODE(file.stat().st_mode) == 0o600
    assert list(file.parent.iterdir()) == [file]
    for target in (str(tmp_path / "restored.db"), postgres.new_schema()):
        backup.restore(str(file), target)
        with open_store(target, write=True) as restored:
            assert contents(restored) == contents(store)
            history.fill(restored, 1, seed=9)
            assert sum(row.trials for row in restored.catalog().rows) == 180 - 36 + 12
        with pytest.raises(InputError, match="is not empty"):
            backup.restore(str(file), target)


def test_a_backup_is_of_one_moment_while_a_writer_goes_on(store, database_url, months, tmp_path, monkeypatch):
    before, insert, seeds = contents(store), backup.insert, iter(range(10, 100))

    def busy(table):
        history.fill(store, 1, seed=next(seeds))
        return insert(table)

    monkeypatch.setattr(backup, "insert", busy)
    backup.back_up(database_url, str(tmp_path / "backup.db"))
    with open_store(tmp_path / "backup.db") as copy:
        assert contents(copy) == before != contents(store)


def test_a_backup_of_the_last_release_s_database_leaves_it_as_it_was(database_url, tmp_path):
    write_released(database_url)
    backup.back_up(database_url, str(tmp_path / "backup.db"))
    with open_store(database_url) as old, old._database.read() as connection:
        assert not is_current(connection)
    with open_store(database_url, write=True) as migrated, open_store(tmp_path / "backup.db") as copy:
        assert contents(copy) == contents(migrated)


def test_a_backup_replaces_only_an_earlier_one_and_only_when_it_is_whole(other, tmp_path, monkeypatch):
    history.fill(other, 1)
    notes, file = tmp_path / "notes.txt", tmp_path / "backup.db"
    notes.write_text("some notes\n" * 100)
    backup.back_up(other.name, str(file))
    for target, replace, message in [
        (other.name, True, "the database itself"),
        (f"{other.name}-wal", True, "part of it"),
        (file, False, "--force"),
        (notes, True, "not a fusetune database"),
        (tmp_path / "missing" / "backup.db", False, "cannot write"),
        ("postgresql://host/db", False, "SQLite file"),
    ]:
        with pytest.raises(InputError, match=message):
            backup.back_up(other.name, str(target), replace=replace)

    def full(_):
        raise StoreError("the disk is full")

    before = {path: path.read_bytes() for path in (notes, file)}
    monkeypatch.setattr(backup, "insert", full)
    with pytest.raises(StoreError):
        backup.back_up(other.name, str(file), replace=True)
    assert {path: path.read_bytes() for path in before} == before and not list(tmp_path.glob(".*"))
