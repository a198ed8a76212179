"""What each page says about made-up results whose right answers are known."""

import csv
import io
import re
from dataclasses import replace
from urllib.parse import quote

import plotly.graph_objects as go
import pytest

from fusetune.select import publish
from fusetune.store import study_id
from fusetune_core.axes import Axis
from fusetune_core.table import Table
from fusetune_core.types import Problem
from support import history
from support.team import MARKUP, fill_markup, fill_team, fill_times

PAGES = ["/", "/winners", "/explore", "/runs", "/releases"]
PAGES += [f"/compare?by={kind}" for kind in ("devices", "environments", "releases")]
CORNERS = [
    ({"seq_len": 512}, 10e-6),
    ({"seq_len": 512, "transpose": "2-3"}, 40e-6),
    ({"seq_len": 1024}, 30e-6),
    ({"seq_len": 1024, "dtype": "fp32"}, 60e-6),
]


def named(figure, name):
    (trace,) = (trace for trace in figure["data"] if trace.get("name") == name)
    return trace


def test_an_empty_database_says_what_to_do(get):
    for path in PAGES:
        assert re.search("tune run demo|There are not two", get(path).text), path


def test_a_sweep_with_no_winner_yet(store, get):
    run, study = history.make_run(), history.make_study()
    store.add_run(run)
    store.add_study(run.id, study)
    assert "None yet" in get(f"/studies/{study_id(study)}").text
    store.add_trial(study, history.make_trial(run, history.DEFAULT, status="crash", message="signal 11"))
    for path in PAGES:
        assert not get(path).figures
    assert get("/").rows("Kernels and devices")[0]["Needs a look"] == "1 with no winner 1 with failed trials 1 crash"
    (candidate,) = get(f"/studies/{study_id(study)}").rows("Candidates")
    assert (candidate["Verdict"], candidate["Actions"]) == ("crash", "Ban")
    assert "signal 11" in candidate["Config"]


def test_every_figure_is_valid_and_has_units_and_every_link_leads_somewhere(store, get, client):
    studies = fill_team(store)
    figures, links = {}, set()
    for path in [*PAGES, f"/studies/{study_id(studies[0])}", "/releases/1", "/releases/autumn"]:
        page = get(path)
        figures |= page.figures
        links |= {re.sub("[0-9a-f]{24}", study_id(studies[0]), link) for link in page.links if link[0] != "#"}
    assert len(figures) == 9
    for name, figure in figures.items():
        layout = go.Figure(figure).layout
        titles = [axis.title.text for axis in (layout.xaxis, layout.yaxis) if axis.title.text]
        assert name in ("heat", "parameters") or (titles and all(re.search(r"\(.+\)$", text) for text in titles))
    for link in links:
        assert client.get(link).status_code == 200, link


def test_overview_figures_are_geometric_means_of_current_results(store, get):
    fill_times(store, CORNERS[:2])
    run = history.make_run(started=history.EPOCH + 10)
    store.add_run(run)
    for seq_len, gain in ((512, 2), (2048, 8)):
        study = history.make_study(environment=history.NEWER_ENVIRONMENT, seq_len=seq_len)
        times = {history.config(64): 1e-5, history.DEFAULT: gain * 1e-5, history.TORCH: 9e-5}
        store.add_round(study, history.make_round(run, times, noise=0))
    page = get("/")
    assert "Over eager PyTorch 9.00×" in page.text and "Over the default config 4.00×" in page.text
    assert named(page.figures["gains"], "Over the default")["x"] == pytest.approx([4])
    current, stale = page.rows("Kernels and devices")
    assert (current["Tuned"], current["Needs a look"]) == ("2 of 2", "nothing")
    assert stale["Needs a look"].startswith("stale 1 not tuned again source changed from aaaaaaaaaaaa")
    assert [row["vs default"] for row in page.rows("Largest gains")] == ["8.00×", "2.00×"]
    assert (
        "stale" in get("/explore?environment=aaaaaaaaaaaa").text.split("Bandwidth by")[0].split("These results are")[1]
    )
    assert [row["Time"] for row in get("/winners?state=stale&sort=time").rows("Winners")] == ["10.0 µs", "40.0 µs"]


