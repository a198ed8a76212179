"""The worker process's main loop: answers requests, reports its progress, and exits when its parent does."""

import contextlib
import faulthandler
import fcntl
import mmap
import os
import pkgutil
import resource
import signal
import struct
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from fusetune.measure.failures import classify
from fusetune_core.errors import FusetuneError

NOBODY = -1
PATIENCE = 1800.0  # seconds for a step that is not a config's: an import from a cold network disk, or a reference


class Progress:
    """Which config is running, and how long it may take. It is shared memory, so announcing wakes nobody."""

    _FORMAT = struct.Struct("qqd")
    SIZE = _FORMAT.size

    def __init__(self, file: int) -> None:
        self._memory = mmap.mmap(file, self.SIZE)

    def announce(self, culprit: int, allowed: float = PATIENCE) -> None:
        self._memory[:] = self._FORMAT.pack(self.read()[0] + 1, culprit, allowed)

    def read(self) -> tuple[int, int, float]:
        """A count of announcements, then the last one."""
        return self._FORMAT.unpack_from(self._memory)


def _die_with_parent(lifeline: int) -> None:
    """Kills this process group when the parent's end of the pipe closes.

    PR_SET_PDEATHSIG would fire when the parent's thread ends, and would spare our children. A thread alone cannot act
    while hung code holds the GIL, so on Linux the kernel sends the signal.
    """
    if hasattr(fcntl, "F_SETSIG"):
        with contextlib.suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    channel, lifeline, board = map(int, sys.argv[2:])
    del sys.argv[1:]
    _die_with_parent(lifeline)
    os.set_inheritable(channel, False)
    for number in (signal.SIGINT, signal.SIGTERM):  # a scheduler signals every process, and no config is to blame
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    faulthandler.enable(all_threads=False)
    connection, progress = Connection(channel), Progress(board)
    served: Any = None
    while True:
        name, args = connection.recv()
        reply: Any = None
        try:
            if served is None:
                served = pkgutil.resolve_name(name)(progress, *args)
            else:
                reply = getattr(served, name)(*args)
        except FusetuneError as error:
            reply = type(error)(str(error))
        except Exception as error:
            reply = classify(error)
        connection.send(reply)
