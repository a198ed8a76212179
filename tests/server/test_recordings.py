"""Pushing a job's recording, and asking what the live release does not cover of it."""

import json
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
import torch
from fastapi.testclient import TestClient

from fusetune import select
from fusetune.cli import main
from fusetune.plan.grids import locate
from fusetune.remote import recordings as reading
from fusetune.remote.tokens import create
from fusetune.select.uncovered import uncovered
from fusetune.store import open_store, recordings
from fusetune.store.pushed import Called, Pushed, dump_pushed
from fusetune_core.shapes import launch_line, read_recording, shape_line
from fusetune_core.types import Problem
from fusetune_kernels.runtime.devices import describe_device
from fusetune_kernels.runtime.record import Recorder
from fusetune_kernels.runtime.tracing import Call
from fusetune_server.app import create_app
from support import history
from support.pushing import called, launch, push

URL = "http://127.0.0.1:8000"
JSON = {"Content-Type": "application/json"}
OLD = Path(__file__).parents[1] / "compatibility/65a888b/shapes.jsonl"
ADOPTED = Problem.of("planted.rows", "forward", "fp32", {"dim0": 8, "footprint": 1})


def rope(seq_len):
    return locate("rope").kernel.problem({"seq_len": seq_len})


@pytest.fixture
def either(database_url):
    with open_store(database_url, create=True) as opened:
        yield opened


@pytest.fixture
def tune(store, tmp_path, monkeypatch, capsys):
    """Runs a command line against the application in this process, and returns all that it printed."""
    with TestClient(create_app(store), base_url=URL) as api:

        def stream(client, method, path, **request):
            return api.stream(method, f"/api/v1{path}", headers=client.headers, **request)

        def run(line, status=0):
            monkeypatch.setattr(sys, "argv", ["tune", *shlex.split(line)])
            with pytest.raises(SystemExit) as ended:
                main()
            out, err = capsys.readouterr()
            assert ended.value.code == status, out + err
            return json.loads(out) if "--json" in line else out + err

        real = httpx.Client.stream
        monkeypatch.setattr(httpx.Client, "stream", lambda c, *a, **k: (real if c is api else stream)(c, *a, **k))
        monkeypatch.setenv("FUSETUNE_SERVER", URL)
        monkeypatch.chdir(tmp_path)
        yield run


def counts(store):
    return {each.problem: each.calls for each in store.recordings.demand().called}


def planned(report):
    return [Problem.from_json(each["problem"]) for each in report["problems"]]


def test_a_file_counts_once_however_it_is_saved_and_in_whatever_order_its_states_arrive(either, tmp_path):
    lines = [shape_line(rope(8 + n % 3), 1) for n in range(300)]

    def add(text, encoding="utf-8"):
        (tmp_path / "shapes.jsonl").write_bytes(text.encode(encoding))
        return either.recordings.add(reading.read_pushed(str(tmp_path / "shapes.jsonl"), "job")[0], who="job").new_calls

    assert [add("".join(lines[:end])) for end in (100, 100, 101, 300, 299, 150)] == [100, 0, 1, 199, 0, 0]
    assert add("\n".join(lines).replace("\n", "\r\n"), "utf-8-sig") == add("".join(lines), "utf-16") == 0
    assert add(lines[0] + shape_line(rope(8), 4)) == 5  # another job, which began with the same call
    assert counts(either) == {rope(8): 105, rope(9): 100, rope(10): 100}
    assert [each.calls for each in either.recordings.demand().recordings] == [5, 300]


