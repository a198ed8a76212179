import shlex
import sys

import pytest

from fusetune.cli import main
from fusetune.store import open_store
from support import history


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The default database of an empty working directory."""
    monkeypatch.chdir(tmp_path)
    with open_store("fusetune.db", create=True) as opened:
        yield opened


@pytest.fixture
def run(store):
    run = history.make_run()
    store.add_run(run)
    return run


@pytest.fixture
def tune(monkeypatch, capsys):
    """Runs a command line, checks its exit status, and returns what it printed: on stderr, if it failed."""

    def call(line, status=0):
        monkeypatch.setattr(sys, "argv", ["tune", *shlex.split(line)])
        with pytest.raises(SystemExit) as exit_:
            main()
        out, call.stderr = capsys.readouterr()
        assert exit_.value.code == status, call.stderr
        return call.stderr if status else out

    return call
