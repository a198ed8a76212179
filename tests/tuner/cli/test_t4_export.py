"""`tune export --format t4`."""

import gzip
import json
import re
from pathlib import Path

import pytest

from fusetune.search.recording import read_recording
from fusetune.store import open_store
from fusetune_core.records import NOISY, STATUSES
from fusetune_core.types import Config
from support.history import TORCH, config, make_run, make_study, make_trial

NOISE = {NOISY: "waited for a core"}


@pytest.fixture
def add(call):
    with open_store("fusetune.db", create=True) as store:
        store.add_run(run := make_run())
        yield lambda *args, **fields: store.add_trial(make_study(), make_trial(run, *args, noise=0, **fields))


def test_every_status_has_the_fields_that_the_schema_asks_for(call, add):
    for block, status in enumerate(STATUSES):
        add(config(block), 2e-3, status=status, samples=3)
    document = json.loads(call("tune", "export", "--format=t4"))
    assert re.fullmatch(r"\d+\.\d+\.\d+", document["schema_version"])
    assert document["metadata"]["timeunit"] == "milliseconds"
    ok, *failed = sorted(document["results"], key=lambda result: result["configuration"]["block"])
    assert isinstance(ok.pop("timestamp"), str)
    assert ok == {
        "configuration": {"block": 0, "stages": 1, "warps": 4},
        "times": {"runtimes": [2, 2, 2]},
        "invalidity": "correct",
        "correctness": 1,
        "objectives": ["time"],
        "measurements": [{"name": "time", "value": 2, "unit": "ms"}],
    }
    kinds = ["correctness", "correctness", "compile", "runtime", "timeout", "runtime"]
    assert [result["invalidity"] for result in failed] == kinds
    assert all((r["times"], r["correctness"], r["measurements"]) == ({"runtimes": []}, 0, []) for r in failed)
    assert all(type(result["correctness"]) is int for result in document["results"])


def test_replay_reads_back_the_quiet_times(call, add):
    for seconds in (1e-5, 1.23456789e-5, 9e-5):
        add(config(16), seconds)
    add(config(16), 1.0, notes=NOISE)
    add(config(16), status="crash")
    add(config(32), 1.0, notes=NOISE)
    add(config(64), status="wrong")
    add(config(64), 1e-6)
    add(TORCH, 3e-5)
    assert "warning" not in call("tune", "export", "--format=t4", "-o", "space.json.gz")
    expected = {config(16): pytest.approx(1.23456789e-5, abs=1e-18), config(64): None, TORCH: pytest.approx(3e-5)}
    assert read_recording("space.json.gz").times == expected
    results = json.loads(gzip.decompress(Path("space.json.gz").read_bytes()))["results"]
    found = [(result["invalidity"], len(result["times"]["runtimes"])) for result in results]
    assert found == [("correct", 36), ("correctness", 0), ("correct", 12)]


def test_what_cannot_be_exported(call, add):
    add(config(16), notes=NOISE)
    assert "only noisy" in call("tune", "export", "--format=t4", status=2)
    add(Config.of("triton", {"implementation": "split"}))
    assert "named implementation" in call("tune", "export", "--format=t4", status=2)