def test_winners_filter_sort_and_download(store, get, client):
    fill_times(store, CORNERS)
    page = get("/winners?axis.dtype=BF16&sort=-time")
    assert [(row["seq_len"], row["Time"]) for row in page.rows("Winners")] == [
        ("512", "40.0 µs"),
        ("1024", "30.0 µs"),
        ("512", "10.0 µs"),
    ]
    assert page.rows("Winners")[2]["Bandwidth"] == "839 GB/s"  # 32 × 512 × 128 elements, 4 bytes each, in 10 µs
    trials, table = (link for link in page.links if link.startswith("/api/"))
    assert [row["dtype"] for row in csv.DictReader(io.StringIO(client.get(trials).text))] == ["bf16"] * 9
    assert len(Table.loads(client.get(table).content).entries) == 4
    for query in ("axis.seq_len=3", "kernel=gone", "device=gone", "axis.gone=1"):
        assert "Clear the filters" in get(f"/winners?{query}").text
        assert "Clear the filters" in get(f"/explore?{query}").text


def test_paging_shows_each_problem_once(store, get):
    history.fill(store, 120, 3)
    seen = [link for n in (1, 2, 3) for link in get(f"/winners?page={n}").links if link.startswith("/studies/")]
    assert len(seen) == len(set(seen)) == 120
    assert "101–120 of 120 problems" in get("/winners?page=99").text


def test_a_heat_map_cell_says_what_it_holds(store, get):
    studies = fill_times(store, CORNERS)
    page = get("/explore?x=seq_len&y=dtype&metric=time")
    (trace,) = page.figures["heat"]["data"]
    assert trace["text"] == [
        ["", "<b>60.0 µs</b><br>1 problem"],
        ["<b>20.0 µs</b><br>2 problems", "<b>30.0 µs</b><br>1 problem"],
    ]
    assert trace["z"][0][0] is None
    assert "geometric mean of its problems, which differ in transpose." in page.text
    assert trace["customdata"][0][1] == f"/studies/{study_id(studies[3])}"
    assert [row["transpose"] for row in get(trace["customdata"][1][0]).rows("Winners")] == ["2-3", "none"]
    assert "Each cell is one problem" in get("/explore?x=seq_len&y=dtype&axis.transpose=none").text


def test_a_sparse_first_sweep_opens_on_its_fullest_grid(store, get):
    grid = [{"dtype": dtype, "seq_len": seq_len} for dtype in ("fp32", "bf16", "fp16") for seq_len in (1, 16, 256)]
    others = [{"head_dim": 256}, {"transpose": "0-1"}, {"transpose": "2-3"}, {"pass_": "backward", "batch": 2}]
    fill_times(store, [({"seq_len": 256} | point, 1e-5) for point in grid + others])
    page = get("/explore")
    assert re.search("Bandwidth by (seq_len and dtype|dtype and seq_len)", page.text)
    assert len(page.rows("Cells")) == 9
    assert page.figures.keys() == {"heat", "scaling", "roofline", "layouts"}


def test_one_problem_is_enough_for_every_page(store, get):
    fill_times(store, CORNERS[:1])
    page = get("/explore")
    assert page.figures.keys() == {"heat", "roofline"}
    assert "No curve to draw" in page.text and "No layouts to compare" in page.text


def test_scaling_roofline_and_layout_costs(store, get):
    fill_times(store, CORNERS)
    figures = get("/explore").figures
    torch, tuned, _ = figures["scaling"]["data"]
    assert (tuned["x"], tuned["y"], torch["y"]) == ([512, 1024], pytest.approx([10, 30]), pytest.approx([30, 90]))
    dot, roof = named(figures["roofline"], "fp32"), named(figures["roofline"], "Copy, 2,000 GB/s")
    assert (dot["x"], dot["y"]) == ([3 / 8], pytest.approx([3 * 32 * 1024 * 128 / 60e-6 / 1e9]))
    assert roof["y"] == pytest.approx([2000 * x for x in roof["x"]])
    assert named(figures["layouts"], "Cost")["x"] == pytest.approx([1, 4])


def test_sizes_that_move_together_still_form_a_curve(store, get):
    run = history.make_run()
    store.add_run(run)
    for size in (128, 256, 512):
        problem = Problem.of("own", "forward", "fp32", {"m": size, "n": size, "k": 64})
        study = replace(history.make_study(), problem=problem, axes=tuple(Axis(name, 1) for name in "mnk"), flops=0)
        store.add_round(study, history.make_round(run, {history.DEFAULT: size * 1e-6}))
    page = get("/explore")
    assert named(page.figures["scaling"], "Winner")["x"] == [128, 256, 512]
    assert "counts no bytes or no FLOPs" in page.text


