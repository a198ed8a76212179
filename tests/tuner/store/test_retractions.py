"""A retracted run is compared with a database that never had it."""

import random

import pytest

from fusetune.select import build_table
from fusetune.store import Batch, Findings, NotFound, open_store, wire
from fusetune.store.merging import merge
from fusetune.store.tallies import tallies
from fusetune_core.errors import InputError
from support import history
from support.history import DEFAULT, EPOCH, NEWER_ENVIRONMENT, TORCH, config, make_round, make_run, make_study

FAST = config(block=64)
WHO = {"who": "ops", "reason": "a bad node"}


def everything(store):
    """All that the store says of its results."""
    rows = store.catalog().rows
    ids = [row.id for row in rows]
    return {
        "table": build_table(store).dumps(),
        "studies": [row.to_json() for row in rows],
        "trials": sorted((each.to_json() for each in store.trial_rows(ids)), key=lambda each: each["id"]),
        "rounds": [store.rounds(id_) for id_ in ids],
        "totals": [store.trial_page(id_).total for id_ in ids],
        "searched": {id_: tally.searched for id_, tally in tallies(store, ids).items()},
        "history": store.history("rope"),
        "peaks": store.peaks(history.DEVICE),
        "benchmarks": [(s.id, s.comparisons, store.benchmarks.page(s).items) for s in store.benchmarks.series()],
    }


def random_run(rng, number):
    """Any of the things that a run can do to a decision, its clock's and its timer's faults among them."""
    started = rng.choice([EPOCH] * 3 + [9e9]) + 1000 * number
    run = make_run(started=started, peak_bytes_per_s=rng.choice([2e12, None, None, 9e13]))
    environment, findings = rng.choice([history.ENVIRONMENT] * 2 + [NEWER_ENVIRONMENT]), []
    for seq_len in rng.sample([512, 1024, 2048, 4096], 2):
        times = {each: rng.choice([1e-5, 2e-5, 4e-5, 2e-8, 1e-10, "wrong"]) for each in (DEFAULT, FAST, TORCH)}
        rounds = [make_round(run, times, created=started + 1)] if rng.random() < 0.85 else []
        trials = [history.make_trial(run, rng.choice(history.CONFIGS), created=started)] * bool(rounds)
        findings.append(Findings(make_study(environment=environment, seq_len=seq_len), trials, rounds, started))
    return Batch([run], findings, comparisons=[history.make_comparison(run, {"mine": 1e-3}, commit=number)])


def filled(path, batches):
    with open_store(path, create=True) as store:
        for batch in batches:
            store.ingest(batch)
        return everything(store)


def check_retraction(store, location, tmp_path, seed):
    rng = random.Random(seed)
    batches = [random_run(rng, number) for number in range(4)]
    for batch in batches:
        store.ingest(batch)
    before, bad = everything(store), rng.choice(batches)
    without = filled(tmp_path / "without.db", [batch for batch in batches if batch is not bad])

    store.retractions.retract(bad.runs[0].id, **WHO)
    assert everything(store) == without
    store.ingest(bad)
    assert everything(store) == without
    merge(str(tmp_path / "copy.db"), [location])
    assert filled(tmp_path / "copy.db", batches) == without
    store.retractions.undo(bad.runs[0].id, who="ops")
    assert everything(store) == before


def test_a_retracted_run_never_happened_until_that_is_undone(store, database_url, tmp_path):
    check_retraction(store, database_url, tmp_path, 0)


@pytest.mark.parametrize("seed", range(1, 9))
def test_whatever_the_run_did(other, tmp_path, seed):
    check_retraction(other, other.name, tmp_path, seed)


@pytest.mark.parametrize("seed", range(6))
def test_the_order_of_arrival_does_not_matter(tmp_path, seed):
    rng = random.Random(seed)
    batches = [random_run(rng, number) for number in range(5)]
    first, second = (filled(tmp_path / name, rng.sample(batches, 5)) for name in ("a.db", "b.db"))
    assert first | {"benchmarks": None} == second | {"benchmarks": None}  # those are listed as they were stored


@pytest.fixture
def runs(store):
    """In the first the default wins, and in the second FAST."""
    made = [make_run(started=EPOCH + 10 * place) for place in range(2)]
    for run, seconds in zip(made, (4e-5, 1e-5), strict=True):
        round_ = make_round(run, {DEFAULT: 2e-5, FAST: seconds}, created=run.started)
        store.ingest(Batch([run], [Findings(make_study(), rounds=[round_])]))
    return made


def test_who_and_why_are_kept_through_an_undo(store, runs):
    effect = store.retractions.retract(runs[1].id[:8], **WHO)
    assert (effect.studies, effect.winners, store.decision(make_study()).winner) == (1, 1, DEFAULT)
    again = store.retractions.retract(runs[1].id, who="another", reason="again")
    assert (again.studies, again.run.retraction.who, again.run.retraction.reason) == (0, "ops", "a bad node")
    [kept] = store.retractions.undo(runs[1].id, who="another").run.retractions
    assert (kept.who, kept.undone_by, store.decision(make_study()).winner) == ("ops", "another", FAST)
    assert store.retractions.undo(runs[1].id, who="ops").studies == 0


def test_a_retraction_needs_one_run_and_a_reason(store):
    for id_ in ("abcd1", "abcd2"):
        store.add_run(make_run(id=id_))
    with pytest.raises(NotFound, match="no run 'abce'"):
        store.retractions.retract("abce", **WHO)
    with pytest.raises(InputError, match="several runs"):
        store.retractions.retract("abcd", **WHO)
    with pytest.raises(InputError, match="reason must not be empty"):
        store.retractions.retract("abcd1", who="ops", reason=" ")
    assert store.retractions.all() == []


def test_a_wrong_result_that_was_retracted_no_longer_bars_a_pin(store, runs):
    bad = make_run()
    store.ingest(Batch([bad], [Findings(make_study(), [history.make_trial(bad, DEFAULT, status="wrong")])]))
    store.retractions.retract(bad.id, **WHO)
    store.rules.pin(make_study(), DEFAULT, **WHO)
    assert store.decision(make_study()).winner == DEFAULT


def send(store, server):
    while outgoing := store.outbox.unsent("server"):
        server.ingest(wire.load_batch(wire.dump_batch(outgoing.batch)))
        store.outbox.mark_sent("server", outgoing.cursor)


def test_a_push_leaves_a_retracted_run_out_and_sends_it_after_an_undo(store, other, runs):
    store.retractions.retract(runs[1].id, **WHO)
    assert store.outbox.unsent_trials("server") == 2
    send(store, other)
    assert (other.runs().total, other.decision(make_study()).winner) == (1, DEFAULT)
    store.retractions.undo(runs[1].id, who="ops")
    send(store, other)
    assert everything(other) == everything(store)


def test_an_import_brings_an_undo_but_never_takes_one_back(store, database_url, other, runs):
    store.retractions.retract(runs[1].id, **WHO)
    merge(other.name, [database_url])
    other.retractions.undo(runs[1].id, who="ops")
    merge(other.name, [database_url])
    assert other.decision(make_study()).winner == FAST
    merge(database_url, [other.name])
    assert store.decision(make_study()).winner == FAST
