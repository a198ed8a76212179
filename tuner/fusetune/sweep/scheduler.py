"""Gives each free device its next task. With a time budget, every problem gets a winner before any is refined."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, replace

from fusetune.plan import Job

WORTHWHILE = 3.0  # a later task is this many rounds long at least, or the closing round would be most of it
ROUND_SECONDS = 1.5  # assumed until one has been timed


@dataclass(frozen=True)
class Task:
    """A period of work on one problem. It ends with a round, so a decision's candidates share one device."""

    job: Job
    lap: int = 0  # how many tasks the problem has had before
    brief: bool = False  # only enough to have a winner
    until: float = math.inf  # the end of this problem's share of the budget, by time.monotonic()
    round_seconds: float = ROUND_SECONDS  # what its last round took


class Scheduler:
    """The work for one model of device, shared by the `devices` of that model.

    Without a deadline each problem gets one full task. With one, each first gets a brief task; the unfinished then
    share the time that is left, in repeated passes. Problems that an earlier run left `unfinished` with a winner skip
    the brief task, and those that it `finished` come last and take no share.
    """

    def __init__(
        self,
        jobs: Iterable[Job],
        devices: int,
        deadline: float = math.inf,
        unfinished: Iterable[Job] = (),
        finished: Iterable[Job] = (),
    ) -> None:
        self._waiting = deque(Task(job, brief=deadline < math.inf) for job in jobs)
        self._returning = deque(Task(job, lap=1) for job in unfinished)
        self._finished = deque(map(Task, finished))
        self._in_lap = Counter({1: len(self._returning)})
        self._devices, self._deadline = devices, deadline
        self._out, self._closed = 0, False
        self._changed = threading.Condition()

    @property
    def _next(self) -> deque[Task]:
        """This run's own problems are refined before older ones, some of which only wait for a quieter machine."""
        return self._waiting or self._returning or self._finished

    def take(self) -> Task | None:
        """Returns the next task, or None at the end. It waits while another device may still hand one back."""
        with self._changed:
            self._changed.wait_for(lambda: self._next or not self._out or self._closed)
            now = time.monotonic()
            if self._closed or not self._next or now >= self._deadline:
                return None
            task = self._next.popleft()
            share = (self._deadline - now) * self._devices / self._in_lap[task.lap] if task.lap else math.inf
            self._in_lap[task.lap] -= 1
            self._out += 1
            return replace(task, until=min(now + max(share, WORTHWHILE * task.round_seconds), self._deadline))

    def finish(self) -> None:
        """Ends a task whose problem needs no more work."""
        with self._changed:
            self._out -= 1
            self._changed.notify_all()

    def postpone(self, task: Task, round_seconds: float) -> None:
        with self._changed:
            queue = self._returning if task.lap else self._waiting
            queue.append(Task(task.job, task.lap + 1, round_seconds=round_seconds))
            self._in_lap[task.lap + 1] += 1
            self.finish()

    def abandon(self, task: Task) -> None:
        """The task's device is lost, so another takes it over."""
        with self._changed:
            self._waiting.appendleft(task)
            self._in_lap[task.lap] += 1
            self._devices -= 1
            self.finish()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
