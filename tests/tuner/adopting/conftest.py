import importlib.util

import pytest

from support.adopting import Job

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)
