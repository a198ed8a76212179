"""The list of runs, and retracting one from it."""

from playwright.sync_api import expect

from support import history
from support.browser import visit
from support.server import Server

MARKUP = "<img src=x onerror=alert(1)>"


def test_a_run_is_retracted_and_restored_from_its_row(browser, db, store):
    history.fill(store, 2)
    for place, ending in enumerate(("interrupted", "out of budget", "")):
        store.add_run(run := history.make_run(started=place, user=MARKUP, labels={"rack": MARKUP}))
        if ending:
            store.set_progress(run.id, planned=6, done=1, ending=ending)
    with Server(db) as server, visit(browser, server.url) as page:
        page.goto("/runs")
        rows = page.locator("tbody tr")
        expect(rows).to_contain_text(["finished", "lost", "out of budget", "interrupted"])
        expect(rows.last).to_contain_text(f"rack={MARKUP}")
        rows.first.get_by_role("button", name="Retract").click()
        page.get_by_label("Reason").fill(MARKUP)
        page.get_by_role("dialog").get_by_role("button", name="Retract").click()
        expect(rows.first).to_contain_text(MARKUP)
        assert store.catalog().rows == []
        rows.first.get_by_role("button", name="Undo").click()
        expect(rows.first).to_contain_text("undone by")
        assert len(store.catalog().rows) == 2