def test_the_list_is_by_cost_and_tells_a_nearest_shape_from_the_default(either):
    history.fill(either, 4)
    exact, near, far = called(50, seq_len=512), called(10, seq_len=8192), called(1000, dtype="fp32")
    elsewhere, anywhere = exact._replace(device=history.OTHER_DEVICE), called(2, None, seq_len=1024)
    push(either, exact, near, far, elsewhere, anywhere, called(seq_len=0))
    assert {gap.source for gap in uncovered(either).gaps} == {"default"} and uncovered(either).release is None
    select.publish(either, reviewed_against=None, who="ci")
    found = uncovered(either)
    assert [(gap.called, gap.distance) for gap in found.gaps] == [(far, None), (near, 1), (elsewhere, None)]
    assert {name: total.calls for name, total in found.totals.items()} == {"exact": 52, "nearest": 10, "default": 1050}
    assert sum(gap.share for gap in found.gaps) + found.totals["exact"].estimated_share == pytest.approx(1)
    assert [gap.called for gap in uncovered(either, device="made-up cpu").gaps] == [elsewhere, anywhere]
    assert [gap.called for gap in uncovered(either, source="nearest").gaps] == [near]
    history.fill(either, 4, first=4)
    assert uncovered(either) is found  # new trials cost it nothing


def test_the_oldest_recordings_make_room(either, monkeypatch):
    monkeypatch.setattr(recordings, "MAX_KEPT", 3)
    monkeypatch.setattr(recordings, "MAX_KEPT_PROBLEMS", 4)
    assert [push(either, called(n)).dropped for n in (1, 2, 3, 4)] == [0, 0, 0, 1]
    assert push(either, *(called(seq_len=n) for n in (1, 2, 3))).dropped == 2
    assert [each.calls for each in either.recordings.demand().recordings] == [3, 4]


def test_awkward_text_and_numbers_are_refused_or_served_back(either):
    good = Pushed("job", [Called(ADOPTED, history.DEVICE, 2**63 - 1, (2**63 - 1, 0), "why")], [], {ADOPTED: [launch()]})
    text = dump_pushed(good).decode()
    changes = [('"job"', '"a\\u0000b"'), ('"job"', '" "'), ('"why"', '"\\u0000"'), ('"device":0', '"device":1')]
    changes += [('"dim0":8', f'"dim0":{n}') for n in ("1e400", -1, 2**63 - 1, "NaN")] + [('"n":8', '"n":NaN')]
    changes += [('"units":132', '"units":1e99'), ('"format":1', '"format":2'), (text, ""), (text, "[" * 10_000)]
    with TestClient(create_app(either), base_url=URL) as api:
        answers = [api.post("/api/v1/recordings", content=text.replace(*each), headers=JSON) for each in changes]
        assert {answer.status_code for answer in answers} == {200, 400}
        for path in ("/uncovered", "/api/v1/uncovered", "/api/v1/uncovered.jsonl", "/api/v1/recordings"):
            assert api.get(path).status_code == 200
        assert api.delete("/api/v1/recordings/%00").status_code == 404


def test_pushing_needs_the_role_submit_and_removing_needs_publish(api, store):
    body = dump_pushed(Pushed("job", [called()]))
    tokens = {role: {"Authorization": f"Bearer {create(store, role, role)}"} for role in ("read", "submit", "publish")}
    answers = [api.post("/recordings", content=body, headers=JSON | each) for each in ({}, *tokens.values())]
    assert [answer.status_code for answer in answers] == [401, 403, 200, 200]
    assert [api.get(path).status_code for path in ("/uncovered", "/uncovered.jsonl", "/recordings")] == [401] * 3
    (listed,) = api.get("/recordings", headers=tokens["read"]).json()["items"]
    assert listed["who"] == "submit"
    assert [api.delete(f"/recordings/{listed['id']}", headers=each).status_code for each in tokens.values()][1:] == [
        403,
        200,
    ]
    assert api.get("/uncovered", headers=tokens["read"]).json()["items"] == []


def test_a_recording_of_thousands_of_problems_is_taken(api):
    body = dump_pushed(Pushed("job", [called(seq_len=n + 1) for n in range(2000)]))
    assert api.post("/recordings", content=body, headers=JSON).json().get("problems") == 2000


