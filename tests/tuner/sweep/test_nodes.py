"""Shards, a server and Ray."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fusetune_core.records import NOISY
from support.ray_cluster import LOCAL, two_nodes
from support.server import Server
from support.sweeps import TOY, finish, steps

SLURM = Path(__file__).parents[3] / "examples/slurm.sh"


@pytest.mark.full
def test_the_slurm_example_writes_one_file_a_shard_and_sends_to_a_server(folder):
    with Server(folder.path / "central.db") as server:
        for index in "12":
            variables = {
                "SLURM_ARRAY_TASK_ID": index,
                "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
                "TMPDIR": str(folder.path),
            }
            command = ["bash", SLURM, "2", TOY, "--n", "4096,8192,16384", "--trials", "2", "--server", server.url]
            subprocess.run(command, cwd=folder.path, env=os.environ | variables, check=True)
    names = sorted(path.name for path in folder.path.glob("fusetune*.db*"))
    assert names == ["fusetune-1-of-2.db", "fusetune-2-of-2.db"]
    shards = [folder.stored(name) for name in names]
    assert [sorted(study.problem["n"] for study, _, _ in shard) for shard in shards] == [[4096, 16384], [8192]]

    def ids(stored):
        return sorted(record.id for _, trials, rounds in stored for record in trials + rounds)

    assert ids(folder.stored("central.db")) == ids(shards[0] + shards[1])


def test_a_ray_sweep_outlives_a_node(folder):
    (folder.path / "gate").touch()
    with two_nodes() as (address, kill_node):
        # The nodes share this machine's CPU lock, so one waits at the gate and the other waits for it.
        options = ("--strategy", "exhaustive", "--trials", "7", "--timeout", "3000", "--json")
        process = folder.start("run", TOY, "--n", "4096,8192,16384", "--ray", address, *options, **LOCAL)
        folder.wait_at_gate(process)
        kill_node()
        (folder.path / "gate").unlink()
        out, err = finish(process)
    assert "Going on without device 0 of node" in err
    assert [problem["state"] for problem in json.loads(out)["problems"]] == ["tuned"] * 3
    stored = folder.stored()
    assert all(set(steps(trials)) == set(range(7)) for _, trials, _ in stored)
    # Ray's workers see the other tests' load, and only a noisy trial is ever repeated.
    quiet = [steps(trial for trial in trials if NOISY not in trial.notes) for _, trials, _ in stored]
    assert all(len(each) == len(set(each)) for each in quiet)
    assert len({trial.run_id for _, trials, _ in stored for trial in trials}) == 2
    # Either node may have held a round before the kill took effect, but no round mixes the two.
    for _, _, rounds in stored:
        assert {trial.run_id for trial in rounds[-1].trials} == {rounds[-1].run_id}