def test_why_this_winner(store, get):
    run, study = history.make_run(), history.make_study()
    best, tie, broken = history.config(64), history.config(128), history.config(16)
    store.add_run(run)
    search = [(history.DEFAULT, 20e-6), (broken, None), (best, 9e-6), (tie, 11e-6)]
    for n, (config, seconds) in enumerate(search):
        outcome = {"seconds": seconds, "noise": 0} if seconds else {"status": "wrong", "message": "off by 3"}
        store.add_trial(study, history.make_trial(run, config, created=history.EPOCH + n, **outcome))
    times = {best: 10e-6, tie: 10.1e-6, history.DEFAULT: 20e-6, history.TORCH: 50e-6}
    store.add_round(study, history.make_round(run, times, noise=0))
    page = get(f"/studies/{study_id(study)}")
    assert [(row["Verdict"], row["Time"]) for row in page.rows("Candidates")] == [
        ("winner", "10.0 µs"),  # the round's time, not the search's luckier one
        ("tie", "10.1 µs"),
        ("slower", "20.0 µs"),
        ("slower", "50.0 µs"),
        ("wrong", "–"),
    ]
    assert len(page.rows("Trials")) == 8
    assert page.figures["round"]["layout"]["yaxis"]["ticktext"] == [
        "#1 triton",
        "#2 triton",
        "#3 default",
        "#4 PyTorch",
    ]
    record = named(page.figures["progress"], "Best so far")
    assert (record["x"], record["y"]) == ([1, 3, 4], pytest.approx([20, 9, 9]))
    assert named(page.figures["progress"], "Failed")["x"] == [2]
    assert named(page.figures["parameters"], "Winner")["y"] == [0.5, 0, None]  # the middle block, and the least time
    (row,) = get(f"/studies/{study_id(study)}?verdict=wrong").rows("Candidates")
    assert row["#"] == "5" and "off by 3" in row["Config"]


def test_compare_two_devices_and_two_releases(store, get):
    fill_times(store, CORNERS[:3], device=history.OTHER_DEVICE)
    publish(store, reviewed_against=None, who="a")
    fill_times(store, [(CORNERS[0][0], 5e-6), (CORNERS[1][0], 5e-6)])
    publish(store, reviewed_against=1, who="a")
    cpu, gpu = (
        {row.study.device: row.device_id for row in store.catalog().rows}[d]
        for d in (history.OTHER_DEVICE, history.DEVICE)
    )
    page = get(f"/compare?a={cpu}&b={gpu}")
    assert "B over A 4.00×" in page.text and "Only on A 1 " in page.text
    assert [row["B over A"] for row in page.rows("Problems")] == ["8.00×", "2.00×"]
    assert [row["Change"] for row in get("/compare?by=releases").rows("Changes")] == ["added"] * 2
    assert [row["Change"] for row in get("/releases/1").rows("Changes")] == ["removed"] * 2


def test_compare_two_environments_puts_the_newer_on_b(store, get):
    fill_team(store)
    selected = [
        attributes["value"] for tag, attributes in get("/compare?by=environments").elements if "selected" in attributes
    ]
    environments = store.catalog().facets().environments
    assert [environments[id_] for id_ in selected if id_ in environments] == [
        history.ENVIRONMENT,
        history.NEWER_ENVIRONMENT,
    ]


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/winners?page=0", 400, "page must be a whole number"),
        ("/winners?page=" + "9" * 30, 400, "page must be a whole number"),
        ("/winners?sort=tme", 400, "Did you mean 'time'?"),
        ("/explore?x=seqlen", 400, "Did you mean 'seq_len'?"),
        ("/explore?kernel=" + "x" * 1001, 400, "1,000 characters"),
        ("/compare?by=moons", 400, "unknown by 'moons'"),
        ("/studies/gone", 404, "there is no study 'gone'"),
        ("/releases/7", 404, "there is no release '7'"),
        ("/static/render.py", 404, "no such file"),
        ("/gone", 404, "nothing at this address"),
    ],
)
def test_a_bad_address_gets_a_page_that_names_the_fault(store, get, path, status, message):
    fill_times(store, CORNERS[:1])
    assert message in get(path, status).text


@pytest.mark.parametrize(
    "wanted", ["//elsewhere.invalid", "/\\elsewhere.invalid", "/\t/x", "javascript:0", "/runs?page=2"]
)
def test_signing_in_leads_only_to_this_server(get, wanted):
    (form,) = (attributes for tag, attributes in get(f"/login?next={quote(wanted)}").elements if tag == "form")
    assert form["data-then"] == (wanted if wanted == "/runs?page=2" else "/")


def test_text_from_nodes_and_urls_stays_text(store, get):
    studies = fill_markup(store)
    paths = [*PAGES[:6], "/releases/1", f"/studies/{study_id(studies[-1])}", f"/winners?axis.page={quote(MARKUP)}"]
    for path in paths:
        page = get(path)
        assert MARKUP in page.text, path
        assert not any(attributes.get("id") == "injected" for _, attributes in page.elements)
        assert not re.search(r"<(?!/?b>|br>)|%\{x", str(page.figures)), path
