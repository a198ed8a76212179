"""FUSETUNE_RECORD: appends the problems that a job meets to a file that many ranks may share."""

import atexit
import contextlib
import multiprocessing.util
import os
import threading
import time
from collections import Counter

import filelock

from fusetune_core.files import is_database
from fusetune_core.shapes import shape_line
from fusetune_core.types import Device, Problem
from fusetune_kernels.runtime.tracing import Call, observers
from fusetune_kernels.runtime.warnings import warn_once

_INTERVAL = 1.0  # seconds between writes
_SHARE = 64  # a count is written again once it has grown by 1/64, so a month-long job leaves a small file

_Place = tuple[Problem, Device]


class Recorder:
    """A new problem is written at once, so a killed job loses no problem, and only the tail of each count."""

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(os.path.expanduser(path))
        self._start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)
        atexit.register(self.flush)

    def _start_afresh(self) -> None:
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._pending: Counter[_Place] = Counter()
        self._written: Counter[_Place] = Counter()
        self._started = False

    def __call__(self, call: Call) -> None:
        if call.device.kind == "meta":
            return
        place = call.problem, call.device
        with self._lock:
            if not self._started:
                self._started = True
                threading.Thread(target=self._keep_flushing, name="fusetune-record", daemon=True).start()
                multiprocessing.util.Finalize(None, self.flush, exitpriority=0)  # forked workers skip atexit
            if place in self._written:
                self._pending[place] += 1
                return
            self._written[place] = 1
        self._append({place: 1})

    def _keep_flushing(self) -> None:
        while True:
            time.sleep(_INTERVAL)
            self.flush(everything=False)

    def flush(self, everything: bool = True) -> None:
        with self._writing:  # at exit, wait for a write that the background thread has begun
            with self._lock:
                due = {p: n for p, n in self._pending.items() if everything or n * _SHARE >= self._written[p]}
                self._written.update(due)
                self._pending.subtract(due)
                self._pending = +self._pending
            if due:
                self._append(due)

    def _append(self, counts: dict[_Place, int]) -> None:
        self.append("".join(shape_line(problem, count, device) for (problem, device), count in counts.items()))

    def append(self, lines: str) -> None:
        text = lines.encode()
        try:
            folder, name = os.path.split(self._path)
            os.makedirs(folder, exist_ok=True)
            with contextlib.ExitStack() as stack:
                with contextlib.suppress(OSError, NotImplementedError):  # NFS needs the lock; some systems have none
                    stack.enter_context(filelock.FileLock(os.path.join(folder, f".{name}.lock")))
                file = stack.enter_context(open(self._path, "a+b", buffering=0))
                if file.seek(0, os.SEEK_END):
                    file.seek(-1, os.SEEK_END)
                    text = text if file.read(1) == b"\n" else b"\n" + text  # end a killed job's torn line
                file.write(text)
        except OSError as error:
            warn_once("FUSETUNE_RECORD", f"FUSETUNE_RECORD cannot write {self._path}: {error.strerror}")


recorder: Recorder | None = None


def record_from_environment() -> None:
    global recorder
    if path := os.environ.get("FUSETUNE_RECORD", "").strip():
        if is_database(os.path.expanduser(path)):
            warn_once("FUSETUNE_RECORD", f"FUSETUNE_RECORD is ignored, since {path} is a database")
        else:
            observers.append(recorder := Recorder(path))
