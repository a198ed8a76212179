import csv
import math

import pytest

from fusetune import select
from fusetune.store import Filter
from fusetune_core.table import Table
from support import history
from support.history import DEFAULT, DEVICE, TORCH, config, make_round, make_study, make_trial

A, B, C = config(64), config(128), config(256)


@pytest.fixture
def add(store, run):
    def add(times, **point):
        study = make_study(**point)
        store.add_round(study, make_round(run, {each: time * 1e-6 for each, time in times.items()}, noise=0))
        return study

    return add


def test_an_export_prefers_ties_that_it_already_uses(store, add):
    add({DEFAULT: 20, A: 10}, seq_len=1000)
    tied = add({DEFAULT: 20, A: 10.1, B: 10}, seq_len=2000)
    add({DEFAULT: 20, A: 11, C: 10}, seq_len=3000)
    add({DEFAULT: 20, A: 10.1, B: 10}, seq_len=2000, dtype="fp32")
    table = select.build_table(store)
    assert select.decide(store, tied).winner == B
    assert [(e.config, e.time_us, e.speedup) for e in table.entries] == [
        (A, 10, 2),
        (A, 10.1, 1.98),
        (C, 10, 2),
        (B, 10, 2),
    ]
    assert Table.loads(table.dumps()).entries == table.entries
    assert select.look_up(store.catalog(), tied).entry.config == A


def test_layouts_are_priced_against_the_best(store, add):
    for seq_len, times in {1024: {"none": 10, "2-3": 20}, 2048: {"none": 22, "2-3": 20}, 4096: {"0-1": 99}}.items():
        for transpose, time in times.items():
            add({DEFAULT: time}, seq_len=seq_len, transpose=transpose)
    costs = select.layout_costs(store.catalog().rows)
    assert [(cost.value, cost.problems) for cost in costs] == [("none", 2), ("2-3", 2)]
    assert [figure for cost in costs for figure in (cost.cost, cost.worst)] == pytest.approx([1.1**0.5, 1.1, 2**0.5, 2])


def test_regret_leaves_each_problem_out(store, run, add):
    add({DEFAULT: 20, A: 10}, seq_len=1000)
    add({DEFAULT: 20, A: 10}, seq_len=1010)
    add({DEFAULT: 20, A: 11, B: 10}, seq_len=1100)
    add({DEFAULT: 20, C: 10}, seq_len=2000)
    store.add_trial(add({DEFAULT: 20}, seq_len=8000), make_trial(run, C, status="out_of_resources"))
    add({DEFAULT: 20}, dtype="fp32")
    (found,) = select.regret(store)
    assert found.outcomes == {"measured": 3, "untried": 1, "failed": 1, "alone": 1}
    assert (found.median, found.worst) == (0, pytest.approx(0.1))


def test_coverage_counts_calls(store, add):
    add({DEFAULT: 10})
    shapes = {make_study(seq_len=n).problem: count for n, count in {1024: 5, 2000: 3, 10**6: 2}.items()}
    (found,) = select.coverage(select.build_table(store), shapes, [DEVICE])
    assert found.shares == {"exact": 0.5, "nearest": 0.3, "default": 0.2}
    assert found.missed == [(make_study(seq_len=10**6).problem, 2)]


def test_an_explanation_gives_each_config_its_verdict(store, run, add):
    study = add({DEFAULT: 20, A: 10, B: 10.1, C: 5})
    store.add_trial(study, make_trial(run, config(16), 1e-6))
    store.add_trial(study, make_trial(run, TORCH, status="wrong", message="off by 3"))
    store.rules.ban("rope", C, who="ops", reason="hangs")
    found = select.explain(store, store.catalog().rows[0])
    assert [(each.config, each.verdict, each.message) for each in found.candidates] == [
        (A, "winner", ""),
        (C, "banned", "hangs"),
        (B, "tie", ""),
        (DEFAULT, "slower", ""),
        (config(16), "searched", ""),
        (TORCH, "wrong", "off by 3"),
    ]
    assert found.candidates[3].ratio.value == pytest.approx(2)
    assert (found.answer.source, len(found.rules)) == ("exact", 1)


def test_summaries_pivots_and_comparisons(store, run, add):
    add({DEFAULT: 20, A: 10, TORCH: 30}, seq_len=512)
    add({DEFAULT: 320, A: 40}, seq_len=512, batch=2)
    store.add_trial(make_study(), make_trial(run, A, status="crash"))
    rows = store.catalog().rows
    (summary,) = select.summarize(rows)
    assert (summary.studies, summary.decided, summary.failing, summary.trials) == (3, 2, 1, 6)
    assert (summary.over_default, summary.over_torch) == pytest.approx((4, 3))
    (cell,) = select.pivot(rows, ["seq_len"])
    assert (cell.values, cell.count, cell.figures["time"]) == ((512,), 2, pytest.approx(2e-5))
    assert select.sort_rows(rows, "time", descending=True) == [rows[2], rows[0], rows[1]]
    add({DEFAULT: 5}, seq_len=512, device=history.OTHER_DEVICE)
    (pair,) = select.compare(rows, store.catalog().find(Filter(device="CPU")))
    assert (pair.speedup, pair.same_config) == (pytest.approx(2), False)


def test_a_diff_tells_new_configs_from_new_times(store, add):
    for seq_len in (1, 2, 3):
        add({DEFAULT: 10}, seq_len=seq_len)
    old = select.build_table(store)
    add({DEFAULT: 10, A: 5}, seq_len=1)
    add({DEFAULT: 11}, seq_len=2)
    add({DEFAULT: 10}, seq_len=4)
    store.rules.ban("rope", C, who="ops", reason="hangs")
    new = select.build_table(store)
    found, back = select.diff_tables(old, new), select.diff_tables(new, old)
    assert [(c.kind, c.entry.problem["seq_len"]) for c in found.changes] == [
        ("changed", 1),
        ("added", 4),
        ("retimed", 2),
    ]
    assert (found.changes[0].speedup, found.counts["unchanged"], back.counts["removed"]) == (2, 1, 1)
    assert found.bans_added == back.bans_removed == list(new.bans) != []


@pytest.mark.parametrize("message", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1"])
def test_a_message_is_never_a_formula(store, run, message):
    store.add_trial(make_study(), make_trial(run, A, status="crash", message=message + ',"\n\x1b'))
    (row,) = csv.DictReader(select.trials_csv(store, store.catalog().rows))
    assert (row["message"], row["seq_len"], row["median_us"]) == (f"'{message},\"\n\ufffd", "1024", "")


def test_the_replay_form_names_implementations_only_if_there_are_several(store, run, add):
    study = add({A: 10})
    store.add_trial(study, make_trial(run, B, status="timeout"))
    lines = list(select.replay_csv(store, store.catalog().rows[0]))
    assert lines == ["block,stages,warps,status,time_ms\n", "128,1,4,failed,\n", "64,1,4,ok,0.01\n"]
    store.add_trial(study, make_trial(run, TORCH, math.pi, noise=0))
    lines = list(select.replay_csv(store, store.catalog().rows[0]))
    assert lines[:2] == ["implementation,block,stages,warps,status,time_ms\n", "torch,,,,ok,3141.59\n"]
