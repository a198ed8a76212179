"""Dates and times that cannot be believed."""

import itertools
import json
import time
from dataclasses import replace

import pytest

from fusetune.select import build_table, summarize
from fusetune.stats.chronology import Stamp, following, order
from fusetune.store import Batch, Findings, Progress, open_store, wire
from fusetune.store.merging import merge
from fusetune_core.errors import InputError
from support import history
from support.history import DEFAULT, NEWER_ENVIRONMENT, config, make_round, make_run, make_study
from support.released import write_released

A, B = config(block=64), config(block=128)
HOUR, CENTURY = 3600, 100 * 365 * 86400
GIB = replace(make_study(), bytes=2**30)


def won_by(winner, ahead=0.0, study=GIB, seconds=1e-3, **fields):
    run = make_run(started=time.time() + ahead, **fields)
    round_ = make_round(run, {DEFAULT: 2e-3, winner: seconds}, created=run.started)
    return Batch([run], [Findings(study, rounds=[round_], seen=run.started)])


def winner(store):
    [entry] = build_table(store).entries
    return entry.config


@pytest.mark.parametrize("ahead", [HOUR, CENTURY])
def test_a_round_from_the_future_yields_whichever_arrives_first(store, other, ahead):
    wrong, right = won_by(A, ahead), won_by(B)
    store.ingest(wrong)
    assert winner(store) == A and store.run(wrong.runs[0].id).misdated
    assert summarize(store.catalog().rows)[0].updated <= time.time()
    store.ingest(right)
    for batch in (right, wrong):
        other.ingest(batch)
    assert (winner(store), winner(other), store.catalog().rows[0].trials) == (B, B, 4)


def test_it_still_yields_in_another_database_once_its_date_has_passed(other, tmp_path):
    other.clock_error = 3 * HOUR  # it is three hours ago
    for batch in (won_by(A, -HOUR), won_by(B, -3 * HOUR)):
        other.ingest(batch)
    merge(str(tmp_path / "later.db"), [other.name])
    with open_store(tmp_path / "later.db") as later:
        assert winner(later) == winner(other) == B


def test_a_round_stored_while_this_clock_was_ahead_yields_when_it_is_put_right(store):
    store.clock_error = -HOUR
    store.ingest(won_by(A, HOUR))
    store.clock_error = 0
    store.ingest(won_by(B))
    assert winner(store) == B


def test_a_slow_clock_does_not_hide_a_round_whose_node_knew_the_others(store, other):
    first, slow = won_by(A), won_by(B, -HOUR)
    linked = following(slow.findings[0].rounds[0], first.findings[0].rounds)
    batches = first, Batch(slow.runs, [Findings(GIB, rounds=[linked])])
    for target, arrivals in ((store, batches), (other, batches[::-1])):
        for batch in arrivals:
            target.ingest(wire.load_batch(wire.dump_batch(batch)))
        assert (winner(target), target.rounds(GIB)[-1].id) == (B, linked.id)


def test_rounds_that_claim_to_follow_each_other_still_get_one_order():
    stamps = [Stamp("a", 1, ["c"]), Stamp("b", 2, ["a", "gone"]), Stamp("c", 3, ["b"]), Stamp("d", 9)]
    assert len({tuple(order(each)) for each in itertools.permutations(stamps)}) == 1


def test_an_environment_from_the_future_does_not_make_a_later_one_stale(store):
    store.ingest(won_by(A, CENTURY))
    store.ingest(won_by(B, study=replace(GIB, environment=NEWER_ENVIRONMENT)))
    assert winner(store) == B


def test_nor_does_one_that_this_machine_dated_before_its_clock_was_put_right(store):
    store.clock_error = -HOUR
    store.ingest(won_by(A, HOUR))
    store.clock_error = 0
    newer = replace(GIB, environment=NEWER_ENVIRONMENT)
    store.ingest(batch := won_by(B, study=newer))
    store.add_study(batch.runs[0].id, newer)
    assert winner(store) == B


def test_a_dead_run_with_a_fast_clock_is_lost_like_any_other(store, monkeypatch):
    store.ingest(batch := won_by(A, CENTURY))
    assert store.run(batch.runs[0].id).status == "running"
    later = time.time() + HOUR
    monkeypatch.setattr(time, "time", lambda: later)
    assert (store.run(batch.runs[0].id).status, store.run_states()["lost"]) == ("lost", 1)


def test_an_impossible_time_is_flagged_and_cannot_win(store):
    store.ingest(won_by(A, seconds=1e-9))
    decision = store.decision(GIB)
    assert decision.winner == DEFAULT and "far beyond" in decision.noise
    assert [bool(row.flag) for row in store.trial_page(GIB).items] == [False, True]
    assert A not in store.history("rope")[0][1]
    with pytest.raises(InputError, match="no ok trial"):
        store.rules.pin(GIB, A, who="ops", reason="it looks fast")
    store.ingest(won_by(B, -HOUR))
    assert (winner(store), store.decision(GIB).noise) == (B, "")


def test_a_time_that_a_cache_explains_is_believed(store):
    store.ingest(won_by(A, seconds=GIB.bytes / 2e12 / 10))
    assert (winner(store), store.decision(GIB).noise) == (A, "")


def test_a_run_cannot_vouch_for_itself_and_peaks_may_arrive_late(store):
    store.ingest(won_by(A, seconds=1e-9, peak_bytes_per_s=1e20, peak_flops={}))
    assert winner(store) == A
    store.add_run(make_run())
    assert winner(store) == DEFAULT


def test_a_peak_from_a_busy_moment_does_not_flag_an_honest_time(store):
    study = replace(make_study(device=history.OTHER_DEVICE), bytes=10**8, flops=10**9)
    store.ingest(won_by(A, study=study, device=study.device, peak_bytes_per_s=2e8, peak_flops={"fp32": 4e7}))
    assert (winner(store), store.decision(study).noise) == (A, "")


def test_the_last_release_s_database_is_corrected_as_it_is_migrated(database_url):
    second = "study_id = '077772bbad82168e8a85659c'"
    write_released(database_url, f"UPDATE trials SET median = 1e-12 WHERE {second}; UPDATE runs SET done = 1;")
    with open_store(database_url) as reader:
        assert len(build_table(reader).entries) == 2 and reader.retractions.all() == []
        [run] = reader.runs().items
        assert (run.status, run.run.user) == ("interrupted", "")
    with open_store(database_url, write=True) as store:
        assert [entry.config for entry in build_table(store).entries] == [history.TORCH]
        assert store.retractions.retract(run.run.id, who="ops", reason="a bad node").studies == 2
        assert store.catalog().rows == []


def test_a_run_s_details_travel_and_are_sent_only_if_it_has_some(store, other):
    plain, run = make_run(), make_run(user="ops", labels={"rack": "7"})
    assert not {"user", "labels", "ending"} & json.loads(wire.dump_batch(Batch([plain])))["runs"][0].keys()
    store.add_run(run)
    store.set_progress(run.id, planned=6, done=1, ending="out of budget")
    [batch] = store.outbox.batches()
    other.ingest(wire.load_batch(wire.dump_batch(wire.for_first_release(batch))))
    assert other.run(run.id).progress[1:] == Progress(0, 6, 1, True)[1:] and other.run(run.id).run.user == ""
    other.ingest(wire.load_batch(wire.dump_batch(batch)))
    assert (other.run(run.id).run, other.run(run.id).state) == (run, "out of budget")
