"""Writing, in Chromium: pins, bans and releases, with rivals, lost sign-ins and a server that stops answering."""

import signal

from playwright.sync_api import expect

from fusetune.select import decide, publish
from fusetune.store import study_id
from support import history
from support.browser import button, drawn, press
from support.server import make_token
from support.site import settings
from support.team import fill_times


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    press(button(page, "Sign in"))


@settings("local")
def test_pin_by_keyboard_then_ban_and_undo(browser, site):
    (study,) = fill_times(site.store, [({}, 1e-5)])
    site.store.rules.pin(study, history.DEFAULT, who="ops", reason="as last year")
    with site.visit(browser) as page:
        page.goto(f"studies/{study_id(study)}")
        button(drawn(page), "Pin #3").press("Enter")
        expect(page.locator("#pin").get_by_label("Reason")).to_be_focused()
        expect(page.locator("#pin")).to_contain_text(f"This replaces pin 1 of {history.DEFAULT}, by ops (as last year)")
        page.keyboard.press("Enter")  # with no reason, nothing is sent
        page.keyboard.type("a driver bug")
        page.keyboard.press("Enter")
        expect(page.locator(".facts")).to_contain_text("a driver bug")
        expect(page.locator("#notice")).to_contain_text("This replaces pin 1")
        assert decide(site.store, study).winner == history.TORCH

        press(button(drawn(page), "Ban #2"))
        expect(page.locator("#ban [data-warning]")).to_be_hidden()
        page.locator("#ban").get_by_label("Reason").fill("it overheats")
        page.locator("#ban").get_by_label("For").select_option("everywhere")
        press(button(page, "Ban"))
        expect(page.locator(".facts")).to_contain_text("for every problem on every device")
        expect(page.locator("#notice")).to_be_hidden()
        press(button(drawn(page), "Undo pin"))
        expect(button(page, "Undo pin")).to_have_count(0)
    assert decide(site.store, study).winner == history.DEFAULT
    assert [(rule.kind, rule.reason, rule.device) for rule in site.store.rules.all()] == [("ban", "it overheats", None)]


@settings("local", "cluster")
def test_publish_lose_a_race_and_roll_back(browser, site):
    store = site.store
    (study,) = fill_times(store, [({}, 1e-5)])
    with site.visit(browser, refusals=[400, 409]) as page:
        note, name, alert = page.get_by_label("Note"), page.get_by_label("Name (optional)"), page.get_by_role("alert")
        page.goto("releases")
        name.fill("latest")
        press(button(page, "Publish release 1"))
        expect(alert).to_contain_text("cannot name a release")

        name.fill("autumn")
        note.fill("my note")
        store.rules.pin(study, history.TORCH, who="a rival", reason="safer")
        first = publish(store, reviewed_against=None, who="a rival")
        store.rules.lift(1, who="a rival")
        press(button(page, "Publish release 1"))
        expect(alert).to_contain_text("Yours was not published. a rival published release 1 first")
        expect(page.get_by_role("region", name="Changes")).to_contain_text("changed")
        page.wait_for_load_state()
        page.reload()
        expect(alert).to_have_count(0)
        expect(note).to_have_value("my note")
        expect(name).to_have_value("autumn")

        fill_times(store, [({"seq_len": 2}, 1e-5)])
        press(button(page, "Publish release 2"))
        expect(alert).to_contain_text("The draft changed")
        expect(name).to_have_value("autumn")
        press(button(page, "Publish release 2"))
        expect(page.get_by_role("heading", level=1)).to_have_text("Release 2 autumn live")
        assert (store.releases.latest().note, store.releases.latest().entries) == ("my note", 2)

        fill_times(store, [({"seq_len": 4}, 1e-5)])
        page.go_back()
        page.reload()
        expect(button(page, "Publish release 3")).to_be_visible()
        expect(alert).to_have_count(0)
        expect(note).to_have_value("")

        page.goto("releases/1")
        press(button(page, "Roll back to release 1"))
        expect(page.get_by_role("heading", level=1)).to_have_text("Release 3 live")
    assert (store.releases.latest().sha256, store.releases.latest().restores) == (first.sha256, 1)


