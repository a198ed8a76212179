"""The page of what jobs call that the live release does not cover."""

from playwright.sync_api import expect

from fusetune.select import publish
from fusetune.store.pushed import Called
from fusetune_core.shapes import read_shapes
from fusetune_core.types import Device, Problem
from support import history
from support.browser import visit
from support.pushing import called, push
from support.server import Server
from support.team import MARKUP

TABLE, PROBLEM = "Uncovered problems", "Problem, and what it gets"


def test_it_says_what_each_call_gets_and_that_cost_is_an_estimate(store, get):
    assert "No job has handed in a recording" in get("/uncovered").text
    push(store, called(50, seq_len=512))
    assert "Nothing has been published" in get("/uncovered").text
    history.fill(store, 4)
    publish(store, reviewed_against=None, who="ci")
    assert "Everything is covered" in get("/uncovered").text

    push(store, called(10, seq_len=8192), called(1000, dtype="fp32"), called(1, None, head_dim=64)._replace(work=None))
    history.fill(store, 2, first=4)
    page = get("/uncovered")
    assert [(row["Estimated cost"], row["Calls"], row["Device"]) for row in page.rows(TABLE)] == [
        ("≈95%", "1,000", str(history.DEVICE)),
        ("≈3.8%", "10", str(history.DEVICE)),
        ("<0.1% from sizes only", "1", "not recorded"),
    ]
    gets = ["default", "nearest shape 1 doubling away", "nearest shape 1 doubling away · tuned, not yet published"]
    assert [row[PROBLEM][-len(end) :] for row, end in zip(page.rows(TABLE), gets, strict=True)] == gets
    assert "nothing was timed for it" in page.text
    narrowed = get("/uncovered?source=default")
    assert len(narrowed.rows(TABLE)) == 1 and "/api/v1/uncovered.jsonl?source=default" in narrowed.links
    assert "matches these filters" in get("/uncovered?kernel=other").text
    get("/uncovered?source=exact", 400)


def test_a_jobs_text_stays_text(store, get):
    problem = Problem.of(MARKUP, "forward", MARKUP, {MARKUP: 1}, {"page": MARKUP})
    push(store, Called(problem, Device("cpu", MARKUP, MARKUP, 1), 1, None, MARKUP), name=MARKUP, who=MARKUP)
    page = get("/uncovered")
    assert page.rows("Recordings")[0]["Name"] == MARKUP and MARKUP in page.rows(TABLE)[0][PROBLEM]
    assert not any(attributes.get("id") == "injected" for _, attributes in page.elements)


def test_downloading_and_removing_on_a_phone_under_a_prefix(db, store, browser):
    push(store, wanted := called(7), name="nightly")
    with (
        Server(db, root_path="/team") as server,
        visit(browser, server.origin, viewport={"width": 360, "height": 740}) as page,
    ):
        page.goto("/team/uncovered")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        with page.expect_download() as download:
            page.get_by_role("link", name="Download as a spec").click()
        assert read_shapes(download.value.path()) == {wanted.problem: 7}
        page.get_by_role("button", name="Remove nightly").click()
        expect(page.get_by_text("No job has handed in a recording")).to_be_visible()
