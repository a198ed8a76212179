"""`tune record` and `tune exec` stay out of their command's way."""

import os
import signal
import subprocess
import sys

import pytest

from fusetune_core.shapes import read_shapes
from fusetune_core.table import Entry, Table
from fusetune_core.types import Config, Device, Environment, Problem

BOTH = pytest.mark.parametrize("command", ["record", "exec"])


@BOTH
def test_output_arguments_and_exit_status_pass_through(job, command):
    code = "import sys; print(sys.argv[1:], 'triton' in sys.modules); print('oops', file=sys.stderr); sys.exit(7)"
    done = job.tune(command, "--", sys.executable, "-c", code, "--help", "-o", "$HOME; a b", status=7)
    assert done.stdout == "['--help', '-o', '$HOME; a b'] False\n" and done.stderr.startswith("oops\n")


@BOTH
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_reaches_the_command_and_its_death_is_ours(tmp_path, command, number):
    code = f"import signal, time; signal.signal({number:d}, signal.SIG_DFL); print(flush=True); time.sleep(60)"
    arguments = [sys.executable, "-m", "fusetune", command, "--", sys.executable, "-c", code]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(arguments, cwd=tmp_path, **pipes) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == -number and process.stdout.read() == b""


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (("exec", "--", "no-such-program"), "no such program"),
        (("record", "--", "planted.py"), "needs `python`"),
        (("exec", "--on-miss", "frist", "true"), "first"),
        (("exec", "--configs", "absent.json", "true"), "absent.json"),
        (("record", "-o", "planted.py", "true"), "not a recorded shape"),
        (("audit", "absent.jsonl"), "cannot read"),
        (("run", "demo", "--expand"), "for a recording"),
    ],
)
def test_bad_input(job, args, words):
    before = (job.folder / "planted.py").read_bytes()
    assert words in job.tune(*args, status=2).stderr and (job.folder / "planted.py").read_bytes() == before


def test_exec_checks_the_layers_and_the_device_and_hands_them_on(job):
    card = Device("cuda", "H100 SXM", "sm_90", 132)
    entry = Entry(Problem.of("k", "forward", "bf16", {}), card, Environment("", "", ""), Config("torch"))
    Table([entry]).write(job.folder / "a,1.json")
    Table().write(job.folder / "b.json")
    flags, show = ("--configs", "a,1.json", "--configs", "b.json"), ("printenv", "FUSETUNE_CONFIGS")
    paths = f"{job.folder}/a,1.json, {job.folder}/b.json\n"
    done = job.tune("exec", *flags, "--entries-from", "sxm", *show, "FUSETUNE_ENTRIES_FROM", FUSETUNE_CONFIGS="x")
    assert done.stdout == f"{paths}sxm\n"
    assert job.tune("exec", *show, FUSETUNE_CONFIGS="a,1.json:b.json").stdout == paths
    assert "It holds: H100 SXM" in job.tune("exec", *flags, "--entries-from", "A100", "true", status=2).stderr
    assert "absent.json" in job.tune("exec", "true", FUSETUNE_CONFIGS="b.json,absent.json", status=2).stderr


def test_the_environments_own_sitecustomize_still_runs(job):
    (job.folder / "site").mkdir()
    (job.folder / "site/sitecustomize.py").write_text("THEIRS = True")
    path = os.pathsep.join([str(job.folder / "site"), os.environ.get("PYTHONPATH", "")])
    job.tune("exec", sys.executable, "-c", "import sitecustomize; assert sitecustomize.THEIRS", PYTHONPATH=path)


def test_a_child_is_hooked_and_our_kernels_share_the_recording(job):
    code = """
import os, subprocess, sys, torch, fusetune_kernels as fk
fk.patch_triton("first")
fk.fused_rms_norm_fn(torch.ones(2, 8), None)
subprocess.run([sys.executable, "planted.py", "rows", "rows", "rows,,0,50"], check=True)
"""
    variables = {**os.environ, "FUSETUNE_RECORD": "shapes.jsonl", "TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=job.folder, env=variables, check=True)
    calls = read_shapes(job.folder / "shapes.jsonl")
    assert [(p.kernel, p.axes.get("dim0"), count) for p, count in calls.items() if p.kernel != "rms_norm"] == [
        ("planted.rows", 100, 2),
        ("planted.rows", 50, 1),
    ]
    planned = job.tune("run", "shapes.jsonl", "--dry-run").stdout
    assert "rms_norm" in planned and "3 problems" in planned
