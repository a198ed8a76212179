import random
from dataclasses import replace

import pytest
from sqlalchemy import event

from fusetune.select import build_table, decide
from fusetune.store import Added, Batch, Build, Filter, Findings, NotFound, Page, study_id
from fusetune_core.errors import InputError
from fusetune_core.records import Round, Trial
from fusetune_core.types import Config, Problem
from support import history
from support.history import DEFAULT, EPOCH, TORCH, config, make_round, make_run, make_study, make_trial

STUDY, FAST = make_study(), config(64)


def test_records_come_back_exactly(store, run):
    ok = Trial(run.id, FAST, "ok", (1.1e-5, 0.1 + 0.2), "", True, 2**40, {"dropped": 2, "capped": True}, created=2.0)
    failed = Trial(run.id, DEFAULT, "crash", message="'; DROP TABLE trials; -- é 100%", created=1.0)
    round_ = make_round(run, {DEFAULT: 2e-5, FAST: 1e-5, TORCH: "timeout"}, incumbent=DEFAULT)
    for _ in range(2):
        store.add_run(run)
        store.add_trial(STUDY, ok)
        store.add_trial(STUDY, failed)
        store.add_round(STUDY, round_)
    assert store.trials(STUDY) == [failed, ok]
    assert store.rounds(STUDY) == [round_]
    assert (store.run(run.id).run, store.run(run.id).trials) == (run, 5)
    (row,) = store.catalog().rows
    assert row.study == STUDY
    assert row.statuses == {"ok": 3, "crash": 1, "timeout": 1}


def test_any_kernels_axes_fit(store, run):
    problem = Problem.of("mine/ü", "forward", "fp8", {"m": 2**60, "share": 0.25}, {"causal": True, "mode": "a b"})
    study = replace(STUDY, problem=problem, axes=(), spaces={"own": {"fast": (True, False)}}, default=Config.of("own"))
    store.add_study(run.id, study)
    assert store.catalog().get(study_id(study)).study == study
    assert len(store.catalog().find(Filter(axes={"causal": ["yes"], "share": ["0.250"]}))) == 1


def test_text_that_a_database_refuses_is_mended(store, run):
    store.add_trial(STUDY, make_trial(run, FAST, status="crash", message="a\0b\udc80" + "x" * 20_000 + "end"))
    message = store.trials(STUDY)[0].message
    assert (message[:4], message[-3:], len(message)) == ("a\ufffdb\ufffd", "end", 8000)
    with pytest.raises(NotFound):
        store.run("no\0such")


def test_a_batch_is_stored_whole_or_not_at_all(store, run):
    stray = make_trial(make_run(), DEFAULT)
    with pytest.raises(InputError, match="neither in the batch nor in the database"):
        store.ingest(Batch(findings=[Findings(STUDY, [make_trial(run, FAST), stray])]))
    assert (store.catalog().rows, store.run(run.id).trials) == ([], 0)


def test_a_rounds_trial_cannot_also_stand_alone(store, run):
    trial = make_trial(run, FAST)
    store.add_trial(STUDY, trial)
    with pytest.raises(InputError, match="already used"):
        store.add_round(STUDY, Round(run.id, (trial,)))


def test_ingest_counts_what_was_new(store):
    (batch,) = history.sweep(3, 10)
    doubled = replace(batch, findings=[*batch.findings, *batch.findings])
    assert store.ingest(doubled) == Added(runs=1, studies=3, trials=30, rounds=3, duplicates=30)
    assert store.ingest(batch) == Added(duplicates=30)


def test_only_the_newest_round_decides(store, run):
    store.add_round(STUDY, make_round(run, {DEFAULT: 2e-5, config(128): 1e-5}, created=20))
    store.add_round(STUDY, make_round(run, {DEFAULT: 2e-5, FAST: 1e-6}, created=10))
    store.add_trial(STUDY, make_trial(run, config(16), 1e-7))
    assert decide(store, STUDY).winner == config(128)
    assert [round_.created for round_ in store.rounds(STUDY)] == [10, 20]


@pytest.mark.parametrize("status", ["wrong", "unrepeatable"])
def test_a_config_that_was_ever_wrong_is_never_exported(store, run, status):
    store.add_round(STUDY, make_round(run, {DEFAULT: 2e-5, FAST: 1e-5}))
    assert build_table(store).entries[0].config == FAST
    store.add_trial(STUDY, make_trial(run, FAST, status=status, created=1))
    assert build_table(store).entries[0].config == DEFAULT
    assert store.history("rope")[0][1][FAST] is None


