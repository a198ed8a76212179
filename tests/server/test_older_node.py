"""A node of release 65a888b can still send to this server.

That release wrote both files in the folder of its name: the batch after a real `tune run` and `tune compile`, with the
host renamed, and the table with `tune export`.
"""

import json
from pathlib import Path

from fastapi.testclient import TestClient

from fusetune.remote import tokens
from fusetune.store import open_store
from fusetune_server.app import create_app

SAVED = Path(__file__).with_name("65a888b")
RECEIPT = ("runs", "studies", "trials", "rounds", "duplicates", "builds")  # its client needs every one of these


def test_its_batch_is_stored_once_and_gives_the_table_that_it_exported(database_url):
    batch = (SAVED / "batch.json").read_bytes()
    with open_store(database_url, create=True) as store:
        headers = {"Authorization": f"Bearer {tokens.create(store, 'node', 'submit')}"}
        with TestClient(create_app(store), base_url="http://127.0.0.1:8000/api/v1", headers=headers) as node:

            def send():
                answer = node.post("/batches", content=batch, headers={"Content-Type": "application/json"})
                assert answer.status_code == 200, answer.text
                return [answer.json()[name] for name in RECEIPT]

            assert [send(), send()] == [[1, 1, 5, 1, 0, 1], [0, 0, 0, 0, 5, 0]]
            assert node.get("/table").json() == json.loads((SAVED / "table.json").read_bytes())
            (run,) = node.get("/runs").json()["items"]
            assert (run["host"], run["state"]) == ("node-1", "finished")
