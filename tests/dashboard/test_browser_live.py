"""Pages that update in place, in Chromium: what changes, and what must stay as the reader left it."""

import time
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from fusetune.store import study_id
from support import history
from support.browser import button, drawn, press
from support.site import PHONE, settings
from support.team import fill_times


def chosen(page, label):
    return page.get_by_label(label, exact=True).locator("option:checked")


@settings("local")
def test_a_running_sweep_updates_the_page_in_place(browser, site):
    with site.visit(browser) as page:
        page.goto("./")
        expect(page.get_by_text("Nothing has been tuned yet")).to_be_visible()
        page.evaluate("window.neverReloaded = true")
        run = history.make_run(started=time.time())
        site.store.add_run(run)
        for done, gain in ((1, 2), (2, 8)):
            times = {history.config(64): 1e-5, history.DEFAULT: gain * 1e-5}
            site.store.add_round(history.make_study(seq_len=done), history.make_round(run, times, noise=0))
            site.store.set_progress(run.id, planned=5, done=done)
            expect(page.get_by_role("region", name="Runs")).to_contain_text(f"{done} of 5")
            expect(page.locator(".bartext").first).to_have_text(f"{2 * done}.00×")
            if done == 1:
                page.get_by_role("link", name="Download table").focus()
        expect(page.get_by_role("link", name="Download table")).to_be_focused()
        assert page.evaluate("window.neverReloaded")


@settings("local")
def test_new_results_change_no_choice_and_no_place_in_a_list(browser, site):
    for number, environment in enumerate((history.ENVIRONMENT, history.NEWER_ENVIRONMENT)):
        history.fill(site.store, 8, 4, first=8, environment=environment, started=history.EPOCH + 100 * number)
    with (
        site.visit(browser) as winners,
        site.visit(browser, **PHONE) as explore,
        site.visit(browser) as compare,
    ):
        winners.goto("winners")
        explore.goto("explore")
        compare.goto("compare?by=environments&kernel=rope")
        link = winners.locator("a.winner").nth(3)
        link.focus()
        problem = link.get_attribute("href")
        drawn(explore).locator(".wide").evaluate("wide => wide.scrollLeft = 200")
        axes = explore.locator("#views h2").first.inner_text()
        times = compare.locator("tbody .num").all_inner_texts()

        history.fill(site.store, 40, 4, kernel="attention")
        history.fill(site.store, 8, 4, environment=history.NEWER_ENVIRONMENT, started=history.EPOCH + 200)
        expect(winners.locator("a.winner")).to_have_count(16)
        expect(winners.locator(":focus")).to_have_attribute("href", problem)
        expect(explore.locator("#views")).to_contain_text("which differ in")
        assert explore.locator("#views h2").first.inner_text() == axes
        assert explore.locator(".wide").evaluate("wide => wide.scrollLeft") == 200
        for page in (winners, explore):
            expect(page.get_by_label("Kernel").locator("option")).to_have_text(["attention", "rope"])
            expect(chosen(page, "Kernel")).to_have_text("rope")

        third = replace(history.NEWER_ENVIRONMENT, source="cccccccccccc")
        history.fill(site.store, 2, 4, environment=third, started=history.EPOCH + 300)
        expect(compare.get_by_label("B", exact=True).locator("option")).to_have_count(3)
        expect(chosen(compare, "A")).to_contain_text("aaaaaaaaaaaa")
        expect(chosen(compare, "B")).to_contain_text("bbbbbbbbbbbb")
        assert compare.locator("tbody .num").all_inner_texts() == times


@settings("local")
def test_a_new_trial_keeps_the_scroll_the_focus_and_open_messages(browser, site):
    (study,), run = fill_times(site.store, [({}, 1e-5)]), history.make_run()
    site.store.add_run(run)
    for rank, config in enumerate(history.CONFIGS[:12]):
        site.store.add_trial(study, history.make_trial(run, config, (20 + rank) * 1e-6))
    failure = history.make_trial(run, history.CONFIGS[-1], status="crash", message="signal 11" + "\nin a frame" * 30)
    site.store.add_trial(study, failure)
    with site.visit(browser) as page:
        page.goto(f"studies/{study_id(study)}")
        message = drawn(page).locator("#candidates details")
        press(message.locator("summary"))
        ban = button(page, "Ban #12")
        ban.focus()
        ban.evaluate("ban => ban.scrollIntoView({block: 'start'})")
        subject, top = ban.get_attribute("data-subject"), ban.bounding_box()["y"]

        site.store.add_trial(study, history.make_trial(run, history.config(256), 5e-6))
        expect(button(page, "Ban #13")).to_have_attribute("data-subject", subject)
        expect(button(page, "Ban #13")).to_be_focused()
        expect(message.locator("pre")).to_be_visible()
        assert button(page, "Ban #13").bounding_box()["y"] == pytest.approx(top, abs=2)

        page.keyboard.press("Enter")
        site.store.add_trial(study, history.make_trial(run, history.config(256, 8), 6e-6))
        expect(page.locator("#live")).to_have_text("Paused")
        expect(page.locator("#ban [data-subject]")).to_have_text(subject)
        page.keyboard.press("Escape")
        expect(button(page, "Ban #14")).to_be_focused()
        expect(page.locator("#live")).to_have_text("Live")
