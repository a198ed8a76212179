"""The flows, in Chromium, against a real server. `visit` fails on any console error or request to another host."""

import time

import pytest
from playwright.sync_api import expect

from fusetune.select import decide, publish
from fusetune.store import open_store, study_id
from fusetune_core.table import Table
from support import history
from support.browser import drawn, visit
from support.server import Server, make_token
from support.team import MARKUP, fill_benchmarks, fill_markup, fill_markup_benchmark, fill_team, fill_times


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """A server that tests only read, and the paths of a problem and a benchmark on it."""
    db = tmp_path_factory.mktemp("team") / "fusetune.db"
    with open_store(db, create=True) as store:
        study, series = fill_team(store)[0], fill_benchmarks(store)
    with Server(db) as server:
        yield server.url, f"/studies/{study_id(study)}", f"/benchmarks?series={series.id}"


@pytest.fixture
def url(db):
    with Server(db) as server:
        yield server.url


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_every_page_draws_and_fits_a_phone(browser, team):
    url, problem, benchmark = team
    plots = {
        "/": 1,
        "/winners": 0,
        "/explore": 4,
        problem: 3,
        "/compare": 1,
        benchmark: 2,
        "/runs": 0,
        "/releases": 0,
        "/releases/1": 0,
    }
    with visit(browser, url, viewport={"width": 360, "height": 740}, color_scheme="dark") as page:
        for path, count in plots.items():
            page.goto(path)
            expect(drawn(page).locator(".plot[data-drawn]")).to_have_count(count)
            assert page.evaluate("document.documentElement.scrollWidth") == 360, path


def test_filters_live_in_the_url_and_a_cell_opens_its_problem(browser, team):
    with visit(browser, team[0]) as page:
        page.goto("/explore?x=seq_len&y=head_dim")
        for name, value in (("dtype", "fp16"), ("transpose", "2-3")):
            page.get_by_label(name, exact=True).select_option(value)
            page.wait_for_url(f"**axis.{name}={value}**")
        expect(page.get_by_label("transpose", exact=True)).to_be_focused()
        page.reload()
        expect(page.get_by_text("Each cell is one problem")).to_be_visible()
        drawn(page).locator(".heatmap-label").first.click(force=True)
        expect(page.get_by_role("heading", level=1)).to_have_text("rope forward fp16")
        expect(page.locator(".chips")).to_contain_text("transpose 2-3")
        page.go_back()
        page.wait_for_load_state()
        page.get_by_label("Kernel").select_option("rms_norm")
        page.wait_for_url(lambda url: "rms_norm" in url and "axis." not in url)
        page.get_by_role("link", name="Winners").click()
        expect(page.locator("tbody tr")).to_have_count(4)
        with page.expect_download() as download:
            page.get_by_role("link", name="Whole table").click()
        assert len(Table.read(download.value.path()).entries) == 84


def test_the_theme_reaches_the_plots_and_is_remembered(browser, team):
    with visit(browser, team[0], color_scheme="light") as page:
        page.goto("/")
        paper = drawn(page).locator(".main-svg").first
        expect(paper).to_have_css("background-color", "rgb(255, 255, 255)")
        page.locator("#theme").click()
        expect(paper).to_have_css("background-color", "rgb(24, 28, 37)")
        page.goto("/runs")
        expect(page.locator(".card")).to_have_css("background-color", "rgb(24, 28, 37)")


def test_a_running_sweep_updates_the_page_in_place(browser, store, url):
    with visit(browser, url) as page:
        page.goto("/")
        expect(page.get_by_text("Nothing has been tuned yet")).to_be_visible()
        page.evaluate("window.neverReloaded = true")
        run = history.make_run(started=time.time())
        store.add_run(run)
        for done, gain in ((1, 2), (2, 8)):
            times = {history.config(64): 1e-5, history.DEFAULT: gain * 1e-5}
            store.add_round(history.make_study(seq_len=done), history.make_round(run, times, noise=0))
            store.set_progress(run.id, planned=5, done=done)
            expect(page.get_by_role("region", name="Runs")).to_contain_text(f"{done} of 5")
            expect(page.locator(".bartext").first).to_have_text(f"{2 * done}.00×")
            if done == 1:
                page.get_by_role("link", name="Download table").focus()
        expect(page.get_by_role("link", name="Download table")).to_be_focused()
        assert page.evaluate("window.neverReloaded")


