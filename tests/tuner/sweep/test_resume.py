"""Sweeps that are cut short, and sweeps that overlap."""

import contextlib
import resource
import signal
import time

import psutil
import pytest

from support.sweeps import TOY, finish, steps

COMMAND = ("run", TOY, "--strategy", "exhaustive", "--trials", "8", "--timeout", "3000")


def stop_at_gate(folder):
    for file in folder.path.glob("waiting-*"):
        file.unlink()
    (folder.path / "gate").touch()
    process = folder.start(*COMMAND)
    return process, psutil.Process(*folder.wait_at_gate(process))


def wait_until_gone(worker):
    with contextlib.suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)


def test_no_signal_loses_or_repeats_a_trial(folder):
    kept = None
    for how, status in ((signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 130)):
        process, worker = stop_at_gate(folder)
        process.send_signal(how)
        out, _ = finish(process, status)
        assert how == signal.SIGKILL or "The same command resumes" in out
        wait_until_gone(worker)
        [(_, trials, rounds)] = folder.stored()
        assert (steps(trials), rounds) == ([0, 1, 2, 3, 4], []) and trials == (kept := kept or trials)
    (folder.path / "gate").unlink()
    folder.tune(*COMMAND)
    [(_, trials, rounds)] = folder.stored()
    assert (steps(trials), trials[:5], len(rounds)) == (list(range(8)), kept, 1)
    assert [run["state"] for run in folder.json("runs")] == ["finished", "interrupted", "interrupted", "running"]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.full
def test_a_disk_that_takes_no_more(folder):
    process, _ = stop_at_gate(folder)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1, 1))
    (folder.path / "gate").unlink()
    assert "fusetune.db" in finish(process, 1)[1].splitlines()[-1]
    folder.tune(*COMMAND)
    assert steps(folder.stored()[0][1]) == list(range(8))


@pytest.mark.full
def test_two_runs_share_a_database(folder):
    both = [folder.start(*COMMAND, "--n", sizes) for sizes in ("4096,8192", "8192,16384")]
    for process in both:
        assert "Tuned 2 of 2" in finish(process)[0]
    stored = folder.stored()
    assert len(stored) == 3 and all(set(steps(trials)) == set(range(8)) and rounds for _, trials, rounds in stored)
