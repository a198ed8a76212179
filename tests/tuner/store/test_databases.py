"""Opening databases, sharing them, and what happens when they or their users die."""

import contextlib
import os
import socket
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from fusetune.select import build_table
from fusetune.store import StoreError, open_store, schema, sqlite, versions
from fusetune_core.errors import InputError
from support import history
from support.postgres import require_postgres

TESTS = Path(__file__).parents[2]

WRITER = """
import resource, sys
from fusetune.store import StoreError, open_store
from support.history import DEFAULT, make_run, make_study, make_trial

url, count, wal, limit = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "wal", int(sys.argv[4])
print("ready", flush=True)
sys.stdin.readline()
with open_store(url, create=True, wal=wal) as store:
    if limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    run = make_run()
    try:
        store.add_run(run)
        for _ in range(count):
            trial = make_trial(run, DEFAULT, samples=500)
            store.add_trial(make_study(), trial)
            print(trial.id, flush=True)
    except StoreError as error:
        sys.exit(str(error))
"""


@contextlib.contextmanager
def writers(number, url, count, wal=True, limit=0):
    """Processes that all open the database at the same moment, and print the id of each trial that they store."""
    command = [sys.executable, "-c", WRITER, str(url), str(count), "wal" * wal, str(limit)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(subprocess.Popen(command, cwd=TESTS, text=True, **pipes)) for _ in range(number)]
        for process in started:
            stack.callback(process.kill)
            assert process.stdout.readline() == "ready\n", process.stderr.read()
        for process in started:
            print(file=process.stdin, flush=True)
        yield started


def stored_ids(url):
    with open_store(url) as store:
        ids = [trial.id for trial in store.trials(history.make_study())]
        assert store.catalog().rows[0].trials == len(ids)
        return ids


def sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def test_processes_create_and_share_one_database(database_url):
    with writers(3, database_url, 10) as processes:
        outputs = [process.communicate() for process in processes]
    assert [error for _, error in outputs] == [""] * 3
    assert sorted(stored_ids(database_url)) == sorted(id_ for printed, _ in outputs for id_ in printed.split())


@pytest.mark.parametrize("wal", [True, False])
def test_a_killed_writer_loses_nothing_committed(tmp_path, wal):
    with writers(1, tmp_path / "a.db", 10**6, wal) as (process,):
        printed = [process.stdout.readline().strip() for _ in range(10)]
    assert stored_ids(tmp_path / "a.db")[:10] == printed


@pytest.mark.parametrize("wal", [True, False])
def test_a_full_disk_is_explained_and_loses_nothing(tmp_path, wal):
    with writers(1, tmp_path / "a.db", 10**6, wal, limit=400_000) as (process,):
        printed, error = process.communicate()
    assert "the disk is full" in error and "Traceback" not in error
    assert stored_ids(tmp_path / "a.db") == printed.split() != []
    with open_store(tmp_path / "a.db", write=True) as store:
        history.fill(store, 1)


def test_a_store_outlives_a_postgres_crash(postgres):
    with open_store(postgres.new_schema(), create=True) as store:
        history.fill(store, 2)
        postgres.kill()
        try:
            with pytest.raises(StoreError) as caught:
                history.fill(store, 1, first=2)
        finally:
            postgres.start()
        assert postgres.password not in str(caught.value)
        history.fill(store, 1, first=2)
        assert [row.trials for row in store.catalog().rows] == [12] * 3


def test_the_migrations_give_the_schema(store):
    with store._database.read() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": versions.VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == versions.VERSIONS[-1]


@pytest.mark.parametrize("version", versions.VERSIONS)
def test_a_database_of_each_version_still_works(tmp_path, version):
    fixtures = Path(__file__).with_name("fixtures")
    sql(tmp_path / "old.db", (fixtures / f"{version}.sql").read_text(encoding="utf-8"))
    with open_store(tmp_path / "old.db", write=True) as store:
        table = build_table(store)
        assert [(entry.config, entry.pinned) for entry in table.entries] == [
            (history.TORCH, True),
            (history.DEFAULT, False),
        ]
        assert store.releases.content(store.releases.get("v1")) == table.dumps().encode()
        assert sum(store.ingest(batch).duplicates for batch in store.outbox.batches()) == 8 + 5 * (version > "0001")
        history.fill(store, 1, seed=1)
        assert [row.trials for row in store.catalog().rows] == [16, 4]


def make_ours(path):
    with open_store(path, create=True) as store:
        history.fill(store, 1)


def make_newer(path):
    make_ours(path)
    sql(path, "UPDATE fusetune_version SET version_num = '9999'")


