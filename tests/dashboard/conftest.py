import pytest
from fastapi.testclient import TestClient

from fusetune.store import open_store
from fusetune_server.app import create_app
from support.browser import chromium
from support.markup import Document
from support.postgres import postgres  # noqa: F401
from support.site import open_site


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def site(request, tmp_path):
    """A real server on an empty database, for a test that is marked with `support.site.settings`."""
    with open_site(request, tmp_path) as opened:
        yield opened


@pytest.fixture
def db(tmp_path):
    """An empty database."""
    open_store(tmp_path / "fusetune.db", create=True).close()
    return tmp_path / "fusetune.db"


@pytest.fixture
def store(db):
    with open_store(db, write=True) as opened:
        yield opened


@pytest.fixture
def client(store):
    with TestClient(create_app(store), base_url="http://localhost") as started:
        yield started


@pytest.fixture
def get(client):
    def page(path, status=200):
        response = client.get(path)
        assert response.status_code == status, response.text
        return Document(response.text)

    return page
