"""From a recording through `tune run` and the dashboard to the job. The times come from a stand-in clock."""

import json
import shutil
import sys

import pytest

from fusetune_core.table import Table
from support.adopting import TRITONS_CHOICE, Job

SWEEP = "run", "shapes.jsonl", "-o", "configs.json"
WINNERS = {"": 128, "slightly": 64}  # the fastest is wrong in the second


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("loop"))
    job.record("rows", "rows,slightly,128", "split_vote")
    job.said = job.tune(*SWEEP, stand_in=True, status=1).stdout
    return job


@pytest.fixture
def copied(tuned, tmp_path):
    shutil.copytree(tuned.folder, tmp_path, dirs_exist_ok=True)
    return Job(tmp_path)


def blocks(configs):
    return [config["BLOCK"] for config in configs]


def test_the_exported_winner_is_right_and_is_what_the_job_launches(tuned):
    entries = Table.read(tuned.folder / "configs.json").entries
    assert {entry.problem["fault"]: entry.config.params["BLOCK"] for entry in entries} == WINNERS
    options = "--configs", "configs.json", "--on-miss", "error"
    assert blocks(tuned.launched("rows", "rows,slightly,128", "rows,,0,300", options=options)) == [128, 64, 128]
    said = " ".join(tuned.said.split())
    assert "no config passed the audit (no majority)" in said and "1 wrong" in said


def test_the_baseline_is_tritons_own_choice(tuned):
    for entry in Table.read(tuned.folder / "configs.json").entries:
        assert entry.speedup == pytest.approx(entry.config.params["BLOCK"] / TRITONS_CHOICE, rel=0.01)
    assert "the config that Triton's own timing picks. Picking took it" in " ".join(tuned.said.split())


def test_a_finished_sweep_measures_nothing_more(copied):
    report = json.loads(copied.tune("run", "shapes.jsonl", "--kernel", "rows", "--json", stand_in=True).stdout)
    assert (report["measured"], [each["state"] for each in report["problems"]]) == (0, ["tuned"] * 2)
    assert copied.tune("check", "configs.json", "--kernel", "shapes.jsonl", stand_in=True).stdout.endswith("2 ok.\n")


def test_a_miss(tuned):
    assert blocks(tuned.launched("rows,,1")) == [16]
    done = tuned.tune(
        "exec", "--configs", "configs.json", "--on-miss", "ERROR", sys.executable, "planted.py", "split_vote", status=1
    )
    assert "configs.json has no usable config" in done.stderr and "planted.split_vote" in done.stderr


def test_an_edited_kernel_is_stale_and_an_edited_comment_is_not(copied):
    script, command = (
        copied.folder / "planted.py",
        ("exec", "--configs", "configs.json", sys.executable, "planted.py", "rows"),
    )
    script.write_text("# a comment\n" + script.read_text().replace("Doubles n rows", "Doubles the rows"))
    assert "stale" not in copied.tune(*command).stderr
    script.write_text(script.read_text().replace("value *= 1.001", "value *= 1.002"))
    assert "is stale: it was tuned for planted.rows" in copied.tune(*command).stderr


@pytest.mark.full
def test_expanding_finds_warps_that_the_library_does_not_list(job):
    job.record("rows,slightly,128")
    job.tune(*SWEEP, "--expand", "--strategy", "exhaustive", stand_in=True)
    (config,) = job.launched("rows,slightly,128")
    assert (config["BLOCK"], config["num_warps"]) == (64, 2)


def test_a_ban_on_the_dashboard_reaches_every_rank(copied):
    from fastapi.testclient import TestClient

    from fusetune.store import open_store
    from fusetune_server.app import create_app

    with (
        open_store(copied.folder / "fusetune.db", create=True) as store,
        TestClient(create_app(store), "http://localhost") as client,
    ):
        row = next(row for row in store.catalog().find(None) if row.study.problem.axes.get("fault") == "")
        for page in ("/", "/winners", "/explore", f"/studies/{row.id}"):
            assert "planted.rows" in client.get(page).raise_for_status().text
        ban = {"study": row.id, "config": row.decision.winner.to_json(), "reason": "a test"}
        assert (answer := client.post("/api/v1/bans", json=ban)).is_success, answer.text
        review = {"reviewed_against": None, "sha256": client.get("/api/v1/review").json()["sha256"]}
        client.post("/api/v1/releases", json=review).raise_for_status()
        (copied.folder / "live.json").write_bytes(client.get("/api/v1/table").raise_for_status().content)
    ranks = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2
    # The interpreter's device is the CPU with its threads, and torchrun would give each rank only one.
    threads = str(row.study.device.units)
    command = sys.executable, *ranks, "planted.py", "rows"
    said = copied.tune("exec", "--configs", "live.json", "--", *command, OMP_NUM_THREADS=threads).stdout
    assert said.count('"BLOCK": 64') == 2


def test_without_a_gpu_nothing_is_timed(tuned):
    done = tuned.tune("run", "shapes.jsonl", "--kernel", "split_vote", "--db", "other.db", status=2)
    assert "only on a GPU" in done.stderr
