"""The parent's side of a worker: a fresh interpreter that holds one object and runs its methods on request.

It is not a `multiprocessing` child, which would run the caller's script again and cannot start from a daemon.
"""

import contextlib
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from fusetune.measure import affinity, host
from fusetune.measure.failures import Failure, OutOfTime, shorten
from fusetune.measure.worker.child import NOBODY, Progress
from fusetune_core.errors import FusetuneError

_TICK = 0.2  # seconds between looks at a busy worker; each look takes a core from it for a moment
_A_JOBS_VARIABLES = ("TRITON_INTERPRET", "FUSETUNE_CONFIGS", "FUSETUNE_RECORD", "FUSETUNE_ON_MISS")
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from fusetune.measure.worker.child import main; main()"
)


class WorkerLost(Exception):
    """The worker is gone. `culprit` is the number that it last announced, or NOBODY."""

    def __init__(self, failure: Failure, culprit: int) -> None:
        super().__init__(failure.message)
        self.failure, self.culprit = failure, culprit


class WorkerProcess:
    """Runs `target(progress, *args)` in a child process, where `target` is "module:Class".

    Only a `bound` worker keeps OpenMP's binding, as a job would. Workers side by side would all bind to the first core.
    """

    def __init__(
        self, target: str, *args: Any, environment: Mapping[str, str] | None = None, bound: bool = False
    ) -> None:
        self._opening: tuple[str, tuple[Any, ...]] | None = (target, args)
        self._busy, self._closed = threading.RLock(), False
        dropped = (*_A_JOBS_VARIABLES, *(() if bound else affinity.BINDING))
        variables = {name: value for name, value in os.environ.items() if name not in dropped}
        variables |= {**(environment or {}), "PYTHONIOENCODING": "utf-8:backslashreplace"}
        try:
            with affinity.unpinned():
                self._spawn(variables)
        except OSError as error:
            raise FusetuneError(f"cannot start a worker process: {error}") from error

    def _spawn(self, variables: Mapping[str, str]) -> None:
        with contextlib.ExitStack() as kept, contextlib.ExitStack() as given:
            self._log = kept.enter_context(tempfile.TemporaryFile("a+b", buffering=0))
            board = given.enter_context(tempfile.TemporaryFile())
            board.write(bytes(Progress.SIZE))
            board.flush()
            self._progress = Progress(board.fileno())
            ours, theirs = socket.socketpair()
            ours.setblocking(True)  # whatever socket.setdefaulttimeout says
            given.enter_context(theirs).setblocking(True)
            self._connection = kept.enter_context(Connection(ours.detach()))
            lifeline, held = os.pipe()
            given.callback(os.close, lifeline)
            kept.callback(os.close, held)
            files = (theirs.fileno(), lifeline, board.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, json.dumps([str(path) for path in sys.path]), *map(str, files)],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=files,
                env=variables,
                start_new_session=True,
            )
            self._files = kept.pop_all()

    @property
    def alive(self) -> bool:
        return not self._closed and self._process.poll() is None

    def call(self, method: str, *args: Any, until: float = math.inf) -> Any:
        """The method's result. A FusetuneError passes through; anything worse ends the worker and raises WorkerLost.

        Past the `time.monotonic()` of `until`, the worker is ended too, with OutOfTime.
        """
        with self._busy:
            if self._opening is not None:
                opening, self._opening = self._opening, None
                try:
                    self._ask(opening, until)
                except FusetuneError:
                    self.close()
                    raise
            return self._ask((method, args), until)

    def _ask(self, request: tuple[str, tuple[Any, ...]], until: float) -> Any:
        if self._closed:
            raise FusetuneError("measuring was stopped")
        try:
            reply = self._exchange(request, until)
        except BaseException:  # Ctrl-C: the worker is in mid-request, so its next answer would be the wrong one
            self.close()
            raise
        if isinstance(reply, Failure):
            stopped, culprit = self._closed, self._progress.read()[1]
            self.close()
            raise FusetuneError("measuring was stopped") if stopped else WorkerLost(reply, culprit)
        if isinstance(reply, FusetuneError):
            raise reply
        return reply

    def _exchange(self, request: object, until: float) -> Any:
        self._log.truncate(0)
        self._progress.announce(NOBODY)
        try:
            self._connection.send(request)
        except ConnectionError:
            return self._exit_failure()
        seen, spent, before = -1, 0.0, self._clock()
        while not self._connection.poll(_TICK):
            if self._process.poll() is not None:  # a process that it started still holds the socket
                return self._exit_failure()
            if time.monotonic() > until:
                raise OutOfTime("the time ran out in mid-measurement")
            step, _, allowed = self._progress.read()
            now = self._clock()
            # A long gap means that we were suspended, perhaps with the worker.
            spent = spent + min(now - before, 2 * _TICK) if step == seen else 0.0
            seen, before = step, now
            if spent > allowed:
                return Failure("timeout", f"one call took more than {allowed:.3g} s")
            if failure := self._over_memory():
                return failure
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            return self._exit_failure()

    def _clock(self) -> float:
        """Seconds, less those that the worker spent waiting for a core: a loaded machine is not a hang."""
        try:
            queued = int(Path(f"/proc/{self._process.pid}/schedstat").read_text().split()[1]) / 1e9
        except (OSError, IndexError):
            queued = 0.0
        return time.monotonic() - queued

    def _over_memory(self) -> Failure | None:
        """Stops a runaway allocation before the OOM killer does, which in a container may kill every process."""
        with contextlib.suppress(psutil.Error):
            held = psutil.Process(self._process.pid).memory_info().rss
            if host.free_memory() < held / 19:
                return Failure("out_of_resources", f"stopped at {held / 1e9:.1f} GB, with the memory nearly all used")
        return None

    def _exit_failure(self) -> Failure:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        code = self._process.returncode
        if code is None:
            how = "closed its connection"
        elif code >= 0:
            how = f"exited with status {code}"
        else:
            name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
            how = f"was killed by {name}" + ", perhaps for lack of memory" * (name == "SIGKILL")
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 100_000, 0))
        said = self._log.read().decode(errors="replace").partition("\nExtension modules:")[0]
        lines = [line for line in said.splitlines() if line and not re.search("fusetune/(measure|aot)/", line)]
        return Failure("crash", shorten("\n".join((f"the worker {how}", *lines))))

    def close(self) -> None:
        """Ends the worker and all that it started. Another thread may call this to stop a request."""
        if not self._closed:
            self._closed = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with self._busy:
            with contextlib.suppress(subprocess.TimeoutExpired):  # a wedged driver can hold even a killed process
                self._process.wait(30)
            self._files.close()
