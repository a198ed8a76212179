"""A real nginx on a loopback port, set up as the manual says. Without it tests are skipped, or fail if CI=true."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

PREFIX = "/team/tuning"
_MANUAL = Path(__file__).parents[2] / "docs" / "server.md"
_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    {temporary}
    server {{
        listen 127.0.0.1:{port};
        location / {{ return 404; }}
        {location}
    }}
}}
"""


def require_nginx():
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if program is None:
        (pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip)("nginx is not installed")
    return program


@contextlib.contextmanager
def proxy(upstream_port, *, strips=False):
    """Gives the address, ending in PREFIX, of the server on `upstream_port`. With `strips`, that never sees PREFIX."""
    program = require_nginx()
    (location,) = re.findall(r"```nginx\n(.*?)```", _MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    location, found = re.subn(r"127\.0\.0\.1:8000", f"127.0.0.1:{upstream_port}" + "/" * strips, location)
    assert found == 1 and f"location {PREFIX}/ " in location, location
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    temporary = " ".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    with tempfile.TemporaryDirectory(prefix="fusetune-nginx-") as folder:
        config, log = Path(folder, "nginx.conf"), Path(folder, "log")
        config.write_text(_CONFIG.format(temporary=temporary, port=port, location=location), encoding="utf-8")
        with subprocess.Popen([program, "-p", folder, "-c", config, "-e", log]) as process:
            try:
                _wait_for(port, process, log)
                yield f"http://127.0.0.1:{port}{PREFIX}"
            finally:
                process.kill()


def _wait_for(port, process, log):
    deadline = time.monotonic() + 60
    while True:
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.02)