@settings("local")
def test_a_silent_server_shows_progress_and_then_doubt(browser, site):
    fill_times(site.store, [({}, 1e-5)])
    with site.visit(browser, refusals=[409]) as page:
        page.clock.install()
        page.goto("releases")
        page.get_by_label("Note").fill("my note")
        site.server.process.send_signal(signal.SIGSTOP)
        press(button(page, "Publish release 1"))
        expect(page.get_by_text("Waiting for the server")).to_be_visible()
        page.clock.fast_forward(21_000)
        expect(page.get_by_role("alert")).to_contain_text("did not answer within 20 s. This may have been saved")
        expect(page.get_by_text("Waiting for the server")).to_have_count(0)
        expect(page.get_by_label("Note")).to_have_value("my note")

        publish(site.store, reviewed_against=None, who="me")  # as the request may yet do
        site.server.process.send_signal(signal.SIGCONT)
        press(button(page, "Publish release 1"))
        expect(page.get_by_role("alert")).to_contain_text("This content is already live")
        expect(page.get_by_text("new difference")).to_have_count(0)


@settings("local")
def test_sign_in_as_a_reader_and_out(browser, site):
    (study,) = fill_times(site.store, [({}, 1e-5)])
    token = make_token(site.db, "viewer", "read")
    with site.visit(browser, signed_in=False, refusals=[401]) as page:
        page.goto("releases?kind=added")
        sign_in(page, "not a token")
        expect(page.get_by_role("alert")).to_contain_text("unknown or was revoked")
        sign_in(page, token)
        page.wait_for_url(f"{site.url}/releases?kind=added")
        expect(page.get_by_text("Publishing needs a token with the role")).to_be_visible()
        assert token not in page.evaluate("JSON.stringify(sessionStorage)")
        page.goto(f"studies/{study_id(study)}")
        expect(drawn(page).locator("main button:not(.plot *)")).to_have_count(0)
        press(button(page, "Sign out"))
        page.wait_for_url("**/login**")
        page.goto("winners")
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


@settings("cluster")
def test_a_revoked_token_is_offered_a_sign_in_that_keeps_the_text(browser, site):
    (study,) = fill_times(site.store, [({}, 1e-5)])
    tokens = {name: make_token(site.db, name, "publish") for name in ("first", "second", "third")}
    with site.visit(browser, signed_in=False, refusals=[401]) as page:
        page.goto("releases")
        sign_in(page, tokens["first"])
        page.get_by_label("Note").fill("my note")
        site.store.tokens.revoke("first")
        press(button(page, "Publish release 1"))
        press(page.get_by_role("alert").get_by_role("link", name="Sign in"))
        sign_in(page, tokens["second"])
        expect(page.get_by_label("Note")).to_have_value("my note")

        page.goto(f"studies/{study_id(study)}")
        press(button(drawn(page), "Ban #2"))
        page.locator("#ban").get_by_label("Reason").fill("it overheats")
        page.locator("#ban").get_by_label("For").select_option("device")
        site.store.tokens.revoke("second")
        expect(page.locator("#live")).to_have_text("Signed out")
        press(page.locator("#ban").get_by_role("link", name="Sign in"))
        sign_in(page, tokens["third"])
        press(button(page, "Ban"))
        expect(page.locator(".facts")).to_contain_text("it overheats")
    (ban,) = site.store.rules.all()
    assert (ban.config, ban.who, ban.problem, ban.device) == (history.DEFAULT, "third", None, study.device)


@settings()
def test_an_open_form_outlasts_a_restart(browser, site):
    fill_times(site.store, [({}, 1e-5)])
    token = make_token(site.db, "me", "publish")
    with site.visit(browser, signed_in=False, refusals=[502, "ERR_CONNECTION_REFUSED"]) as page:
        page.goto("releases")
        sign_in(page, token)
        page.get_by_label("Note").fill("my note")
        site.server.kill()
        press(button(page, "Publish release 1"))
        expect(page.get_by_role("alert")).to_contain_text("may have been saved")
        site.server.start()
        press(button(page, "Publish release 1"))
        expect(page.get_by_role("heading", level=1)).to_have_text("Release 1 live")
    assert (site.store.releases.latest().who, site.store.releases.latest().note) == ("me", "my note")
