"""Takes disturbed samples again, and reports noise if that did not help."""

import time
from collections import defaultdict
from collections.abc import Callable

from fusetune.measure.timing.contention import Loss, Monitor
from fusetune.measure.timing.timers import Timer

DISTURBED = 0.15  # a sample that lost this share of its time
RETAKES = 3  # for each sample
SPARE = 0.5  # retakes may add this share to the time, beyond the seconds that the caller allows
BUSY = 0.2  # a machine that takes this share from start to end is busy, however clean the samples in the gaps look


class Retakes:
    """One trial's or round's samples. A retake follows at once, so it stays in its turn and the pairs hold."""

    def __init__(self, monitor: Monitor, seconds: float, deadline: float | None) -> None:
        self._monitor, self._spare, self._deadline = monitor, 0.0 if monitor.crowded() else seconds, deadline
        self._attempts: list[tuple[float, Loss]] = []  # the wall time of each, and what it lost
        self._spoiled: dict[int, list[bool]] = defaultdict(list)

    def sample(self, key: int, timer: Timer, announce: Callable[[], None]) -> tuple[float, int]:
        """Seconds a call of the config numbered `key`, and how many retakes that needed."""
        if timer.notes.get("timer") == "graph":  # the device times itself, whatever the host is doing
            seconds = timer.sample()
            self._monitor.lost()
            return seconds, 0
        tried: list[tuple[bool, float]] = []
        while True:
            started = time.monotonic()
            seconds = timer.sample()
            loss, now = self._monitor.lost(), time.monotonic()
            self._attempts.append((now - started, loss))
            spoiled = loss.seconds > DISTURBED * seconds * int(timer.notes.get("calls", 1))
            tried.append((spoiled, seconds))
            late = self._deadline is not None and now + (now - started) >= self._deadline
            if not spoiled or late or len(tried) > RETAKES or self._spare <= 0:
                break
            self._spare -= now - started
            announce()
        if not spoiled:
            self._spare += SPARE * (now - started)
        self._spoiled[key].append(spoiled)
        return min(tried)[1], len(tried) - 1

    @property
    def on_host(self) -> bool:
        """Whether any sample was timed by the host's clock."""
        return bool(self._attempts)

    def noise(self) -> str:
        """The cause, if the times cannot be trusted. A median stands while at most a third of its samples are bad."""
        if crowded := self._monitor.crowded():
            return crowded
        count = len(self._attempts)
        thirds = [self._attempts[part * count // 3 : (part + 1) * count // 3] for part in range(3)]
        busy = all(sum(loss.seconds - BUSY * wall for wall, loss in third) > 0 for third in thirds)
        if not busy and all(3 * sum(spoiled) <= len(spoiled) for spoiled in self._spoiled.values()):
            return ""
        losses = [loss for _, loss in self._attempts]
        causes = {loss.cause for loss in losses}
        return max(causes, key=lambda cause: sum(loss.seconds for loss in losses if loss.cause == cause))
