"""A database, its server and a browser's view of them, in each of the settings that a team may have."""

import contextlib
from typing import NamedTuple

import pytest

from fusetune.store import open_store
from support.browser import visit
from support.proxy import PREFIX, proxy, require_nginx
from support.server import Server, make_token

PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}


class Setting(NamedTuple):
    postgres: bool = False
    proxied: bool = False
    strips: bool = False
    phone: bool = False


SETTINGS = {
    "local": Setting(),
    "cluster": Setting(postgres=True, proxied=True, phone=True),
    "stripped": Setting(proxied=True, strips=True),
}


def settings(*usual, fixture="site"):
    """Runs a test in each setting: the `usual` ones in `make test`, and the others in `make test-full`."""
    cases = [pytest.param(name, marks=() if name in usual else pytest.mark.full) for name in SETTINGS]
    return pytest.mark.parametrize(fixture, cases, indirect=True)


class Site:
    """`url` is what a browser opens, and `store` writes behind the server's back."""

    def __init__(self, setting, db, store, server, url):
        self.setting, self.db, self.store, self.server, self.url = setting, db, store, server, url
        self._token = None

    @contextlib.contextmanager
    def visit(self, browser, *, signed_in=True, **options):
        """A page with relative addresses, as in `page.goto("winners")`. Behind a proxy, a publisher is signed in."""
        with visit(browser, f"{self.url}/", **(PHONE if self.setting.phone else {}) | options) as page:
            if signed_in and self.setting.proxied:
                self._token = self._token or make_token(self.db, "publisher", "publish")
                assert page.request.post("api/v1/session", data={"token": self._token}).ok
            yield page


@contextlib.contextmanager
def open_site(request, folder):
    """For a fixture that `settings` parametrises."""
    setting = SETTINGS[request.param]
    if setting.proxied:
        require_nginx()
    db = request.getfixturevalue("postgres").new_schema() if setting.postgres else folder / "fusetune.db"
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(open_store(db, create=True))
        server = stack.enter_context(Server(db, root_path=PREFIX * setting.proxied))
        url = stack.enter_context(proxy(server.port, strips=setting.strips)) if setting.proxied else server.url
        yield Site(setting, db, store, server, url)
