"""Reads a job's recording into what a server takes."""

import contextlib
import hashlib
import importlib.util
import os
import warnings
from collections.abc import Collection, Sequence

from fusetune.store.pushed import MAX_COUNT, MAX_DEVICES, MAX_PROBLEMS, MAX_REASON, Called, Pushed
from fusetune_core.errors import InputError
from fusetune_core.shapes import Recording, read_recording
from fusetune_core.types import Problem

_MARK_GROWTH = 16  # the next mark comes after 1/16 more lines


class _Marks:
    """Hashes a file's first lines, ever more of them, and stops the reading of one that holds too much."""

    def __init__(self, path: str) -> None:
        self._path, self._hash, self._lines, self._due = path, hashlib.sha256(), 0, 1
        self.found: list[str] = []

    def __call__(self, line: str, so_far: Recording) -> None:
        if max(len(so_far.by_device), len(so_far.launches), len(so_far.reasons)) > MAX_PROBLEMS:
            raise InputError(f"{self._path} holds more problems than a server's limit of {MAX_PROBLEMS:,}")
        self._hash.update(line.encode(errors="replace"))
        self._lines += 1
        if self._lines == self._due:
            self.found.append(self._hash.hexdigest()[:16])
            self._due += 1 + self._due // _MARK_GROWTH


def read_pushed(path: str, name: str, kernels: Sequence[str] = ()) -> tuple[Pushed, list[str]]:
    """The recording, and notes for the user. `kernels` are the user's own, which know their bytes and FLOPs."""
    marks = _Marks(path)
    with warnings.catch_warnings(record=True, action="always") as caught:
        recording = read_recording(path, marks)
    counts = dict(recording.by_device)
    counts |= {(problem, None): 1 for problem, count in recording.calls.items() if not count}  # its job was killed
    if not counts:
        raise InputError(f"{path} holds no calls")
    if len({device for _, device in counts} - {None}) > MAX_DEVICES:
        raise InputError(f"{path} names more devices than a server's limit of {MAX_DEVICES}")
    work = _work(path, recording.calls, kernels)
    reasons = {p: reason[:MAX_REASON] for p, reason in recording.reasons.items() if p not in recording.launches}
    called = [
        Called(problem, device, min(count, MAX_COUNT), work.get(problem), reasons.get(problem, ""))
        for (problem, device), count in counts.items()
    ]
    notes = [str(warning.message) for warning in caught or ()]
    if unknown := {problem.kernel for problem in recording.calls} - {problem.kernel for problem in (*work, *reasons)}:
        notes.append(
            f"The cost of {', '.join(sorted(unknown)):.300} will be a guess from the sizes. "
            "For a kernel of your own, --kernel FILE.py:NAME gives its bytes and FLOPs."
        )
    return Pushed(name, called, marks.found, recording.launches), notes


def _work(path: str, problems: Collection[Problem], references: Sequence[str]) -> dict[Problem, tuple[int, int]]:
    """Each problem's bytes and FLOPs, which a server cannot work out. Nothing that the recording names is imported."""
    if importlib.util.find_spec("torch") is None:
        return {}
    from fusetune.plan.grids import locate
    from fusetune.plan.recorded import work_of
    from fusetune_kernels.external.adopted.recorded import Choices, recorded_kernels
    from fusetune_kernels.kernel import Kernel
    from fusetune_kernels.registry import kernel_names

    kernels: dict[str, Kernel] = dict(recorded_kernels(os.path.abspath(path), Choices()))
    for name in {problem.kernel for problem in problems}.intersection(kernel_names()):
        with contextlib.suppress(InputError):
            kernels[name] = locate(name).kernel
    kernels |= {found.kernel.name: found.kernel for found in map(locate, references)}
    works = ((problem, work_of(kernels[problem.kernel], problem)) for problem in problems if problem.kernel in kernels)
    return {problem: (min(work[0], MAX_COUNT), min(work[1], MAX_COUNT)) for problem, work in works if work}
