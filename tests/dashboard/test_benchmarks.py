"""What the Benchmarks page and its figures say about made-up results."""

import plotly.graph_objects as go
import pytest

from fusetune.select.benchmarks import rows_of
from fusetune.store import Batch
from fusetune_dashboards.figures.benchmarks import MAX_PANELS, across_sizes, standalone
from support import history
from support.team import MARKUP, fill_benchmarks, fill_markup_benchmark

SHORT = [history.make_commit(number).sha[:7] for number in range(6)]


def test_a_database_of_benchmarks_alone(store, get):
    assert "No benchmark has been stored yet" in get("/benchmarks").text
    fill_benchmarks(store)
    assert "holds 1 benchmark, and no sweep" in get("/").text
    assert sorted(row["Trials"] for row in get("/runs").rows("Runs")) == ["130", "2"]
    assert sorted(row["Comparisons"] for row in get("/benchmarks").rows("Benchmarks")) == ["1", "1", "1", "42"]
    for path in ("/winners", "/explore", "/compare", "/releases"):
        get(path)
    get("/benchmarks?series=unknown", 404)


def test_steps_are_marked_and_only_clean_quiet_times_are_joined(store, get):
    page = get(f"/benchmarks?series={fill_benchmarks(store).id}&commit={SHORT[2]}")
    torch, mine, draft = page.rows("Across sizes")[:3]
    assert (torch["point"], torch["speed-up"], draft["status"]) == ("n 256 dtype fp32", "baseline", "wrong")
    assert mine["change"].startswith("regressed time 1.3") and mine["change"].endswith(f"since {SHORT[1]}")
    rows = page.rows("Across commits")[::-1]
    assert [row["commit"] for row in rows[1:5]] == [SHORT[1], f"{SHORT[1]} dirty", SHORT[2], f"{SHORT[3]} noisy"]
    assert rows[5]["branch"] == "feature/tiles" and rows[6]["steps"].endswith(f"{SHORT[4]} on feature/tiles")
    places = {trace["name"]: trace["x"] for trace in page.figures["commits"]["data"]}
    assert places == dict.fromkeys(("torch", "mine"), [0, 1, 3, 5, 6]) | {  # noqa: RUF024
        "Dirty": [2],
        "Noisy": [4],
        "Regressed": [2, 3],
        "Improved": [6],
    }
    for figure in page.figures.values():
        go.Figure(standalone(figure))


def test_users_text_stays_text(store, get):
    series = fill_markup_benchmark(store)
    for path in ("/benchmarks", f"/benchmarks?series={series.id}"):
        page = get(path)
        assert MARKUP in page.text and not any(each.get("id") == "injected" for _, each in page.elements)
        assert "<a href" not in str(page.figures)
    assert [row["candidate"] for row in page.rows("Across sizes")[:2]] == ["torch", MARKUP]


def test_a_long_history_is_paged_and_a_step_at_a_pages_edge_is_kept(store, get):
    run = history.make_run()
    made = [history.make_comparison(run, {"a": 1e-3, "b": 1e-3 * (1 + (at > 9))}, commit=at) for at in range(60)]
    store.ingest(Batch([run], comparisons=made))
    path = f"/benchmarks?series={store.benchmarks.series()[0].id}"
    page = get(path)
    assert "1–50 of 60 commits" in page.text and "The plot holds the commits on this page" in page.text
    assert page.rows("Across commits")[-1]["steps"].startswith("b regressed")
    assert len(get(f"{path}&older=2").rows("Across commits")) == 10


def figure_of(points, times=None, **fields):
    run = history.make_run()
    made = [history.make_comparison(run, times or {"a": 2e-3, "b": 1e-3}, point, **fields) for point in points]
    return go.Figure(standalone(across_sizes([row for each in made for row in rows_of(each, run)], list(points[0]))))


def test_the_longest_numeric_axis_is_drawn_and_the_others_get_panels():
    figure = figure_of([{"batch": batch, "n": n} for batch in (1, 2) for n in (64, 16, 256)])
    assert [(trace.x, trace.xaxis) for trace in figure.data[::2]] == [((16, 64, 256), "x"), ((16, 64, 256), "x2")]
    assert [note.text for note in figure.layout.annotations] == ["<b>batch=1</b>", "<b>batch=2</b>"]
    assert figure.data[1].y[0] == pytest.approx(1000, rel=0.02) and figure.data[1].error_y.array[0] > 0
    many = figure_of([{"kind": f"k{kind}", "n": n} for kind in range(MAX_PANELS + 1) for n in (0, 1)])
    assert f"of {MAX_PANELS + 1}; the first {MAX_PANELS} are drawn" in many.layout.annotations[-1].text


def test_figures_with_no_numeric_axis_or_no_time():
    dots = figure_of([{"dtype": "fp32"}, {"dtype": "bf16"}], noise="busy")
    assert dots.layout.yaxis.ticktext == ("dtype=fp32", "dtype=bf16")
    assert [(trace.name, trace.marker.symbol) for trace in dots.data] == [
        ("a (noisy)", "circle-open"),
        ("b (noisy)", "square-open"),
    ]
    assert not figure_of([{"n": 1}], {"a": "crash"}).data
