"""Starts the server: everything that can be refused is refused before the first line of output."""

import contextlib
import errno
import gc
import signal
import socket
from collections.abc import Callable

import uvicorn

from fusetune.select import review
from fusetune.select.uncovered import uncovered
from fusetune.store import Store, open_store
from fusetune.store.creating import open_or_create
from fusetune_core.errors import FusetuneError, InputError
from fusetune_server.access import is_loopback
from fusetune_server.app import check_root_path, create_app


def serve(db: str, host: str, port: int, announce: Callable[[str], None], *, root_path: str = "") -> None:
    """Runs until SIGINT or SIGTERM. The port accepts connections by the time that `announce` is called."""
    root_path = check_root_path(root_path)
    family, address = _resolve(host, port)
    public = not is_loopback(address[0])
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_bind(family, address))  # first, so that a port in use creates no database
        notes: list[str] = []  # they follow the address, which scripts read from the start of the first line
        store = stack.enter_context(_open(db, address[0]) if public else open_or_create(db, notes.append))
        config = uvicorn.Config(
            create_app(store, public=public, root_path=root_path),
            log_level="warning",
            server_header=False,
            ws="none",
            timeout_keep_alive=30,  # longer than clients keep theirs, so that none writes to a closing connection
            timeout_graceful_shutdown=10,
        )
        store.catalog()  # read these now, so that the first page does not wait for them
        with contextlib.suppress(FusetuneError):  # a damaged release is reported by the pages that need it
            review(store)
            uncovered(store)
        gc.freeze()  # otherwise each full collection walks every study, in some request's time
        listener.listen(config.backlog)
        signal.signal(signal.SIGTERM, _stop)  # uvicorn raises the signal again once it has stopped
        name, port = listener.getsockname()[:2]
        url = f"http://[{name}]:{port}" if family == socket.AF_INET6 else f"http://{name}:{port}"
        url += f"{root_path}/" if root_path else ""  # `load_configs` tells a server from a file by the last slash
        access = "a token is needed" if store.tokens.all() else "for this machine only"
        announce(" ".join([f"Serving {url} ({access}). Ctrl-C stops it.", *notes]))
        uvicorn.Server(config).run([listener])


def _open(db: str, address: str) -> Store:
    """For an address that other machines can reach. It creates nothing: a new database would have no tokens."""
    try:
        store = open_store(db, write=True)
    except InputError as error:
        cause = str(error)
    else:
        if any(token.revoked is None for token in store.tokens.all()):
            return store
        store.close()
        cause = f"{store.name} has none in use"
    raise InputError(
        f"{address} is not loopback, so the server needs tokens: `tune token create NAME --role publish` makes one "
        f"({cause})"
    )


def _stop(*_: object) -> None:
    raise SystemExit(0)


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple]:
    try:
        found = socket.getaddrinfo(host.strip("[]") or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError):
        raise InputError(f"--host {host!r:.80} is neither an address nor a known host name") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, address


def _bind(family: socket.AddressFamily, address: tuple) -> socket.socket:
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)  # asyncio sets TCP_NODELAY only for these
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise InputError(f"port {address[1]} is in use. Choose another with --port; 0 takes a free one") from None
        raise InputError(f"cannot listen on {address[0]} port {address[1]}: {error.strerror}") from None
    return listener
