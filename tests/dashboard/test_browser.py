"""Reading, in Chromium, from a real server. A console error, or a request to another address, fails a test."""

import pytest
from playwright.sync_api import expect

from fusetune.store import study_id
from fusetune_core.table import Table
from support import history
from support.browser import drawn, press, swipe
from support.site import PHONE, open_site, settings
from support.team import MARKUP, fill_benchmarks, fill_markup, fill_markup_benchmark, fill_team

NARROW = {"viewport": PHONE["viewport"], "color_scheme": "dark"}


@pytest.fixture(scope="module")
def team(request, tmp_path_factory):
    """A site that tests only read, with the addresses of a `problem` and a `benchmark` on it."""
    with open_site(request, tmp_path_factory.mktemp("team")) as site:
        site.problem = f"studies/{study_id(fill_team(site.store)[0])}"
        site.benchmark = f"benchmarks?series={fill_benchmarks(site.store).id}"
        yield site


@settings("cluster", fixture="team")
def test_every_page_draws_and_fits_a_phone(browser, team):
    plots = {"./": 1, "explore": 4, team.problem: 3, "compare": 1, team.benchmark: 2}
    plots |= dict.fromkeys(("winners", "benchmarks", "uncovered", "runs", "releases", "releases/1"), 0)
    with team.visit(browser, **NARROW) as page:
        for path, count in plots.items():
            assert page.goto(path).ok, path
            expect(drawn(page).locator(".plot[data-drawn]")).to_have_count(count)
            assert page.evaluate("document.documentElement.scrollWidth") == 360, path
        expect(page.get_by_text("fk.load_configs")).to_contain_text(f'"{team.url}/api/v1/releases/1/table"')


@settings("cluster", fixture="team")
def test_a_swipe_only_scrolls_and_a_tap_opens_a_cell(browser, team):
    with team.visit(browser, **PHONE) as page:
        page.goto("explore?x=seq_len&y=head_dim")
        heat = drawn(page).locator(".wide")
        heat.evaluate("wide => wide.scrollIntoView({block: 'center'})")
        top, y = page.evaluate("scrollY"), heat.bounding_box()["y"] + 60
        swipe(page, 300, y, -260, 0)
        swipe(page, 200, y, 0, -60)
        assert heat.evaluate("wide => wide.scrollLeft") > 200 and page.evaluate("scrollY") > top
        page.locator(".heatmap-label").last.tap(force=True)
        page.wait_for_url("**/winners?**axis.seq_len=4096**")
        page.go_back()
        assert page.url == f"{team.url}/explore?x=seq_len&y=head_dim"


@settings("local", fixture="team")
def test_filters_live_in_the_url_and_a_cell_opens_its_problem(browser, team):
    with team.visit(browser) as page:
        page.goto("explore?x=seq_len&y=head_dim")
        for name, value in (("dtype", "fp16"), ("transpose", "2-3")):
            page.get_by_label(name, exact=True).select_option(value)
            page.wait_for_url(f"**axis.{name}={value}**")
        expect(page.get_by_label("transpose", exact=True)).to_be_focused()
        page.reload()
        expect(page.get_by_text("Each cell is one problem")).to_be_visible()
        press(drawn(page).locator(".heatmap-label").first, force=True)
        expect(page.get_by_role("heading", level=1)).to_have_text("rope forward fp16")
        expect(page.locator(".chips")).to_contain_text("transpose 2-3")
        page.go_back()
        page.wait_for_load_state()
        page.get_by_label("Kernel").select_option("rms_norm")
        page.wait_for_url(lambda url: "rms_norm" in url and "axis." not in url)
        press(page.get_by_role("link", name="Winners"))
        expect(page.locator("tbody tr")).to_have_count(4)
        with page.expect_download() as download:
            press(page.get_by_role("link", name="Whole table"))
        assert len(Table.read(download.value.path()).entries) == 84


@settings("local", fixture="team")
def test_the_theme_reaches_the_plots_and_is_remembered(browser, team):
    with team.visit(browser, color_scheme="light") as page:
        page.goto("./")
        paper = drawn(page).locator(".main-svg").first
        expect(paper).to_have_css("background-color", "rgb(255, 255, 255)")
        press(page.locator("#theme"))
        expect(paper).to_have_css("background-color", "rgb(24, 28, 37)")
        page.goto("runs")
        expect(page.locator(".card").first).to_have_css("background-color", "rgb(24, 28, 37)")


@settings("local")
def test_markup_from_nodes_stays_text_in_labels_and_hovers(browser, site):
    study = fill_markup(site.store)[0]
    with site.visit(browser) as page:
        for path in ("./", "explore", "compare", f"studies/{study_id(study)}"):
            page.goto(path)
            expect(drawn(page).locator(".plot a, #injected")).to_have_count(0)
        expect(page.locator(".ytick text").first).to_contain_text(MARKUP[:18])
        page.locator(".scatterlayer .point").first.hover(force=True)
        expect(page.locator(".hovertext")).to_contain_text(MARKUP)
        expect(page.locator(".plot a")).to_have_count(0)


@settings()
def test_a_benchmark_is_followed_across_sizes_and_commits_on_a_phone(browser, site):
    series, marked = fill_benchmarks(site.store), fill_markup_benchmark(site.store)
    with site.visit(browser, **NARROW) as page:
        page.goto(f"benchmarks?series={series.id}")
        page.get_by_label("Point", exact=True).select_option(label="n=1024 dtype=bf16")
        page.wait_for_url("**point=**")
        press(drawn(page).locator("#plot-commits .xy2 .point").nth(1), force=True)
        page.wait_for_url(f"**commit={history.make_commit(2).sha}**")
        expect(page.locator("#sizes").get_by_text("regressed")).to_have_count(6)
        page.get_by_label("Device, pass and cache").select_option(index=0)
        page.wait_for_url(lambda url: "commit=" not in url and "point=" not in url)
        expect(page.locator("#commits tbody tr")).to_have_count(1)
        page.goto(f"benchmarks?series={marked.id}")
        expect(drawn(page).locator(".plot[data-drawn]")).to_have_count(2)
        expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
        expect(page.locator("#injected, .plot svg a")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
