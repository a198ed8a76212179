"""Runs `tune` as a process in a folder that holds the toy kernel, and reads what it stored."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from fusetune.store import open_store

TOY = "toy.py:toy"
QUIETLY = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r}); import support.quiet; support.quiet.main()"


class Folder:
    def __init__(self, path):
        self.path, self.db, self._started = path, path / "fusetune.db", []
        self.reference = str(path / TOY)
        shutil.copy(Path(__file__).with_name("toy_kernel.py"), path / "toy.py")

    def start(self, *args, quiet=True, **variables):
        """Its own TMPDIR keeps it from queueing for the CPU behind other tests. `quiet` hides their load."""
        process = subprocess.Popen(
            [sys.executable, *(("-c", QUIETLY) if quiet else ("-m", "fusetune")), *map(str, args)],
            cwd=self.path,
            env={**os.environ, "TMPDIR": str(self.path), **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self._started.append(process)
        return process

    def tune(self, *args, status=0):
        return finish(self.start(*args), status)

    def json(self, *args, status=0):
        return json.loads(self.tune(*args, "--json", status=status)[0])

    def wait_at_gate(self, process, count=1):
        """The process ids of the workers that have reached the gated config."""
        while len(found := [text for file in self.path.glob("waiting-*") if (text := file.read_text())]) < count:
            assert process.poll() is None, process.communicate()
            time.sleep(0.1)
        return [int(text) for text in found]

    def stored(self, name=None):
        """Each study with its trials and rounds."""
        with open_store(self.path / name if name else self.db) as store:
            return [(row.study, store.trials(row.id), store.rounds(row.id)) for row in store.catalog().find(None)]

    def close(self):
        for process in self._started:
            if process.returncode is None:
                process.kill()
                process.communicate()


def finish(process, status=0):
    out, err = process.communicate(timeout=500)
    assert process.returncode == status, out + err
    assert "Traceback" not in err
    return out, err


def steps(trials):
    return [trial.config.params["step"] for trial in trials]
