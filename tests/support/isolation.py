"""Fixtures that keep tests which start workers from disturbing one another."""

import sys
import tempfile

import pytest

from fusetune.measure import Worker
from fusetune.measure.timing import contention
from support import quiet


@pytest.fixture(scope="module", autouse=True)
def quiet_workers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Worker, "_RUNNER", quiet.RUNNER)
        patch.setattr(contention, "PROC", quiet.NOWHERE)
        yield


@pytest.fixture(scope="module", autouse=True)
def scratch(tmp_path_factory):
    """A temporary folder for each module, so that none queues on another's device lock."""
    folder = tmp_path_factory.mktemp("locks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(folder))
        patch.setattr(tempfile, "tempdir", str(folder))
        yield folder


@pytest.fixture(autouse=True)
def no_interpreter(monkeypatch):
    """The kernel tests turn it on for the whole process, and a runner in this process would refuse to time."""
    if triton := sys.modules.get("triton"):
        monkeypatch.setattr(triton.knobs.runtime, "interpret", False)
