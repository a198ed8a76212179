"""Storing and copying benchmarks' comparisons, and databases from before there were any."""

import json
from dataclasses import replace

import pytest

from fusetune.store import Added, Batch, NotFound, open_store, versions, wire
from fusetune.store.merging import merge
from fusetune_core.errors import InputError
from fusetune_core.fields import MAX_TEXT
from fusetune_core.records import UNCHECKED
from support import history
from support.released import write_released

TIMES = {"torch": 2e-5, "mine": 1e-5, "bad": "wrong"}
SHA = history.make_commit(0).sha


def test_a_comparison_is_stored_once_and_whole(store):
    run, point = history.make_run(), {"z": 1, "a/b": 'x"\0é', "m": 0.5, "flag": True}
    clean = history.make_comparison(run, TIMES, point, yardstick=(1e-3,) * 12, bytes=8, flops=0)
    dirty = history.make_comparison(run, TIMES, commit=history.make_commit(0, dirty=True))
    batch = Batch([run], comparisons=[clean, dirty, clean, history.make_comparison(run, TIMES, commit=1)])
    assert store.ingest(wire.load_batch(wire.dump_batch(batch))) == Added(runs=1, trials=9, duplicates=3)
    assert store.ingest(batch) == Added(duplicates=12)
    found = store.benchmarks.at_commit(SHA)
    assert found == [(clean, run), (dirty, run)]
    assert list(found[0][0].point) == list(point)
    assert (store.run(run.id).trials, store.outbox.unsent_trials("server")) == (9, 9)
    with pytest.raises(InputError, match="neither in the batch nor"):
        store.ingest(Batch(comparisons=[history.make_comparison(history.make_run(), TIMES)]))
    with pytest.raises(NotFound):
        store.benchmarks.get("\0")


def test_importing_copies_comparisons_in_small_batches(store, run, other):
    made = [history.make_comparison(run, TIMES, {"n": n, "dtype": "fp32"}) for n in range(5)]
    long = replace(made[0].trials[0], message="x" * 2 * MAX_TEXT, notes={UNCHECKED: "y" * 2 * MAX_TEXT})
    store.ingest(Batch(comparisons=[*made, replace(made[0], id="long", trials=(long,))]))
    history.fill(store, 1, 4)
    assert [batch.trial_count for batch in store.outbox.batches(7)] == [4, 6, 6, 4]
    assert [len(batch.comparisons) for batch in store.outbox.batches(1) if batch.comparisons] == [1] * 6
    for batch in store.outbox.batches(7):
        other.ingest(wire.load_batch(wire.dump_batch(batch)))
    assert other.benchmarks.at_commit(SHA) == store.benchmarks.at_commit(SHA)
    assert other.benchmarks.series() == store.benchmarks.series()
    for expected in (20, 0):
        ((_, added),) = merge(f"{other.name}.copy", [other.name])
        assert added.trials == expected


def test_a_batch_names_comparisons_only_if_it_has_some():
    assert "comparisons" not in json.loads(wire.dump_batch(Batch([history.make_run()])))


def test_a_database_from_before_benchmarks_is_read_as_it_is_and_upgraded_by_a_writer(database_url):
    write_released(database_url)

    def version(store):
        with store._database.read() as connection:
            return versions.stored_version(connection, "")

    with open_store(database_url) as reader:
        assert (reader.benchmarks.at_commit(SHA), reader.benchmarks.series()) == ([], [])
        assert sum(batch.trial_count for batch in reader.outbox.batches()) == reader.outbox.unsent_trials("y") == 8
        assert version(reader) == "0001"
        with open_store(database_url, write=True) as writer:
            run = history.make_run()
            writer.ingest(Batch([run], comparisons=[history.make_comparison(run, TIMES)]))
        assert version(reader) == "0002"
        assert len(reader.benchmarks.at_commit(SHA)) == 1
        assert [row.trials for row in reader.catalog().rows] == [4, 4]
