import tempfile

import pytest

from fusetune.aot.worker import PrecompilingWorker
from fusetune.measure import Worker
from support import quiet
from support.sweeps import Folder


@pytest.fixture(scope="module", autouse=True)
def _quiet():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Worker, "_RUNNER", quiet.RUNNER)
        yield


@pytest.fixture
def folder(tmp_path):
    folder = Folder(tmp_path)
    yield folder
    folder.close()


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("locks")))
        with PrecompilingWorker("cpu") as worker:
            yield worker
