import tempfile

import pytest

from fusetune.measure import Bench
from support import quiet
from support.sweeps import Folder


@pytest.fixture(scope="module", autouse=True)
def _quiet():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Bench, "_SESSION", quiet.SESSION)
        yield


@pytest.fixture
def folder(tmp_path):
    folder = Folder(tmp_path)
    yield folder
    folder.close()


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("locks")))
        with Bench("cpu") as bench:
            yield bench
