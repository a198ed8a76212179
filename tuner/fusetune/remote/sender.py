"""Sends what a local database holds and a server lacks.

The database remembers how far each server has been sent, and moves that mark only after the server has committed. A
batch whose answer was lost is sent again, and the server stores it once, by its ids.
"""

import shlex
import sys
import threading
from collections.abc import Iterator
from typing import Self

from fusetune.remote.client import Client, TooLarge, Unreachable
from fusetune.stats.chronology import span
from fusetune.store import Added, Store, StoreError
from fusetune.store.wire import for_first_release
from fusetune_core.errors import FusetuneError, InputError

BATCH_TRIALS = 1000
INTERVAL_S = 2.0  # between looks at the database; rare, because the CPU may be the device that is being timed
MAX_INTERVAL_S = 30.0  # while the server is down
FLUSH_S = 20.0  # how long the end of a sweep waits for a server that has stopped making progress


def push(store: Store, client: Client) -> Iterator[Added]:
    """Sends batches until none is left, giving the server's receipt for each."""
    limit, old_server = BATCH_TRIALS, False
    while outgoing := store.outbox.unsent(client.url, limit):
        try:
            added = client.send(for_first_release(outgoing.batch) if old_server else outgoing.batch)
        except TooLarge:
            if limit == 1:
                raise
            limit //= 2
            continue
        except InputError as error:
            if old_server or "Extra inputs are not permitted" not in str(error):
                raise
            old_server = True
            continue
        store.outbox.mark_sent(client.url, outgoing.cursor)
        _adopt_clock(store, client)
        yield added


def _adopt_clock(store: Store, client: Client) -> None:
    """From now on the store dates rounds by the server's clock, so that they take their place among other nodes'."""
    if (error := client.clock_error) and not store.clock_error:
        print(
            f"warning: clock skew: this machine's clock is {span(error)} {'ahead of' if error > 0 else 'behind'} "
            f"that of {client.url}. Rounds that it dated may lose to older ones from other nodes",
            file=sys.stderr,
        )
    store.clock_error = error


class Sender:
    """Pushes from a background thread while the block runs, and once more at its end.

    Nothing that the server does can stop the sweep or raise from the block. Afterwards `left` counts the trials that
    were not sent, and `summary()` says why.
    """

    def __init__(self, store: Store, url: str) -> None:
        self._store, self._client = store, Client(url)
        self._ending, self._abandoned = threading.Event(), False
        self._thread = threading.Thread(target=self._work, name="fusetune-sender", daemon=True)
        self._failure, self._batches = "", 0
        self.url = self._client.url
        self.sent = self.left = 0

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._ending.set()
        try:
            self._flush(interrupted=kind is not None)
        finally:
            self._abandoned = True
            try:
                self.left = self._store.outbox.unsent_trials(self.url)
            except StoreError:
                if kind is None:  # otherwise the sweep's own error is the one to show
                    raise

    def _flush(self, interrupted: bool) -> None:
        before = None
        while self._thread.is_alive() and before != self._batches:
            before = self._batches
            self._thread.join(INTERVAL_S if interrupted else FLUSH_S)
            if interrupted:
                break
        if self._thread.is_alive():
            self._failure = "the sweep was stopped" if interrupted else f"no answer within {FLUSH_S:g} s"

    def summary(self, program: str = "tune") -> str:
        sent = f"Sent {self.sent:,} trials to {self.url}."
        if not self.left:
            return sent
        command = shlex.join([program, "push", self.url, "--db", self._store.name])
        cause = f" ({self._failure})" if self._failure else ""
        return f"{sent} {self.left:,} are stored only here{cause}. To send them: {command}"

    def _work(self) -> None:
        wait, last = INTERVAL_S, False
        with self._client:
            while not (last or self._abandoned):
                last = self._ending.is_set()
                wait = INTERVAL_S if self._attempt(warn=not last) else min(2 * wait, MAX_INTERVAL_S)
                self._ending.wait(wait)

    def _attempt(self, warn: bool) -> bool:
        try:
            for added in push(self._store, self._client):
                self.sent += added.trials + added.duplicates
                self._batches += 1
                if self._abandoned:
                    break
        except FusetuneError as error:
            failure = "".join(filter(str.isprintable, str(error)))
            if warn and not self._failure:  # now, so that a wrong token is not found only when the sweep ends
                outlook = "Trying again as the sweep goes on" if isinstance(error, Unreachable) else "The sweep goes on"
                print(f"warning: {failure}. {outlook}; trials are stored here first", file=sys.stderr)
            self._failure = failure
            return False
        self._failure = ""
        return True
