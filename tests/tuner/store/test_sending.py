import functools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from fusetune.select import build_table, explain, layout_costs, summarize
from fusetune.store import Batch, Build, open_store, wire
from fusetune.store.wire import dump_batch, load_batch
from fusetune_core.errors import InputError
from support import history
from support.history import DEFAULT, make_run, make_study, make_trial

STUDY = make_study()
BUILD = Build(STUDY.problem, "sm_90", STUDY.environment, DEFAULT, "ok", registers=32)


def send(source, target, limit=1000):
    added = []
    while outgoing := source.outbox.unsent("server", limit):
        added.append(target.ingest(load_batch(dump_batch(outgoing.batch))))
        source.outbox.mark_sent("server", outgoing.cursor)
    return added


def everything(store):
    rows = store.catalog().rows
    return [row.to_json() for row in rows], list(store.trial_rows([row.id for row in rows])), store.runs().items


@pytest.mark.parametrize("limit", [1, 9, 1000])
def test_every_trial_is_sent_exactly_once(store, other, limit):
    history.fill(store, 3)
    store.add_builds([BUILD])
    assert store.outbox.unsent_trials("server") == 36
    added = send(store, other, limit)
    assert (sum(each.trials for each in added), sum(each.duplicates for each in added)) == (36, 0)
    assert everything(other) == everything(store)
    assert other.builds(STUDY.problem, "sm_90", STUDY.environment) == [BUILD]
    assert (store.outbox.unsent_trials("server"), store.outbox.unsent_trials("another")) == (0, 36)
    store.outbox.mark_sent("server", 0)
    assert sum(each.trials for each in send(store, other)) == 0


def test_progress_and_late_trials_follow(store, other, run):
    store.add_trial(STUDY, make_trial(run, DEFAULT))
    send(store, other)
    store.set_progress(run.id, planned=4, done=4, finished=True)
    send(store, other)
    assert other.run(run.id).state == "finished"
    store.add_trial(STUDY, make_trial(run, DEFAULT, created=1.0))
    assert [each.trials for each in send(store, other)] == [1]


def test_long_trials_are_split_to_fit_a_request(store, run):
    for _ in range(4):
        store.add_trial(STUDY, make_trial(run, DEFAULT, samples=50_000))
    batch = store.outbox.unsent("server").batch
    assert batch.trial_count == 3
    assert len(dump_batch(batch)) < wire.MAX_BYTES


def test_sixteen_senders_lose_and_double_nothing(store, database_url):
    def node(seed):
        with open_store(database_url, write=True) as own:
            batches = [*history.sweep(2, 6, seed=seed, per_batch=1)] * 2
            return sum((own if seed % 2 else store).ingest(batch).trials for batch in batches)

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(node, range(16))) == [12] * 16
    assert [row.trials for row in store.catalog().rows] == [96, 96]
    assert [row.decision.round_id for row in store.catalog().rows] == [
        store.rounds(row.id)[-1].id for row in store.catalog().rows
    ]


@functools.cache
def valid():
    (batch,) = history.sweep(1, 4, samples=8)
    return dump_batch(Batch(batch.runs, batch.findings, batch.progress, [BUILD]))


def changed(path, value):
    data = holder = json.loads(valid())
    for step in path[:-1]:
        holder = holder[step]
    holder[path[-1]] = value
    return json.dumps(data)


TRIAL = ("studies", 0, "rounds", 0, "trials", 0)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"", "Invalid JSON"),
        (b"[" * 100_000, "Invalid JSON"),
        (b" " * (wire.MAX_BYTES + 1), "larger than the limit"),
        (changed(["format"], 2), "newer format"),
        (changed(["extra"], 1), "extra"),
        (changed([*TRIAL, "status"], "crash"), "a failed one has none"),
        (changed([*TRIAL, "samples"], [1e-5]), "equally many"),
        (changed([*TRIAL, "samples", 0], float("nan")), "trials.0.samples.0"),
        (changed([*TRIAL, "samples", 0], "1"), "samples.0"),
        (changed([*TRIAL, "id"], "a/b"), "id"),
        (changed(["studies", 0, "bytes"], 2**63), "bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_bad_batch_names_its_fault(raw, message):
    with pytest.raises(InputError, match=message):
        load_batch(raw)


def leaves(data, path=()):
    if isinstance(data, dict) and data:
        return [leaf for key, value in data.items() for leaf in leaves(value, (*path, key))]
    return leaves(data[0], (*path, 0)) if isinstance(data, list) and data else [path]


def test_whatever_is_accepted_can_be_stored_and_shown(store):
    accepted = 0
    for path in leaves(json.loads(valid())):
        for value in (None, "\0", "\ud800", 0, 1e-12, 1e6, 2**63 - 1, 1e308):
            raw = (
                changed(path, value)
                .replace('id": "', f'id": "{accepted}')
                .replace('"source": "', f'"source": "{accepted}')
            )
            try:
                store.ingest(load_batch(raw))
            except InputError:
                continue
            accepted += 1
    rows = store.catalog().rows
    assert accepted > 50
    views = [*summarize(rows), *layout_costs(rows), *store.runs().items, *(explain(store, row) for row in rows[::5])]
    json.dumps([view.to_json() for view in views], allow_nan=False)
    assert store.catalog().facets().kernels and build_table(store).dumps()
    assert all(load_batch(dump_batch(batch)) for batch in store.outbox.batches())


def test_what_a_node_stores_it_can_send(store):
    run = make_run(command="tune run " + "x" * 20_000, host="bad\udcffname")
    store.add_run(run)
    store.add_trial(STUDY, make_trial(run, DEFAULT, status="crash", message="\0" * 9000, notes={"log": "a\udcff"}))
    assert load_batch(dump_batch(store.outbox.unsent("server").batch)).trial_count == 1
