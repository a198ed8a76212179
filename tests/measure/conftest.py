import sys
import tempfile

import pytest

from fusetune.measure import Bench, contention
from support import quiet


@pytest.fixture(scope="module", autouse=True)
def _quiet():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Bench, "_SESSION", quiet.SESSION)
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
def _no_interpreter(monkeypatch):
    """The kernel tests turn it on for the whole process, and a session in this process would refuse to time."""
    if triton := sys.modules.get("triton"):
        monkeypatch.setattr(triton.knobs.runtime, "interpret", False)
