"""Runs `make demo` on a terminal, as a user does: waits for the dashboard, opens it, and presses Ctrl-C."""

import contextlib
import os
import pty
import re
import signal
import sys
import urllib.request

LIMIT_SECONDS = 1200  # with the install


def main() -> None:
    pid, terminal = pty.fork()
    if pid == 0:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job inherits it as ignored
        os.execvp("make", ["make", "demo"])
    signal.alarm(LIMIT_SECONDS)  # our exit closes the terminal, which ends the demo too
    printed, page = b"", b""
    with contextlib.suppress(OSError):  # how Linux reports that the other end has closed
        while chunk := os.read(terminal, 65536):
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()
            printed += chunk
            if not page and (address := re.search(rb"(?s)fusetune serve.*?(http://127\.0\.0\.1:\d+)\D", printed)):
                page = fetch(address[1].decode())
                os.write(terminal, b"\x03")
    os.waitpid(pid, 0)
    if b"rope" not in page or b"Traceback" in printed:
        sys.exit("`make demo` did not serve its results and stop cleanly")


def fetch(url: str) -> bytes:
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60).read()
    except OSError as error:
        sys.exit(f"cannot open the demo's dashboard: {error}")


if __name__ == "__main__":
    main()