def test_from_a_job_through_the_server_to_a_plan(tune, api, tmp_path):
    here, recorder = describe_device(torch.device("cpu")), Recorder("shapes.jsonl")
    for problem, device in [(rope(8), here)] * 3 + [(rope(4096), here), (rope(16), history.DEVICE)]:
        recorder(Call(problem, history.DEFAULT, "default", device))
    recorder.flush()
    assert "Nothing is uncovered on" in tune("run --uncovered")
    assert "stored 5 calls of 3 problems" in tune(f"push {URL} shapes.jsonl --name nightly")
    assert "already had" in tune("push shapes.jsonl")
    assert not (tmp_path / "fusetune.db").exists()
    first = api.get("/uncovered").json()["items"][0]
    assert (first["problem"], first["device"], first["source"]) == (rope(4096).to_json(), here.to_json(), "default")
    assert planned(tune("run --uncovered --dry-run --json")) == [rope(4096), rope(8)]
    assert planned(tune("run --uncovered --seq-len 8 --dry-run --json")) == [rope(8)]
    (tmp_path / "uncovered.jsonl").write_bytes(api.get("/uncovered.jsonl").content)
    assert planned(tune("run uncovered.jsonl --dry-run --json")) == [rope(4096), rope(8), rope(16)]


def test_the_last_releases_recording_is_taken(tune, store):
    assert tune(f"push {OLD} --json")["recordings"][0]["problems"] == 9
    assert counts(store) == read_recording(OLD).calls
    assert all(each.work and not each.device for each in store.recordings.demand().called)


def test_a_users_kernel_has_a_guessed_cost_until_its_file_is_given(tune, api, tmp_path):
    toy = f"{shutil.copy(Path(__file__).parents[1] / 'support/toy_kernel.py', tmp_path / 'toy.py')}:toy"
    (tmp_path / "shapes.jsonl").write_text(shape_line(locate(toy).kernel.problem({}), 3))
    assert "The cost of toy will be a guess" in tune("push shapes.jsonl")
    assert [each["estimated_from"] for each in api.get("/uncovered").json()["items"]] == ["sizes"]
    tune(f"push shapes.jsonl --kernel {toy}")
    assert [(each["estimated_from"], each["calls"]) for each in api.get("/uncovered").json()["items"]] == [("work", 3)]
    assert "'toy' is not an installed kernel" in tune("run --uncovered --dry-run", status=2)


def test_a_launch_from_the_server_names_no_code_until_the_user_trusts_it(tune, api, tmp_path):
    (tmp_path / "planted.py").write_text("open('imported', 'w')")
    lines = [launch_line(ADOPTED, launch(file=tmp_path / "planted.py")), shape_line(ADOPTED, 1), shape_line(rope(8), 1)]
    lines.append(launch_line(replace(ADOPTED, kernel="planted.odd"), "x is a Thing"))
    (tmp_path / "shapes.jsonl").write_text("".join(lines))
    tune("push shapes.jsonl")
    (tmp_path / "uncovered.jsonl").write_bytes(api.get("/uncovered.jsonl").content)
    downloaded = read_recording("uncovered.jsonl")
    assert not downloaded.launches and list(downloaded.untrusted[ADOPTED][0]["arguments"]) == ["x", "n"]
    for spec in ("--uncovered", "uncovered.jsonl"):
        said = tune(f"run {spec} --dry-run")
        assert "add --trust" in said and "x is a Thing" in said and "1 problem," in said
    assert not (tmp_path / "imported").exists()
    assert planned(tune("run --uncovered --trust planted.py --kernel rows --dry-run --json")) == [ADOPTED]
    tune("run uncovered.jsonl --trust planted.py -o uncovered.jsonl", status=2)  # it is still an input


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("push missing.jsonl", "cannot read missing.jsonl"),
        ("push empty.jsonl", "holds no calls"),
        ("push server.db", "line 1: not a recorded shape"),
        ("push many.jsonl", "more problems than a server's limit of 2"),
        ("push empty.jsonl --name ' '", "--name must not be empty"),
        ("push --name job", "are for a recording"),
        ("run --uncovered --server ''", "add --server URL"),
        ("run demo --uncovered", "only one of"),
        (f"run {URL}/api/v1/uncovered.jsonl", "--uncovered --server URL"),
    ],
)
def test_bad_input_is_refused(tune, tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(reading, "MAX_PROBLEMS", 2)
    (tmp_path / "empty.jsonl").write_text("\r\n")
    (tmp_path / "many.jsonl").write_text("".join(shape_line(called(seq_len=n).problem, 1) for n in (1, 2, 3)) + "junk")
    assert message in tune(line, status=2)
