"""Which round decides when some were timed on a busy machine."""

import itertools

from fusetune.select import build_table, explain
from fusetune.store import Batch, Findings
from fusetune.store.wire import dump_batch, load_batch
from fusetune_core.records import NOISY
from support.history import DEFAULT, EPOCH, NEWER_ENVIRONMENT, config, make_round, make_run, make_study

BUSY = {NOISY: "waited for a core"}


def test_the_newest_quiet_round_decides_in_any_order(store, run, other):
    for seq_len, order in enumerate(itertools.permutations(range(3)), 1):
        rounds = [
            make_round(run, {DEFAULT: 2e-5, config(16): 1e-5}, created=1),
            make_round(run, {DEFAULT: 2e-5, config(64): 1e-5}, created=2),
            make_round(run, {DEFAULT: 2e-2, config(128): 1e-5}, created=3, notes=BUSY),
        ]
        for index in order:
            store.ingest(Batch(findings=[Findings(make_study(seq_len=seq_len), rounds=[rounds[index]])]))
    for batch in store.outbox.batches():
        other.ingest(load_batch(dump_batch(batch)))
    rows = store.catalog().rows
    assert {(row.decision.winner, row.noise) for row in rows} == {(config(64), "")}
    assert build_table(other).dumps() == build_table(store).dumps()
    found = explain(store, rows[0])
    assert found.overruled == BUSY[NOISY]
    assert [each.config for each in found.candidates if each.noisy] == [config(128)]


def test_a_noisy_round_alone_decides_but_exports_no_figures_and_no_peak(store, run):
    store.add_round(make_study(), make_round(run, {DEFAULT: 2e-2, config(64): 1e-5}, notes=BUSY))
    assert store.decision(make_study()).noise == BUSY[NOISY]
    (entry,) = build_table(store).entries
    assert (entry.config, entry.time_us, entry.speedup) == (config(64), None, None)
    assert store.peaks(run.device) == (None, {})
    store.add_round(make_study(seq_len=2), make_round(run, {DEFAULT: 2e-5}))
    assert store.peaks(run.device) == (run.peak_bytes_per_s, run.peak_flops)


def test_a_noisy_round_stands_in_while_nothing_quiet_may_win(store, run):
    study = make_study()
    store.add_round(study, make_round(run, {DEFAULT: 2e-5}, created=1))
    store.add_round(study, make_round(run, {config(64): 1e-5}, created=2, notes=BUSY))
    ban = store.rules.ban("rope", DEFAULT, who="a", reason="b")
    assert (store.decision(study).winner, store.decision(study).noise) == (config(64), BUSY[NOISY])
    store.rules.lift(ban.id, who="a")
    assert (store.decision(study).winner, store.decision(study).noise) == (DEFAULT, "")
    store.rules.pin(study, config(64), who="a", reason="b")
    assert store.decision(study).noise == BUSY[NOISY]


def test_a_quiet_result_of_other_code_is_still_stale(store, run):
    store.add_round(make_study(), make_round(run, {DEFAULT: 2e-5}))
    store.add_run(later := make_run(started=EPOCH + 10))
    store.add_round(make_study(environment=NEWER_ENVIRONMENT), make_round(later, {DEFAULT: 2e-2}, notes=BUSY))
    assert [entry.environment for entry in build_table(store).entries] == [NEWER_ENVIRONMENT]
