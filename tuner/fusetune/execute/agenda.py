"""Which problem a free device takes next, and for how long. With a budget it goes wide before deep."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, replace

from fusetune.plan import Job

WORTHWHILE = 3.0  # a return visit is this many rounds long at least, or the closing round would be most of it
ROUND_SECONDS = 1.5  # assumed until one has been timed


@dataclass(frozen=True)
class Visit:
    """One stay on a problem. It ends with a round, so all the candidates of a decision are timed on one device."""

    job: Job
    lap: int = 0
    brief: bool = False  # only enough to have a winner
    until: float = math.inf  # the end of this problem's share of the budget, by time.monotonic()
    round_seconds: float = ROUND_SECONDS  # what its last round took


class Agenda:
    """The work for one model of device, shared by the `devices` of that model.

    Without a deadline each problem gets one full visit. With one, each first gets a brief visit; the unfinished then
    share the time that is left, lap after lap. Problems that an earlier run left `unfinished` with a winner skip the
    brief visit, and those that it `finished` come last and take no share.
    """

    def __init__(
        self,
        jobs: Iterable[Job],
        devices: int,
        deadline: float = math.inf,
        unfinished: Iterable[Job] = (),
        finished: Iterable[Job] = (),
    ) -> None:
        self._waiting = deque(Visit(job, brief=deadline < math.inf) for job in jobs)
        self._returning = deque(Visit(job, lap=1) for job in unfinished)
        self._finished = deque(map(Visit, finished))
        self._in_lap = Counter({1: len(self._returning)})
        self._devices, self._deadline = devices, deadline
        self._out, self._closed = 0, False
        self._changed = threading.Condition()

    @property
    def _next(self) -> deque[Visit]:
        """This run's own problems are deepened before older ones, some of which only wait for a quieter machine."""
        return self._waiting or self._returning or self._finished

    def take(self) -> Visit | None:
        """The next visit, or None at the end. It waits while another device may still hand one back."""
        with self._changed:
            self._changed.wait_for(lambda: self._next or not self._out or self._closed)
            now = time.monotonic()
            if self._closed or not self._next or now >= self._deadline:
                return None
            visit = self._next.popleft()
            share = (self._deadline - now) * self._devices / self._in_lap[visit.lap] if visit.lap else math.inf
            self._in_lap[visit.lap] -= 1
            self._out += 1
            return replace(visit, until=min(now + max(share, WORTHWHILE * visit.round_seconds), self._deadline))

    def finish(self) -> None:
        """The visit's problem needs no more."""
        with self._changed:
            self._out -= 1
            self._changed.notify_all()

    def postpone(self, visit: Visit, round_seconds: float) -> None:
        with self._changed:
            queue = self._returning if visit.lap else self._waiting
            queue.append(Visit(visit.job, visit.lap + 1, round_seconds=round_seconds))
            self._in_lap[visit.lap + 1] += 1
            self.finish()

    def abandon(self, visit: Visit) -> None:
        """The visit's device is lost, so another takes it over."""
        with self._changed:
            self._waiting.appendleft(visit)
            self._in_lap[visit.lap] += 1
            self._devices -= 1
            self.finish()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
