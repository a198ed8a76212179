"""Plans from the results that an upgrade made stale."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fusetune.plan.grids import locate
from fusetune.plan.jobs import Job, Tuned, hashed_shard
from fusetune.plan.origins import Finder, origins_of
from fusetune.plan.request import make_plan
from fusetune.plan.stale import plan_stale
from fusetune.plan.trust import Trust
from fusetune.store import open_store
from fusetune.store.merging import merge
from fusetune_core.errors import InputError
from fusetune_core.origins import Origin
from fusetune_core.shapes import launch_line
from fusetune_core.types import Environment, Problem
from fusetune_kernels.external.adopted.recorded import Choices
from fusetune_kernels.registry import find_kernel
from fusetune_kernels.runtime.devices import describe_device
from support.postgres import database_url, postgres  # noqa: F401
from support.pushing import launch

HERE = describe_device(torch.device("cpu"))
ROPE = locate("rope").kernel
NOW = ROPE.environment(HERE)
BEFORE = replace(NOW, torch="2.0.0")
LIBRARYS = Environment("abc", str(torch.__version__), "")


def rope(seq_len, **axes):
    return ROPE.problem({"seq_len": seq_len, **axes})


def adopted(size):
    return Problem.of("planted.rows", "forward", "fp32", {"dim0": size, "footprint": 1})


def tuned(problem, environment=BEFORE, displaced=False):
    return Tuned(problem, HERE, environment, displaced)


@pytest.fixture
def plan(tmp_path):
    def make(*databases, origins=(), trust=(), kernels=(), **flags):
        finder = Finder(origins, "me", Trust(trust), Choices(), tmp_path)
        return plan_stale(databases, finder, lambda *_: LIBRARYS, kernels, flags)

    return make


def problems(plan):
    return [job.problem for job in plan.jobs]


def test_a_problem_is_stale_until_each_database_has_a_current_winner(plan):
    local = [tuned(rope(1)), tuned(rope(2), displaced=True), tuned(rope(2), NOW), tuned(rope(3), NOW)]
    assert problems(found := plan(local)) == [rope(1)]
    assert found.notes == [f"rope has 1 stale problem: torch changed from 2.0.0 to {NOW.torch}."]
    assert set(problems(plan(local, [tuned(rope(3)), tuned(rope(1), NOW)]))) == {rope(1), rope(3)}


def test_going_back_to_an_environment_takes_its_problems(plan):
    assert problems(plan([tuned(rope(1), NOW, displaced=True), tuned(rope(1))])) == [rope(1)]


def test_flags_narrow_it(plan):
    norm = locate("rms_norm").kernel.problem({})
    results = [tuned(rope(1)), tuned(rope(2, dtype="fp16")), tuned(norm)]
    assert problems(plan(results, kernels=["RMS-norm"])) == [norm]
    assert problems(plan(results, dtype=["half"])) == [rope(2, dtype="fp16")]
    assert problems(plan(results, kernels=["attention"])) == []
    for mistake in ({"kernels": ["ropee"]}, {"dtpye": ["fp16"]}):
        with pytest.raises(InputError, match="Did you mean"):
            plan(results, **mistake)


def test_what_cannot_be_rebuilt_is_explained_and_no_stored_name_is_taken_for_a_file(plan, tmp_path):
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    path = f"{tmp_path}/theirs.py:k"
    origins = [Origin("moved", "me", f"{tmp_path}/gone.py:k"), Origin("theirs", "alice", path)]
    results = [tuned(Problem.of(name, "forward", "fp32", {"n": 1})) for name in ("rope", "moved", "theirs", path)]
    found = plan([*results, tuned(rope(1)), tuned(adopted(8), LIBRARYS)], origins=origins)
    assert (problems(found), found.left_out) == ([rope(1)], 4)
    for why in ("no such axes", "If it has moved", f"add --kernel {path}", "does not say where", "Cannot tell whether"):
        assert sum(why in note for note in found.notes) >= 1, why
    assert not (tmp_path / "imported").exists()


def test_a_users_kernel_can_be_given_where_the_database_lacks_it(plan, tmp_path):
    shutil.copy(Path(__file__).parents[2] / "support/toy_kernel.py", tmp_path / "toy.py")
    reference = f"{tmp_path}/toy.py:toy"
    problem = locate(reference).kernel.problem({})
    assert plan([tuned(problem), tuned(rope(1))], kernels=[reference]).jobs == [Job(reference, problem)]


def test_a_librarys_launches_outlive_their_recordings(plan, tmp_path, database_url):  # noqa: F811
    with open_store(database_url, create=True) as store:
        for size in (8, 16):
            (path := tmp_path / f"{size}.jsonl").write_text(launch_line(adopted(size), launch()))
            jobs = make_plan(str(path), choices=Choices(True, ("rows:x",))).jobs
            store.recordings.origins.add(origins_of(jobs, "me"))
            path.unlink()
        (origin,) = store.recordings.origins.all()
        assert store.recordings.demand().recordings == ()
    results = [tuned(adopted(size)) for size in (8, 16, 32)]
    found = plan(results, origins=[origin])
    assert problems(found) == [adopted(8), adopted(16)] and "no launch of planted.rows at that size" in found.notes[-1]
    assert find_kernel(found.jobs[0].reference).choices == Choices(True, ("x",))

    theirs = [replace(origin, user="alice")]
    assert "add --trust" in plan(results, origins=theirs).notes[0]
    (tmp_path / "planted.py").touch()
    assert len(plan(results, origins=theirs, trust=[str(tmp_path / "planted.py")]).jobs) == 2

    merge(str(tmp_path / "merged.db"), [database_url])
    with open_store(tmp_path / "merged.db") as merged:
        assert merged.recordings.origins.all() == []


def test_a_problem_keeps_its_shard_as_the_list_shrinks():
    jobs = [Job("rope", rope(n)) for n in range(1, 40)]
    shares = [hashed_shard(jobs, index, 3) for index in (1, 2, 3)]
    assert all(shares) and sorted(map(jobs.index, sum(shares, []))) == list(range(len(jobs)))  # noqa: RUF017
    assert hashed_shard(shares[1] + shares[2], 2, 3) == shares[1]
