"""Real Chromium, in which a console error or a request to another host fails the test."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]
PATIENCE_MS = 90_000  # the machine may be loaded


@contextlib.contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=FLAGS)
        yield browser
        browser.close()


@contextlib.contextmanager
def visit(browser, origin, *, refusals=(), **settings):
    """A page that may load only from `origin`. Chromium logs every refused request: `refusals` lists those expected."""
    context = browser.new_context(base_url=origin, **{"viewport": {"width": 1360, "height": 900}, **settings})
    context.set_default_timeout(PATIENCE_MS)
    faults = []

    def is_foreign(url):
        return not url.startswith((origin, "data:", "blob:"))

    def refuse(route):
        faults.append(f"request to {route.request.url}")
        route.abort()

    def listen(message):
        if message.type == "error" and not any(str(expected) in message.text for expected in refusals):
            faults.append(message.text)

    context.route(is_foreign, refuse)
    page = context.new_page()
    page.on("console", listen)
    page.on("pageerror", lambda error: faults.append(str(error)))
    try:
        yield page
    finally:
        context.close()
    assert not faults


def drawn(page):
    """Waits until each visible plot is on the screen."""
    page.wait_for_load_state()
    expect(page.locator(".plot:visible:not([data-drawn])")).to_have_count(0)
    return page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def press(locator, **options):
    """A tap on a touch screen, and otherwise a click."""
    (locator.tap if locator.page.evaluate("navigator.maxTouchPoints") else locator.click)(**options)


def swipe(page, x, y, across, down):
    """Puts a finger down at a point of the screen, drags it, and lifts it once it has come to rest."""
    session = page.context.new_cdp_session(page)
    path = [{"x": x + across * step / 8, "y": y + down * step / 8} for step in (*range(9), 8, 8)]
    for kind, points in [("touchStart", path[:1]), *(("touchMove", [point]) for point in path[1:]), ("touchEnd", [])]:
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        page.wait_for_timeout(20)
    session.detach()
