"""The program's two names, its help, and what it prints in other locales."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from fusetune import __version__, doctor
from fusetune.cli import build
from fusetune.cli.commands import TASKS

COMMANDS = list(typer.main.get_command(build()).commands)
SCRIPT = Path(sys.executable).with_name("fusetune")


def test_both_names_give_the_version(call):
    assert call("/bin/tune", "--version") == f"tune (fusetune) {__version__}\n"
    assert subprocess.check_output([SCRIPT, "--version"], text=True) == f"fusetune {__version__}\n"


def test_help_lists_each_command_under_a_task_in_one_whole_line(call):
    lines = call("fusetune", "--help").splitlines()
    assert {f"{task}:" for task in TASKS} <= set(lines)
    assert max(map(len, lines)) <= 80
    for name in COMMANDS:
        (line,) = [line for line in lines if re.match(f"  {name}  ", line)]
        assert line.endswith(".") and not line.endswith("...")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_help_uses_the_typed_name(call, command):
    printed = call("fusetune", command, "--help")
    assert printed.startswith(f"Usage: fusetune {command}") and not re.search(r"`tune\s", printed)
    assert max(map(len, printed.splitlines())) <= 80
    assert "`fusetune " not in call("tune", command, "--help")


@pytest.mark.parametrize("name", ["tune", "fusetune"])
@pytest.mark.parametrize("path", ["absent.db", "`tune run`.db", "tune run.db"])
def test_messages_use_the_typed_name_and_keep_the_users_words(call, name, path):
    assert f"no database at {path}. `{name} run` makes one" in call(name, "show", f"--db={path}", status=2)


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("#!/opt/fusetune/bin/python\nimport sys\nfrom ray.tune.cli.scripts import cli\n", "another package's (ray)"),
        ("#!/bin/sh\nexec other\n", "may be another package's"),
        ("#!/bin/python\nfrom fusetune.cli import main\n", None),
    ],
)
def test_doctor_says_whose_tune_is_on_the_path(call, tmp_path, monkeypatch, script, said):
    (tmp_path / "tune").write_text(script)
    (tmp_path / "tune").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(doctor, "examine", list)
    findings = json.loads(call("fusetune", "doctor", "--json"))
    assert [said in finding["detail"] for finding in findings] == ([True] if said else [])


@pytest.mark.full
def test_a_sweep_in_an_ascii_locale(tmp_path):
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "TMPDIR": str(tmp_path)}

    def fusetune(*words):
        words = [SCRIPT, *(word.encode() for word in (*words, "--db=é.db"))]
        done = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True)
        assert done.returncode == 0 and b"nanobind" not in done.stderr, done.stderr
        return done.stdout + done.stderr

    printed = fusetune("run", "rope", "--seq-len=8", "--heads=2", "--trials=1", "-o", "é.yaml")
    assert re.search(rb"\d [um]s", printed) and "é.yaml is written as JSON".encode() in printed
    assert json.loads((tmp_path / os.fsdecode("é.yaml".encode())).read_bytes())["entries"]
    fusetune("publish", "--note", "café")
    assert json.loads(fusetune("publish", "--list", "--json"))[0]["note"] == "café"
    assert b"caf\\xe9" in fusetune("publish", "--list")


def test_nothing_follows_a_commands_last_line(tmp_path):
    done = subprocess.run([SCRIPT, "run", "--kernel=rms_norm", "--dry-run"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
