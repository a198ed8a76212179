import sys

import pytest

from fusetune.cli import main


@pytest.fixture
def call(tmp_path, monkeypatch, capsys):
    """Runs a command line, its program's name first, in this process. Returns all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", list(map(str, words)))
        with pytest.raises(SystemExit) as ended:
            main()
        printed = "".join(capsys.readouterr())
        assert ended.value.code == status, printed
        return printed

    return run
