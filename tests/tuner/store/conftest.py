import pytest

from fusetune.store import open_store
from support import history
from support.postgres import database_url, postgres  # noqa: F401


@pytest.fixture
def store(database_url):  # noqa: F811
    with open_store(database_url, create=True) as opened:
        yield opened


@pytest.fixture
def run(store):
    run = history.make_run()
    store.add_run(run)
    return run


@pytest.fixture
def other(tmp_path):
    """A second database, which is always SQLite."""
    with open_store(tmp_path / "other.db", create=True) as opened:
        yield opened
