"""The cookie of a signed-in browser. It holds a random key and never the token: browsers send cookies to every port.

Its name depends on the server's address, so that servers on one host do not overwrite each other's. It is found again
by its key alone, so that a replica, or a restart on another port, still knows it.
"""

import secrets

from fastapi import Request, Response

from fusetune.remote.tokens import digest
from fusetune.store import Store

SESSION_SECONDS = 30 * 24 * 3600
_STEM = "fusetune_"


def token_hash(request: Request, store: Store) -> str | None:
    """The hash of the token that this browser signed in with, if it is still signed in."""
    presented = _presented(request)
    return next(iter(store.sign_ins.find(presented).values()), None) if presented else None


def sign_in(request: Request, response: Response, store: Store, token_digest: str) -> None:
    """Ends the browser's earlier sign-in, which may have been made with another token."""
    key = secrets.token_urlsafe(32)
    store.sign_ins.end(_presented(request))
    store.sign_ins.begin(digest(key), token_digest, seconds=SESSION_SECONDS)
    https = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    # Lax, so that a link in a chat opens its page. No GET changes anything, and Guards checks where writes come from.
    response.set_cookie(
        _name(request), key, SESSION_SECONDS, path=_path(request), secure=https, httponly=True, samesite="lax"
    )


def sign_out(request: Request, response: Response, store: Store) -> None:
    store.sign_ins.end(_presented(request))
    response.delete_cookie(_name(request), path=_path(request))


def _presented(request: Request) -> list[str]:
    """The hashes of the keys in all our cookies, those that other servers on this host set included."""
    return [digest(key) for name, key in request.cookies.items() if name.startswith(_STEM)]


def _name(request: Request) -> str:
    """Containers share the port that they listen on, and some proxies drop the one in `Host`, so it takes both."""
    address = request.headers.get("host"), request.scope["server"][1], request.scope["root_path"]
    return _STEM + digest(repr(address))[:8]


def _path(request: Request) -> str:
    return request.scope["root_path"] or "/"
