import pytest

from fusetune.measure.functions.client import FunctionWorker
from support.isolation import scratch  # noqa: F401


@pytest.fixture(scope="module", autouse=True)
def quiet_workers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FunctionWorker, "_RUNNER", "support.quiet:function_runner")
        yield