def make_truncated(path):
    make_ours(path)
    os.truncate(path, 5000)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("kernel: rope\n" * 100), "not a fusetune database"),
        (lambda path: sql(path, "CREATE TABLE invoices (id)"), "not a fusetune database.*invoices"),
        (make_newer, "newer fusetune"),
        (make_truncated, "damaged or truncated"),
        (lambda path: make_ours(path) or path.chmod(0o444), "read-only"),
    ],
)
def test_a_file_that_cannot_be_used_is_left_alone(tmp_path, make, message):
    path = tmp_path / "a.db"
    make(path)
    before = path.read_bytes()
    with pytest.raises(InputError, match=message):
        open_store(path, create=True)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_places_that_hold_no_database(tmp_path):
    (tmp_path / "empty.db").touch()
    for place, create, message in [
        (tmp_path / "none.db", False, "there is no database"),
        (tmp_path / "empty.db", False, "holds no results"),
        (tmp_path / "no" / "a.db", True, "does not exist"),
        (tmp_path, True, "a folder"),
        (tmp_path / ("x" * 300), True, "too long"),
        ("", True, "empty"),
    ]:
        with pytest.raises(InputError, match=message):
            open_store(place, create=create)
    assert [path.name for path in tmp_path.iterdir()] == ["empty.db"]


@pytest.mark.parametrize("wal", [True, False])
def test_a_read_only_archive_can_be_read(tmp_path, wal):
    path = tmp_path / "odd ?#%41 name.db"
    with open_store(path, create=True, wal=wal) as store:
        history.fill(store, 1)
    path.chmod(0o444)
    tmp_path.chmod(0o555)
    try:
        with open_store(path) as store:
            assert len(build_table(store).entries) == 1
        assert list(tmp_path.iterdir()) == [path]
    finally:
        tmp_path.chmod(0o755)


@pytest.mark.parametrize(("kind", "wal", "used"), [("ext4", True, True), ("ext4", False, False), ("nfs4", True, False)])
def test_a_log_is_kept_only_on_a_local_disk(tmp_path, monkeypatch, kind, wal, used):
    monkeypatch.setattr(sqlite, "filesystem", lambda path: kind)
    with open_store(f"sqlite:///{tmp_path}/a.db", create=True, wal=wal) as store:
        history.fill(store, 1)
        assert (tmp_path / "a.db-wal").exists() == used


def test_the_innermost_mount_gives_the_filesystem(tmp_path):
    (tmp_path / "mounts").write_text("/dev/a / ext4 rw 0 0\nhost:/x /my\\040work lustre rw 0 0\n")
    found = [sqlite.filesystem(Path(path), tmp_path / "mounts") for path in ("/my work/a/b.db", "/my workshop/b.db")]
    assert found == ["lustre", "ext4"]


def test_a_postgres_database_that_cannot_be_used(postgres):
    foreign, newer, frozen = (postgres.new_database() for _ in range(3))
    postgres.execute("CREATE TABLE invoices (id int)", foreign)
    make_ours(newer)
    postgres.execute("UPDATE fusetune_version SET version_num = '9999'", newer)
    make_ours(frozen)
    postgres.execute(f"ALTER DATABASE {frozen.rpartition('/')[2]} SET default_transaction_read_only = on")
    wrong = foreign.replace(postgres.password, postgres.password + "x")
    cases = {foreign: "not a fusetune", newer: "newer", frozen: "read-only", wrong: "password", foreign + "x": "exist"}
    for url, message in cases.items():
        with pytest.raises(InputError, match=message) as caught:
            open_store(url, create=True)
        assert postgres.password not in str(caught.value)
    open_store(frozen.replace("postgresql:", "postgres:")).close()


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:s3cret@127.0.0.1:{port}/db",
        "postgresql://me@127.0.0.1:{port}/db?password=s3cret",
        "postgresql://me:a@s3cret@127.0.0.1:{port}/db",
        "postgresql://me:s3cret@127.0.0.1:port/db",
        "postgresql:/me:s3cret@127.0.0.1:{port}/db",
        "mysql://me:s3cret@127.0.0.1:{port}/db",
        "me:s3cret@127.0.0.1:{port}/db",
        "host=127.0.0.1 port={port} password=s3cret",
    ],
)
def test_a_password_never_reaches_a_message(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(InputError) as caught:
            open_store(url.format(port=closed.getsockname()[1]), create=True)
    assert "s3cret" not in str(caught.value)
    assert list(tmp_path.iterdir()) == []


def test_ci_fails_without_postgres(monkeypatch):
    monkeypatch.setattr("support.postgres.programs", lambda: None)
    for value, outcome in (("true", pytest.fail), ("", pytest.skip)):
        monkeypatch.setenv("CI", value)
        with pytest.raises(outcome.Exception):
            require_postgres()