def test_pin_by_keyboard_then_ban_and_undo(browser, store, url):
    (study,) = fill_times(store, [({}, 1e-5)])
    with visit(browser, url) as page:
        page.goto(f"/studies/{study_id(study)}")
        button(drawn(page), "Pin #3").press("Enter")
        expect(page.locator("#pin").get_by_label("Reason")).to_be_focused()
        page.keyboard.press("Enter")  # with no reason, nothing is sent
        page.keyboard.type("a driver bug")
        page.keyboard.press("Enter")
        expect(page.locator(".facts")).to_contain_text("a driver bug")
        assert decide(store, study).winner == history.TORCH

        button(drawn(page), "Ban #2").click()
        page.locator("#ban").get_by_label("Reason").fill("it overheats")
        page.locator("#ban").get_by_label("For").select_option("everywhere")
        button(page, "Ban").click()
        expect(page.locator(".facts")).to_contain_text("for every problem on every device")
        button(drawn(page), "Undo pin").click()
        expect(button(page, "Undo pin")).to_have_count(0)
    assert decide(store, study).winner == history.DEFAULT
    assert [(rule.kind, rule.reason, rule.device) for rule in store.rules.all()] == [("ban", "it overheats", None)]


def test_publish_lose_a_race_and_roll_back(browser, store, url):
    (study,) = fill_times(store, [({}, 1e-5)])
    with visit(browser, url, refusals=[400, 409]) as page:
        page.goto("/releases")
        page.get_by_label("Name (optional)").fill("latest")
        button(page, "Publish release 1").click()
        expect(page.get_by_role("alert")).to_contain_text("cannot name a release")

        page.get_by_label("Name (optional)").fill("")
        page.get_by_label("Note").fill("my note")
        first = publish(store, reviewed_against=None, who="a rival")
        store.rules.pin(study, history.TORCH, who="a rival", reason="safer")
        button(page, "Publish release 1").click()
        expect(page.get_by_role("alert")).to_contain_text("a rival published release 1 first")
        expect(page.get_by_role("region", name="Changes")).to_contain_text("changed")
        expect(page.get_by_label("Note")).to_have_value("my note")

        fill_times(store, [({"seq_len": 2}, 1e-5)])
        button(page, "Publish release 2").click()
        expect(page.get_by_role("alert")).to_contain_text("The draft changed")
        expect(page.get_by_label("Note")).to_have_value("my note")
        button(page, "Publish release 2").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("Release 2 live")
        assert (store.releases.latest().note, store.releases.latest().entries) == ("my note", 2)

        page.goto("/releases/1")
        button(page, "Roll back to release 1").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("Release 3 live")
    assert (store.releases.latest().sha256, store.releases.latest().restores) == (first.sha256, 1)


def test_sign_in_as_a_reader_and_out(browser, db, store, url):
    (study,) = fill_times(store, [({}, 1e-5)])
    token = make_token(db, "viewer", "read")
    with visit(browser, url, refusals=[401]) as page:
        page.goto("/releases?kind=added")
        page.get_by_label("Token").fill("not a token")
        button(page, "Sign in").click()
        expect(page.get_by_role("alert")).to_contain_text("unknown or was revoked")
        page.get_by_label("Token").fill(token)
        button(page, "Sign in").click()
        page.wait_for_url(f"{url}/releases?kind=added")
        expect(page.get_by_text("Publishing needs a token with the role")).to_be_visible()
        page.goto(f"/studies/{study_id(study)}")
        expect(drawn(page).locator("main button:not(.plot *)")).to_have_count(0)
        button(page, "Sign out").click()
        page.wait_for_url("**/login**")
        page.goto("/winners")
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_markup_from_nodes_stays_text_in_labels_and_hovers(browser, store, url):
    study = fill_markup(store)[0]
    with visit(browser, url) as page:
        for path in ("/", "/explore", "/compare", f"/studies/{study_id(study)}"):
            page.goto(path)
            expect(drawn(page).locator(".plot a, #injected")).to_have_count(0)
        expect(page.locator(".ytick text").first).to_contain_text(MARKUP[:18])
        page.locator(".scatterlayer .point").first.hover(force=True)
        expect(page.locator(".hovertext")).to_contain_text(MARKUP)
        expect(page.locator(".plot a")).to_have_count(0)


@pytest.mark.full
def test_a_benchmark_is_followed_across_sizes_and_commits_on_a_phone(browser, store, url):
    series, marked = fill_benchmarks(store), fill_markup_benchmark(store)
    with visit(browser, url, viewport={"width": 360, "height": 740}, color_scheme="dark") as page:
        page.goto(f"/benchmarks?series={series.id}")
        page.get_by_label("Point", exact=True).select_option(label="n=1024 dtype=bf16")
        page.wait_for_url("**point=**")
        drawn(page).locator("#plot-commits .xy2 .point").nth(1).click(force=True)
        page.wait_for_url(f"**commit={history.make_commit(2).sha}**")
        expect(page.locator("#sizes").get_by_text("regressed")).to_have_count(6)
        page.get_by_label("Device, pass and cache").select_option(index=0)
        page.wait_for_url(lambda url: "commit=" not in url and "point=" not in url)
        expect(page.locator("#commits tbody tr")).to_have_count(1)
        page.goto(f"/benchmarks?series={marked.id}")
        expect(drawn(page).locator(".plot[data-drawn]")).to_have_count(2)
        expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
        expect(page.locator("#injected, .plot svg a")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