def test_arrival_order_never_changes_an_export(store, other):
    newer = {"environment": history.NEWER_ENVIRONMENT, "started": EPOCH + 500}
    batches = [*history.sweep(4), *history.sweep(3, **newer), *history.sweep(3, seed=1, **newer)]
    pieces = [
        Batch(batch.runs, [piece])
        for batch in batches
        for each in batch.findings
        for piece in (replace(each, rounds=()), replace(each, trials=()))
    ]
    random.Random(0).shuffle(pieces)
    for batch in batches:
        other.ingest(batch)
    for piece in pieces:
        store.ingest(piece)
    assert len(build_table(store).entries) == 3
    assert build_table(store).dumps() == build_table(other).dumps()


def test_progress_is_reported_and_never_goes_back(store, run):
    assert store.run(run.id).state == "stopped"
    store.set_progress(run.id, planned=5, done=2)
    early = store.run(run.id).progress
    assert [row.run.id for row in store.runs(running=True).items] == [run.id]
    store.set_progress(run.id, planned=5, done=5, finished=True)
    store.ingest(Batch(progress={run.id: early}))
    row = store.run(run.id)
    assert (row.state, row.progress.done, store.runs(running=True).total) == ("finished", 5, 0)


def test_runs_and_trials_are_paged(store):
    (study,) = history.fill(store, 1, 40)
    history.fill(store, 1, device=history.OTHER_DEVICE, started=EPOCH + 1)
    assert [row.run.started for row in store.runs().items] == [EPOCH + 1, EPOCH]
    assert [row.run.device for row in store.runs(device="cpu").items] == [history.OTHER_DEVICE]
    pages = [store.trial_page(study, offset=offset, limit=15) for offset in (0, 15, 30)]
    assert [(len(page.items), page.total) for page in pages] == [(15, 40), (15, 40), (10, 40)]
    assert [row for page in pages for row in page.items] == list(store.trial_rows([study_id(study)]))
    assert store.trial_page(study, status="ok").total == store.catalog().get(study_id(study)).statuses["ok"]
    for ask in (lambda: store.runs(offset=2**70), lambda: store.trial_page(study, limit=0), lambda: Page.of([], -1)):
        with pytest.raises(InputError, match="a page has"):
            ask()


def test_peaks_are_the_best_measured(store):
    store.add_run(make_run(peak_bytes_per_s=1.0, peak_flops={"fp32": 9.0}))
    store.add_run(make_run(peak_bytes_per_s=2.0, peak_flops={"fp32": 3.0, "bf16": 4.0}))
    assert store.peaks(history.DEVICE) == (2.0, {"fp32": 9.0, "bf16": 4.0})
    assert store.peaks(history.OTHER_DEVICE) == (None, {})


def test_history_gives_the_nearest_studies_first(store, run):
    for point in ({"seq_len": 8192}, {"seq_len": 1024, "dtype": "fp32"}, {"seq_len": 512}, {"kernel": "other"}):
        store.add_trial(make_study(**point), make_trial(run, FAST, 1e-5, noise=0))
    assert len(store.history("rope")) == 3
    elsewhere = make_study(device=history.OTHER_DEVICE)
    store.add_trial(elsewhere, make_trial(run, FAST, status="crash"))
    store.add_study(run.id, STUDY)
    assert store.history("rope", near=STUDY.problem, limit=3) == [
        (elsewhere, {FAST: None}),
        (make_study(seq_len=512), {FAST: 1e-5}),
        (make_study(dtype="fp32"), {FAST: 1e-5}),
    ]


def test_builds_are_stored_once(store):
    build = Build(STUDY.problem, "sm_90", STUDY.environment, FAST, "ok", registers=40, spill_bytes=0)
    store.add_builds([build, build, replace(build, arch="sm_80")])
    store.add_builds([build])
    assert store.builds(STUDY.problem, "sm_90", STUDY.environment) == [build]
    assert store.builds(STUDY.problem, "sm_90", history.NEWER_ENVIRONMENT) == []


def test_a_sweeps_step_costs_the_same_in_a_larger_database(other):
    """Counted in SQLite's own instructions, which a table scan would multiply."""
    steps = []
    event.listen(other._database._engine, "checkout", lambda c, *_: c.set_progress_handler(lambda: steps.append(1), 10))

    def step(seq_len):
        run, study = make_run(), make_study(seq_len=seq_len)
        other.history("rope", near=study.problem, limit=4)
        steps.clear()
        other.add_run(run)
        other.add_study(run.id, study)
        other.add_trial(study, make_trial(run, FAST))
        other.add_round(study, make_round(run, {DEFAULT: 2e-5, FAST: 1e-5}))
        other.set_progress(run.id, planned=1, done=1)
        assert other.trials(study) and other.rounds(study) and decide(other, study)
        assert other.history("rope", near=study.problem, limit=4) and other.outbox.unsent_trials("x") >= 0
        return len(steps)

    def sent():
        other.outbox.mark_sent("x", other.revision())

    history.fill(other, 10)
    sent()
    small = step(3000)
    history.fill(other, 200, first=10)
    sent()
    assert 0 < step(3001) < 1.3 * small
