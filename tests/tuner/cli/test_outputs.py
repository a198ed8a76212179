"""Output flags never overwrite a database or an input, and say when a name is misleading."""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from fusetune.plan.grids import locate
from fusetune.store import open_store
from fusetune_core.errors import InputError
from fusetune_core.shapes import shape_line
from fusetune_core.table import Table
from support import history

COMMANDS = [["export"], ["export", "--format=csv"], ["report"], ["run", "demo", "--dry-run"]]


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.fixture
def measured(call):
    with open_store("fusetune.db", create=True) as store:
        history.fill(store, 2)


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
@pytest.mark.parametrize(
    "output",
    ["other", "soft.json", "hard.json", "~/other", "other-wal", "other-shm", "other-journal", "empty.db", "new.db"],
)
def test_a_database_is_never_overwritten(call, tmp_path, monkeypatch, command, output):
    monkeypatch.setenv("HOME", str(tmp_path))
    with contextlib.closing(sqlite3.connect("other")) as other:
        other.execute("CREATE TABLE theirs (n)")
    os.symlink("other", "soft.json")
    os.link("other", "hard.json")
    Path("empty.db").touch()
    before = contents()
    assert "would be overwritten" in call("tune", *command, "--db=sqlite:///new.db", "-o", output, status=2)
    assert contents() == before


def test_a_database_that_appears_later_is_kept_too(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "late.json")) as other:
        other.execute("CREATE TABLE theirs (n)")
    with pytest.raises(InputError, match="it is a database"):
        Table().write(tmp_path / "late.json")


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    ("words", "source"),
    [
        (["spec.yaml"], "spec.yaml"),
        (["spec.yaml"], "mine.py"),
        (["--kernel=mine.py:softmax"], "mine.py"),
        (["--model=."], "config.json"),
        (["shapes.jsonl"], "shapes.jsonl"),
    ],
)
def test_an_input_is_never_overwritten(call, words, source, link):
    root = Path(__file__).parents[3]
    shutil.copy(root / "examples/cpu_softmax.py", "mine.py")
    Path("shapes.jsonl").write_text(shape_line(locate("rope").kernel.problem({}), 1))
    Path("spec.yaml").write_text("kernel: mine.py:softmax")
    model = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    Path("config.json").write_text(json.dumps(model))
    if link:
        link(source, "out.json")
    before = contents()
    assert "this command's input" in call("tune", "run", *words, "-o", "out.json" if link else f"./{source}", status=2)
    assert contents() == before


@pytest.mark.parametrize(
    ("words", "start", "form"),
    [
        ("export -o x.yaml", b"{", "JSON"),
        ("export -o X.XLSX", b"{", "JSON"),
        ("export -o x.json.gz", b"{", "JSON"),
        ("export --format=csv -o x.json", b"", "CSV"),
        ("report -o r.pdf", b"<!", "HTML"),
        ("export -o x.json", b"{", None),
        ("export -o x.v2", b"{", None),
        ("export -o x.csv.gz", b"\x1f\x8b", None),
    ],
)
def test_a_misleading_name_is_written_with_a_warning(call, measured, words, start, form):
    printed = call("tune", *words.split())
    assert Path(words.split()[-1]).read_bytes().startswith(start)
    assert (f"is written as {form}," in printed) if form else ("warning" not in printed)


def test_a_recording_is_never_appended_to_a_database(measured, monkeypatch):
    monkeypatch.setenv("FUSETUNE_RECORD", "fusetune.db")
    before = contents()
    job = "import torch, fusetune_kernels as fk; fk.fused_rms_norm_fn(torch.ones(2, 8), None)"
    done = subprocess.run([sys.executable, "-c", job], capture_output=True, text=True)
    assert done.returncode == 0 and "fusetune.db is a database" in done.stderr
    assert contents() == before
