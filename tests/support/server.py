"""A real `tune serve` process on loopback."""

import os
import re
import signal
import subprocess
import sys
import tempfile

import httpx


def make_token(db, name, role):
    """Once a database has a token, its server asks every caller for one."""
    from fusetune.remote.tokens import create
    from fusetune.store import open_store

    with open_store(db, create=True) as store:
        return create(store, name, role)


class Server:
    """`with Server(db) as server:` gives `server.url`. After `kill()`, `start()` brings it back on the same port.

    With `root_path="/team/tuning"`, `url` ends in that prefix and `origin` does not.
    """

    def __init__(self, db, port=0, root_path=""):
        self.db, self.port, self.root_path, self.process = str(db), port, root_path, None
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115

    @property
    def origin(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def url(self):
        return self.origin + self.root_path

    def start(self):
        command = [sys.executable, "-m", "fusetune", "serve", "--db", self.db, "--port", str(self.port)]
        command += ["--root-path", self.root_path]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self._log, text=True)
        self.announced = self.process.stdout.readline()
        found = re.search(r"http://127\.0\.0\.1:(\d+)", self.announced)
        if not found:
            self.kill()
            raise AssertionError(f"the server did not start:\n{self.log()}")
        self.port = int(found[1])
        return self

    def kill(self, how=signal.SIGKILL):
        """Returns the exit status."""
        self.process.send_signal(how)
        self.process.stdout.close()
        return self.process.wait(60)

    def log(self):
        """All that the server wrote to standard error."""
        return os.pread(self._log.fileno(), 2**20, 0).decode(errors="replace")

    def client(self, token=None):
        """An HTTP client whose paths are relative to /api/v1."""
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.Client(base_url=f"{self.url}/api/v1", headers=headers, timeout=120, trust_env=False)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self._log.close()
